import shutil
import subprocess
import sys

import pytest

from support.checkpoints import plan
from support.models import edit_config, save_config
from weightsmith.formats.catalogue import FORMATS
from weightsmith.hardware import capability_of
from weightsmith.planning.runtimes.support import GENERATIONS, RUNTIMES
from weightsmith.targets import modelopt

NINE_HEADS = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
}
RANKS = {"target": "trtllm-ranks"}


@pytest.fixture
def nine_heads(tmp_path):
    return save_config(tmp_path / "nine", NINE_HEADS)


def test_planning_and_the_wizard_import_no_heavy_library(llama):
    script = (
        "import sys, weightsmith, weightsmith_app.cli, weightsmith_app.wizard.app\n"
        "assert weightsmith.plan(weightsmith.Recipe(model=sys.argv[1], output='o')).ok\n"
        "print(sorted({'torch', 'transformers', 'modelopt', 'datasets'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, llama], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tp": 2}, "9 attention heads do not divide among 2 GPUs. TP sizes that work: 1, 3."),
        ({"tp": 2, **RANKS}, "TP sizes that work: 1, 3."),
        ({"pp": 31}, "more stages than the model's 30 layers"),
        ({"format": "int4_awq", "group_size": 128}, "Group sizes that work: 64, 32."),
        ({"format": "w4a8_awq", **RANKS}, "Use --target modelopt"),
        ({"format": "mxfp8", **RANKS}, "Rank files cannot hold mxfp8. Use --target compressed-tensors."),
        ({"format": "int8_sq", "runtime": "trtllm"}, "does not load int8_sq. Use --runtime vllm"),
        ({"format": "int4_awq", "runtime": "vllm", "target": "modelopt"}, "Use --target compressed-tensors"),
        ({"format": "int8_sq", "runtime": "vllm", "gpu": "RTX 5090"}, "no kernel for int8_sq on RTX 5090"),
        ({"format": "fp8", "runtime": "trtllm", "gpu": "A100"}, "no kernel for fp8 on A100"),
        ({"format": "mxfp8", "runtime": "vllm", "dtype": "float16"}, "only with --dtype bfloat16"),
        ({"format": "int4_awq", "kv_cache": "fp8", "runtime": "edge-llm"}, "ignores a quantized KV cache"),
        ({"format": "int8_sq", "smoothquant_form": "modelopt", "runtime": "vllm"}, "cannot store the pre-scale"),
        ({"format": "w4a8_awq", "runtime": "vllm"}, "only in groups of 128, and the hidden size is 576"),
        ({"runtime": "transformers", "tp": 3}, "Use --tp 1 --pp 1"),
        ({"kv_cache": "int8", "target": "modelopt"}, "--target trtllm-ranks"),
        (
            {"format": "int8_sq", "smoothquant_form": "per_tensor", "target": "modelopt"},
            "has no per_tensor SmoothQuant",
        ),
        ({"lm_head": "nvfp4", **RANKS}, "one format for all linears"),
        ({"share_embedding": True, **RANKS}, "head is a tensor of its own"),
        ({"int8_embedding": True, **RANKS}, "needs INT8 weights"),
        ({"format": "int8_wo", "int8_embedding": True, "parallel_embedding": True, "tp": 3, **RANKS}, "wrong scales"),
        ({"exclude": ["dwon_proj"]}, "matches no linear"),
        ({"exclude": ["*"]}, "leaves nothing to quantize"),
        ({"exclude": ["layers.0"], "pp": 2, **RANKS}, "the same places in every stage"),
        ({"exclude": ["down_proj"], "format": "int8_wo", **RANKS}, "portable form"),
        ({"calibration": {"length": 4096}}, "--calib-length 2048 or less"),
        ({"calibration": {"data": "absent.txt"}}, "There is no file or folder"),
        ({"calibration": {"data": "wikitxt"}}, "Did you mean wikitext?"),
    ],
)
def test_a_refusal_names_its_cause_and_its_fix(settings, message, nine_heads):
    (problem,) = plan(nine_heads, **settings).problems
    assert message in str(problem)


def test_the_default_runtime_is_one_whose_groups_fit(nine_heads):
    planned = plan(edit_config(nine_heads, hidden_size=288), format="int4_awq", version=1)
    assert (planned.ok, planned.runtime, planned.recipe.group_size) == (True, "vllm", 32)


def test_every_problem_is_listed_at_once(nine_heads):
    assert len(plan(nine_heads, tp=2, pp=99, calibration={"data": "absent.txt"}).problems) == 3


def test_kv_heads_that_neither_divide_nor_copy_evenly_are_refused(tmp_path):
    model = save_config(tmp_path / "m", NINE_HEADS | {"num_attention_heads": 12})
    assert "TP sizes that work: 1, 3, 6, 12." in str(*plan(model, tp=2, **RANKS).problems)


