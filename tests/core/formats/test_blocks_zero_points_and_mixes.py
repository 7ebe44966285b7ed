"""Block FP8, MXFP4, NVFP4 weights, zero points and mixes by pattern, from the plan to transformers."""

from functools import cache

import pytest

import weightsmith
from support.checkpoints import convert, plan, recipe_for, weight_bytes
from support.current_models import save_current
from support.in_transformers import CALIBRATION, kl, load, logits, verification_tokens

SETTINGS = {
    "fp8_block": {"format": "fp8_block"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4_wo": {"format": "nvfp4_wo"},
    "int4-zero-point": {"format": "int4_awq", "zero_point": True},
    "int8-zero-point": {"format": "int8_wo", "zero_point": True},
    "down_proj-in-int8": {"format": "int4_awq", "layer_format": "re:mlp.down_proj=int8_wo"},
    "attention-in-int8": {"format": "int4_awq", "layer_format": "self_attn=int8_wo"},
    "experts-in-int4": {"format": "fp8_dynamic", "layer_format": "experts=int4_wo"},
    "experts-in-nvfp4": {"format": "fp8", "layer_format": "experts=nvfp4"},
    "one-layers-experts-in-int8": {"format": "int4_wo", "layer_format": "layers.1.mlp.experts=int8_wo"},
}
DENSE = [name for name in SETTINGS if "experts" not in name]
WITH_EXPERTS = [name for name in SETTINGS if name not in ("down_proj-in-int8", "int8-zero-point")]
CASES = [*(("qwen3", name) for name in DENSE), *(("qwen3-moe", name) for name in WITH_EXPERTS)]


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    sizes = {"hidden_size": 256, "head_dim": 64}  # so that a matrix has more than one block
    return cache(lambda name: save_current(name, tmp_path_factory.mktemp("source"), **sizes))


@pytest.mark.parametrize(("model", "case"), CASES)
def test_transformers_finds_the_reports_kl_or_raises_as_the_plan_says(model, case, source_of, out):
    source, settings = source_of(model), SETTINGS[case] | {"calibration": CALIBRATION}
    planned, report = plan(source, **settings), convert(source, out, verify=True, **settings)
    assert planned.weight_bytes == sum(map(len, weight_bytes(out).values()))
    if "but not transformers" in planned.loads_in:
        assert plan(source, runtime="transformers", **settings).problems
        with pytest.raises(ValueError, match="would misread"):
            load(out)
        return
    tokens, is_fp4 = verification_tokens(out), "fp4" in case
    loaded = load(out, "bfloat16" if is_fp4 else "float32")  # it unpacks FP4 to no other type
    found = kl(logits(load(source), tokens), logits(loaded, tokens)) / report.quality.kl
    if case == "mxfp4":  # it scales the inputs otherwise than the kernels do, and leaves those of experts as they are
        assert 0.5 < found < 1.1
    else:
        assert found == pytest.approx(1, abs=0.1 if is_fp4 or "fp8" in settings["format"] else 0.02)


@pytest.mark.parametrize("format", ["int4_wo", "int8_wo"])
def test_zero_points_lose_less(format, source_of):
    recipes = (recipe_for(source_of("qwen3"), zero_point=zero_point) for zero_point in (False, True))
    symmetric, asymmetric = (weightsmith.compare(recipe, [format])[0].quality.kl for recipe in recipes)
    assert asymmetric < symmetric


def test_mxfp4_gets_the_only_type_that_the_runtimes_take_it_with(llama):
    planned = plan(llama, format="mxfp4")
    assert (planned.ok, planned.recipe.dtype) == (True, "bfloat16")
    assert any("float16 weights are cast to bfloat16" in note for note in planned.notes)


@pytest.mark.parametrize(
    ("runtime", "gpu", "rounds"), [("vllm", "B200", True), ("vllm", "H100", False), ("sglang", "B200", False)]
)
def test_mxfp4_is_calibrated_and_measured_as_the_planned_gpu_serves_it(runtime, gpu, rounds, llama):
    layer = plan(llama, format="mxfp4", runtime=runtime, gpu=gpu).require_work().layout.blocks[1]
    assert {scheme.inputs is not None for scheme in layer.schemes.values()} == {rounds}


def test_calibration_of_mxfp4_follows_an_override_of_the_runtime_table(llama, tmp_path, monkeypatch):
    (tables := tmp_path / "tables.toml").write_text('[runtimes.vllm]\nformats.mxfp4.gpus = "NWWYY?Y"')
    monkeypatch.setenv("WEIGHTSMITH_TABLES", str(tables))
    layer = plan(llama, format="mxfp4", runtime="vllm", gpu="H100").require_work().layout.blocks[1]
    assert {scheme.inputs is not None for scheme in layer.schemes.values()} == {True}


def test_compare_gives_what_each_conversion_reports(source_of):
    recipe = recipe_for(source_of("qwen3-moe"), calibration=CALIBRATION, layer_format="o_proj=int8_wo")
    for row in weightsmith.compare(recipe, ["FP8_BLOCK", "mxfp4", "NVFP4A16"]):
        report = weightsmith.convert(row.plan.recipe.changed(verify=True), row.plan.recipe.format)
        assert (row.plan.weight_bytes, row.quality) == (report.weight_bytes, report.quality)


def test_auto_chooses_among_three_formats_and_transformers_loads_the_mix(source_of, out):
    source = source_of("qwen3")
    low, high = (plan(source, format=name).weight_bytes for name in ("int4_awq", "int8_wo"))
    settings = {"max_size": (3 * low + high) // 4, "calibration": CALIBRATION, "verify": True}
    report = convert(source, out, format="auto", **settings)
    assert plan(source, format="auto", **settings).task.mix.ladder == ("int4_awq", "nvfp4_wo", "int8_wo", "full_prec")
    tokens = verification_tokens(out)
    found = kl(logits(load(source), tokens), logits(load(out, "bfloat16"), tokens))
    assert found == pytest.approx(report.quality.kl, rel=0.15)


@pytest.mark.parametrize("case", ["fp8_block", "mxfp4", "int4-zero-point", "experts-in-nvfp4", "attention-in-int8"])
def test_an_output_is_laid_out_again_and_verified_from_its_files_alone(case, source_of, tmp_path, out):
    source = source_of("qwen3-moe")
    report = convert(source, out, verify=True, calibration=CALIBRATION, **SETTINGS[case])
    again = convert(out, tmp_path / "again", pp=2, verify=True)
    assert (weight_bytes(tmp_path / "again"), again.quality) == (weight_bytes(out), report.quality)
    for file in out.glob("weightsmith*"):
        file.unlink()
    assert weightsmith.verify(out, source=str(source)).quality.kl == pytest.approx(report.quality.kl, rel=0.01)


@pytest.mark.parametrize("targets", [("modelopt", "compressed-tensors"), ("compressed-tensors", "modelopt")])
def test_nvfp4_weights_move_between_the_targets(targets, source_of, tmp_path, out):
    settings = {"format": "nvfp4_wo", "runtime": "vllm", "calibration": CALIBRATION, "verify": True}
    report = convert(source_of("qwen3-moe"), out, target=targets[0], **settings)
    convert(out, tmp_path / "moved", runtime="vllm", target=targets[1])
    assert weightsmith.verify(tmp_path / "moved").quality.kl == pytest.approx(report.quality.kl, rel=1e-3)


@pytest.mark.parametrize("case", ["fp8_block", "mxfp4", "int4-zero-point"])
def test_what_modelopts_layout_cannot_hold_is_not_moved_there(case, source_of, out):
    convert(source_of("qwen3"), out, calibration=CALIBRATION, **SETTINGS[case])
    assert "modelopt" in plan(out, target="modelopt").problems[0].cause.lower()
