"""What a runtime is known to fail on is refused in the plan, and the printed command starts as planned."""

import json
import shlex

import pytest
from transformers import Gemma2Config, Gemma2ForCausalLM

import weightsmith
from support.models import VOCABULARY, tiny_tokenizer
from weightsmith import Recipe
from weightsmith.planning.runtimes.limits import limits
from weightsmith.planning.runtimes.support import RUNTIMES

SIZES = {"num_hidden_layers": 2, "hidden_size": 512, "intermediate_size": 1024, "vocab_size": 512}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 131072}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 768}
CONFIGS = {
    **{name: SIZES | {"model_type": name} for name in ("llama", "qwen3", "phi3", "gemma2", "mixtral", "olmo2", "lfm2")},
    "odd": SIZES | {"model_type": "qwen2", "intermediate_size": 1152},
    "experts": SIZES | EXPERTS | {"model_type": "qwen3_moe"},
    "granite-h": SIZES | {"model_type": "granitemoehybrid", "mamba_n_groups": 1},
    "gpt2": {"model_type": "gpt2", "n_layer": 2},
    "mamba": {"model_type": "mamba", "num_hidden_layers": 2},
}


@pytest.fixture
def plan(tmp_path):
    def planned(name, **settings):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | {"dtype": "bfloat16"}))
        return weightsmith.plan(Recipe.of({"model": str(tmp_path), **settings}))

    return planned


def causes(plan):
    return " ".join(map(str, plan.problems))


# Each limit, with a model and settings that meet it, and the nearest settings that do not.
CASES = {
    "vllm-dropped-models": ("mamba", {"format": "fp8_dynamic"}, {"runtime": "transformers"}),
    "vllm-modelopt-on-turing": ("llama", {"gpu": "T4", "target": "modelopt"}, {"gpu": "A100"}),
    "vllm-int8-experts": (
        "experts",
        {"format": "int8_sq", "smoothquant_form": "per_tensor"},
        {"smoothquant_form": None},
    ),
    "vllm-w4a8-experts": ("experts", {"format": "w4a8_awq", "tp": 2}, {"tp": 1}),
    "vllm-gpt2-cache": ("gpt2", {"kv_cache": "fp8"}, {"kv_cache": None}),
    "vllm-int8-zero-points": ("llama", {"format": "int8_wo", "zero_point": True, "gpu": "A100"}, {"gpu": "H100"}),
    "vllm-int8-expert-zero-points": ("experts", {"format": "int8_wo", "zero_point": True}, {"format": "int4_wo"}),
    "sglang-expert-zero-points": (
        "experts",
        {"format": "int4_wo", "zero_point": True},
        {"layer_format": "experts=fp8_dynamic"},
    ),
    "sglang-fp8-blocks-in-a-mix": ("llama", {"layer_format": "mlp=fp8_block"}, {"runtime": "vllm"}),
    "sglang-cache": ("qwen3", {"kv_cache": "fp8"}, {"runtime": "vllm"}),
    "sglang-pipeline": ("gemma2", {"pp": 2}, {"pp": 1, "tp": 2}),
    "sglang-head": ("mixtral", {"lm_head": "fp8"}, {"lm_head": None}),
    "sglang-modelopt-on-ampere": ("llama", {"gpu": "A100", "target": "modelopt"}, {"gpu": "L4"}),
    "sglang-int8-scales": ("llama", {"format": "int8_sq", "smoothquant_form": "per_channel"}, {"runtime": "vllm"}),
    "sglang-marlin-width": ("odd", {"format": "int8_wo", "tp": 4}, {"format": "int4_wo"}),
    "vllm-lfm2-cache": ("lfm2", {"kv_cache": "fp8"}, {"kv_cache": None}),
    "vllm-mamba-groups": ("granite-h", {"format": "int8_wo", "tp": 2}, {"exclude": "in_proj"}),
    "transformers-expert-zero-points": ("experts", {"format": "int4_wo", "zero_point": True}, {"zero_point": False}),
    "trtllm-head": ("llama", {"lm_head": "fp8"}, {"lm_head": None}),
}


def without_text(plan):
    """A config alone has no tokenizer to calibrate with, which is not what these tests are about."""
    return [str(problem) for problem in plan.problems if "tokenizer" not in str(problem)]


@pytest.mark.parametrize("name", CASES)
def test_a_known_fault_is_refused_with_its_reason_and_its_neighbour_is_not(plan, name):
    (model, settings, mended), limit = CASES[name], limits()[name]
    settings = {"runtime": limit.runtime} | settings
    refused = causes(plan(model, **settings))
    assert limit.because in refused
    assert limit.instead in refused
    assert not without_text(plan(model, **settings | mended))