def test_a_rope_type_that_rank_files_cannot_express_is_refused(nine_heads):
    edit_config(nine_heads, rope_scaling={"rope_type": "proportional"})
    assert "cannot express rope scaling" in str(*plan(nine_heads, **RANKS).problems)


@pytest.mark.parametrize(
    ("family", "settings", "route"),
    [
        ("llama", {}, ("vllm", "compressed-tensors")),
        ("llama", {"runtime": "sglang"}, ("sglang", "compressed-tensors")),
        ("llama", {"version": 1}, ("trtllm", "modelopt")),
        ("llama", {"version": 1, "runtime": "vllm"}, ("vllm", "modelopt")),
        ("llama", {"format": "int8_sq"}, ("vllm", "compressed-tensors")),
        ("llama", {"kv_cache": "int8"}, ("trtllm-engine", "trtllm-ranks")),
        ("llama", {"gpu": "A100", "version": 1}, ("vllm", "modelopt")),
        ("llama", {"format": "int4_awq", "runtime": "vllm"}, ("vllm", "compressed-tensors")),
        ("llama", {"format": "full_prec", "kv_cache": "fp8", "runtime": "vllm"}, ("vllm", "compressed-tensors")),
        ("llama", {"format": "full_prec", "lm_head": "fp8", "runtime": "sglang"}, ("sglang", "compressed-tensors")),
        ("llama", {"format": "int4_wo", "target": "modelopt"}, ("edge-llm", "modelopt")),
        ("gpt2", {}, ("vllm", "compressed-tensors")),
        ("gpt2", {"format": "int4_awq", "target": "modelopt"}, (None, "modelopt")),
    ],
)
def test_the_runtime_picks_the_target(family, settings, route, request):
    planned = plan(request.getfixturevalue(family), **settings)
    assert (planned.ok, planned.runtime, planned.recipe.target) == (True, *route)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"format": "mxfp8", "calibration": {"samples": 4}}, "mxfp8 needs no calibration"),
        ({"group_size": 64}, "--group-size has no effect on fp8"),
        ({"method": "gptq"}, "--method has no effect on fp8"),
        ({"parallel_embedding": True}, "--parallel-embedding has no effect on the compressed-tensors target"),
        ({"embedding_sharding_dim": 1, **RANKS}, "without --parallel-embedding"),
        ({"format": "int4_wo", "group_size": 64, **RANKS}, "one scale for each row"),
        ({"calibration": {"split": "test"}}, "--calib-split has no effect"),
        ({"revision": "main"}, "--revision has no effect"),
        ({"exclude": ["q_proj"], "version": 1}, "Also left unquantized"),
        ({"gpu": "Rubin"}, "is unknown"),
        ({"gpu": "A100", "runtime": "vllm"}, "16-bit activations"),
        ({"gpu": "A100", **RANKS}, "No runtime is known to serve"),
    ],
)
def test_nothing_is_ignored_or_changed_in_silence(settings, warning, llama):
    planned = plan(llama, **settings)
    assert planned.ok
    assert any(warning in text for text in planned.warnings), planned.warnings


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("route", [{}, {"target": "modelopt"}, {"runtime": "transformers"}])
def test_a_resolved_recipe_plans_to_itself(format, route, llama):
    if route.get("target") == "modelopt" and format not in modelopt.STORAGE.keys() | {"full_prec"}:
        route = {"target": "compressed-tensors"}
    first = plan(llama, format=format, dtype="bfloat16", **route)
    again = plan(**first.recipe.model_dump())
    assert first.ok
    assert (again.recipe, again.files, again.warnings) == (first.recipe, first.files, first.warnings)


def test_an_output_that_would_destroy_something_is_refused(own_llama, tmp_path, monkeypatch):
    def problem(output):
        return str(*plan(own_llama, output=str(output)).problems)

    (tmp_path / "taken").mkdir()
    assert problem("taken") == ""
    (tmp_path / "taken/file").touch()
    assert "--overwrite" in problem("taken")
    assert "is a file" in problem("taken/file")
    assert "Cannot create" in problem("taken/file/inside")
    assert "would replace the source model" in problem(own_llama)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    assert "which has 1000 B free" in problem("new")


@pytest.mark.parametrize(
    ("name", "capability"),
    [("H100", 90), ("NVIDIA A100-SXM4-80GB", 80), ("a10g", 86), ("sm_89", 89), ("12.0", 120), ("sm100", 100),
     ("4090", 89), ("RTX4090", 89), ("RTX PRO 6000 Blackwell", 120), ("TPU", None)],
)  # fmt: skip
def test_gpus_are_known_by_the_names_that_people_use(name, capability):
    assert capability_of(name) == capability


def test_the_runtime_table_has_a_verdict_for_every_generation():
    cells = [cell for runtime in RUNTIMES.values() for cell in (*runtime.formats.values(), *runtime.caches.values())]
    assert {len(cell.gpus) for cell in cells} == {len(GENERATIONS)}
