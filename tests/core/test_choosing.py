"""Choosing by measurement: `compare`, and `--format auto`."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import (
    QUICK,
    convert,
    distance,
    our_logits,
    plan,
    read_json,
    recipe_for,
    transformers_logits,
    weight_bytes,
)
from support.families import VOCABULARY, build_case
from support.models import random_tokens, save_tiny, save_tokens
from weightsmith import Refused
from weightsmith.pipeline.calibrator import Calibrator
from weightsmith.sources.tensors import SourceWeights


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Its intermediate size has to be padded for INT4, and not for FP8."""
    return save_tiny(tmp_path_factory.mktemp("odd"), hidden_size=128, intermediate_size=208, tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("runtime", "formats"),
    [("vllm", ["FP8", "int4-awq", "int8_wo", "nvfp4", "int8_sq"]), ("trtllm", ["int4_awq", "w4a8_awq", "fp8"])],
)
def test_each_row_is_what_that_conversion_reports_and_the_weights_are_read_once(runtime, formats, odd, monkeypatch):
    """The figures are equal and not merely close, since one last bit in a statistic can tip many roundings."""
    read, blocks = SourceWeights.read, []
    monkeypatch.setattr(SourceWeights, "read", lambda *given: blocks.append(given[1].layer) or read(*given))
    rows = weightsmith.compare(recipe_for(odd, runtime=runtime, method="gptq", calibration=QUICK), formats)
    assert [layer for layer in blocks if layer is not None] == [0, 1]
    for row in rows:
        report = weightsmith.convert(row.plan.recipe.changed(verify=True), row.plan.recipe.format)
        assert (row.plan.weight_bytes, row.quality) == (report.weight_bytes, report.quality)


@pytest.mark.parametrize(
    ("formats", "passes"), [(["fp8", "nvfp4", "int8_sq"], 1), (["fp8", "int4_awq", "nvfp4"], 2), (["int8_wo"], 0)]
)
def test_formats_that_are_padded_alike_share_a_calibration_pass(formats, passes, odd, monkeypatch):
    observe, layers = Calibrator.observe, []

    def counted(self, layer, *given, **named):
        layers.append(layer.step.block.layer)
        return observe(self, layer, *given, **named)

    monkeypatch.setattr(Calibrator, "observe", counted)
    weightsmith.compare(recipe_for(odd, method="gptq", calibration=QUICK), formats)
    assert layers.count(0) == passes


def test_a_format_that_cannot_work_stops_the_comparison_by_name(odd):
    with pytest.raises(Refused, match="int8_sq: TensorRT-LLM does not load"):
        weightsmith.compare(recipe_for(odd, runtime="trtllm"), ["fp8", "int8_sq"])


def halfway(model, **settings):
    return sum(plan(model, format=name, **settings).weight_bytes for name in ("int4_awq", "int8_wo")) // 2


@pytest.mark.parametrize("loud", [0, 1])
def test_the_layer_that_matters_gets_the_bits_and_transformers_loads_the_mix(loud, own_llama, out):
    tensors = load_file(own_llama / "model.safetensors", backend="pread")
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        tensors[f"model.layers.{1 - loud}.{name}.weight"] /= 200
    save_file(tensors, own_llama / "model.safetensors", {"format": "pt"})
    budget = halfway(own_llama, runtime="transformers") + 4096
    settings = {"runtime": "transformers", "dtype": "float16", "calibration": QUICK}
    report = convert(own_llama, out, format="auto", max_size=budget, **settings)

    assert sum(path.stat().st_size for path in out.glob("*.safetensors")) == report.weight_bytes <= budget
    assert {name.split(".")[2] for name, chosen in report.layer_formats.items() if chosen != "int4_awq"} == {str(loud)}
    tokens = random_tokens()
    assert distance(transformers_logits(out, tokens), our_logits(out, tokens)[1]) < 0.01


def test_the_saved_recipe_replays_without_searching(llama, tmp_path, out, monkeypatch):
    convert(llama, out, format="auto", runtime="trtllm", max_size=halfway(llama, runtime="trtllm"), calibration=QUICK)
    recipe, layers = (
        weightsmith.load_recipe(out),
        read_json(out / "hf_quant_config.json")["quantization"]["quantized_layers"],
    )
    assert (recipe.format, len(recipe.layer_formats), recipe.runtime) == ("auto", 14, "trtllm")
    assert {layer["quant_algo"] for layer in layers.values()} == {"W4A16_AWQ", "W8A16"}
    monkeypatch.delattr("weightsmith.conversion.convert.choose_formats")
    weightsmith.convert(recipe, tmp_path / "again")
    assert weight_bytes(tmp_path / "again") == weight_bytes(out)

    torn = recipe.layer_formats | {
        "model.layers.0.self_attn.q_proj": "int4_awq",
        "model.layers.0.self_attn.k_proj": "int8_wo",
    }
    assert "share one format" in str(weightsmith.plan(recipe.changed(layer_formats=torn, output=None)).problems)


def test_experts_stay_uniform_and_blackwell_gets_its_own_formats(tmp_path, out):
    case = build_case("mixtral", tmp_path / "model")
    settings = {
        "runtime": "vllm",
        "gpu": "B200",
        "calibration": save_tokens(tmp_path / "t.jsonl", random_tokens(4, 32, VOCABULARY)),
    }
    budget = sum(plan(case.folder, format=name, **settings).weight_bytes for name in ("nvfp4", "fp8")) // 2
    report = convert(case.folder, out, format="auto", max_size=budget, **settings)
    assert {"nvfp4"} < set(report.layer_formats.values()) <= {"nvfp4", "fp8", "full_prec"}
    tensors = load_file(out / "model.safetensors")
    for layer in range(2):
        kinds = {
            t.dtype
            for name, t in tensors.items()
            if f".{layer}.block_sparse_moe.experts" in name and name.endswith(("weight", "weight_packed"))
        }
        assert kinds in ({torch.uint8}, {torch.float8_e4m3fn})


def test_no_budget_is_ever_exceeded(llama):
    sizes = [plan(llama, format=name, runtime="vllm").weight_bytes for name in ("int4_awq", "full_prec")]
    for budget in range(sizes[0], sizes[1] + 50_000, 49_999):
        planned = plan(llama, format="auto", runtime="vllm", max_size=budget)
        assert (planned.is_estimate, budget - 270_000 < planned.weight_bytes <= budget) == (True, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"format": "auto"}, "needs a budget"),
        ({"format": "auto", "max_size": "100KiB"}, "at least"),
        ({"format": "auto", "max_size": "1GB", "runtime": "trtllm-engine"}, "No mix of formats"),
        ({"format": "fp8", "max_size": "1MiB"}, "use --format auto"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(settings, words, llama):
    assert words in str(plan(llama, **settings).problems)