def test_the_user_can_lift_a_limit_and_the_next_one_then_applies(plan, tmp_path, monkeypatch):
    (tables := tmp_path / "tables.toml").write_text("[limits]\ntrtllm-head.lifted = true\n")
    monkeypatch.setenv("WEIGHTSMITH_TABLES", str(tables))
    settings = {"runtime": "trtllm", "format": "fp8_dynamic", "lm_head": "nvfp4"}
    assert not without_text(plan("llama", **settings))
    second = limits()["trtllm-compressed-tensors-head"].because
    assert second in causes(plan("llama", **settings, target="compressed-tensors"))


def test_tensorrt_llm_gets_no_mix_for_phi_3(plan):
    settings = {"runtime": "trtllm", "format": "auto", "max_size": "1GiB"}
    assert "No mix of formats" in causes(plan("phi3", **settings))
    assert "No mix of formats" not in causes(plan("llama", **settings))


def test_a_model_that_vllm_dropped_goes_to_transformers_by_default(plan):
    assert plan("mamba", format="fp8_dynamic").runtime == "transformers"


def test_a_stored_recipe_on_an_old_card_gets_the_target_that_loads_there(plan):
    assert plan("llama", version=1, runtime="vllm", gpu="T4").recipe.target == "compressed-tensors"
    assert plan("llama", version=1, runtime="vllm", gpu="H100").recipe.target == "modelopt"


@pytest.mark.parametrize(
    ("runtime", "settings", "works"),
    [
        ("sglang", {"format": "fp8", "gpu": "L40S"}, True),
        ("sglang", {"format": "fp8", "gpu": "A100"}, True),
        ("sglang", {"format": "int8_sq", "gpu": "B200"}, False),
        ("sglang", {"format": "mxfp8", "gpu": "H100"}, False),
        ("sglang", {"format": "mxfp8", "target": "modelopt"}, False),
        ("vllm", {"format": "fp8", "gpu": "T4"}, True),
        ("vllm", {"format": "fp8", "gpu": "T4", "kv_cache": "fp8"}, False),
        ("vllm", {"format": "w4a8_awq", "gpu": "RTX 5090"}, False),
        ("vllm", {"format": "int4_wo", "gpu": "V100"}, False),
        ("vllm", {"format": "full_prec", "gpu": "V100"}, True),
    ],
)
def test_which_gpus_run_a_format(plan, runtime, settings, works):
    assert (not without_text(plan("llama", runtime=runtime, **settings))) == works


@pytest.mark.parametrize(
    ("runtime", "start", "flag"),
    [
        ("vllm", "vllm serve", "--max-model-len"),
        ("sglang", "sglang serve --model-path", "--context-length"),
        ("trtllm", "trtllm-serve", "--max_seq_len"),
    ],
)
@pytest.mark.parametrize(("asked", "planned"), [(None, "8192"), (32768, "32768")])
def test_the_serve_command_has_the_context_length_that_was_planned(plan, runtime, start, flag, asked, planned):
    command = plan("llama", runtime=runtime, context_length=asked).command
    words = shlex.split(command)
    assert command.startswith(start)
    assert words[words.index(flag) + 1] == planned


def test_sglang_is_found_in_an_environment_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not RUNTIMES["sglang"].is_installed
    (tmp_path / "sglang").touch(0o755)
    assert RUNTIMES["sglang"].is_installed


def test_the_plan_and_the_card_say_what_loads_the_folder_and_whether_that_was_tested(plan):
    usual = plan("llama", format="int4_wo")
    assert usual.loads_in.startswith("vLLM (tested with vLLM 0.36), SGLang")
    assert "transformers (tested with transformers" in usual.loads_in
    assert f"This folder loads in {usual.loads_in}." in usual.spec.card().decode()
    for_nvidia = plan("llama", runtime="trtllm").loads_in
    assert for_nvidia.startswith("TensorRT-LLM (not tested)")
    assert for_nvidia.endswith("but not transformers")
    assert plan("olmo2", format="fp8_dynamic").loads_in.startswith("vLLM (not tested)")


def test_an_output_from_before_a_limit_was_known_can_still_be_verified(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    Gemma2ForCausalLM(Gemma2Config(**sizes, head_dim=16)).save_pretrained(source := tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    (tables := tmp_path / "tables.toml").write_text("[limits]\nsglang-pipeline.lifted = true\n")
    recipe = Recipe.of({"model": str(source), "runtime": "sglang", "format": "fp8_dynamic", "pp": 2, "device": "cpu"})
    with monkeypatch.context() as patch:
        patch.setenv("WEIGHTSMITH_TABLES", str(tables))
        report = weightsmith.convert(recipe, tmp_path / "out")
    assert not weightsmith.plan(recipe).ok
    assert weightsmith.verify(tmp_path / "out").quality.kl == pytest.approx(report.quality.kl)
