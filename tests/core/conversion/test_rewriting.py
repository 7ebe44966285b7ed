"""Our own outputs laid out anew, against converting the original straight to that layout."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import QUICK, REFERENCE, convert, distance, plan, read_json, transformers_logits, weight_bytes
from support.families import build_case
from support.models import edit_config, random_tokens, save_procedural, save_tiny, save_tokens
from support.quantized import CALIBRATED, small_model
from weightsmith import Failed
from weightsmith.models.runner import Runner

MODELOPT, COMPRESSED = {"target": "modelopt"}, {"target": "compressed-tensors"}
FAST = {"calibration": CALIBRATED, "method": "modelopt"}
TOKENS = random_tokens(2, 24)
INPUT_SCALES = ("input_scale", "activation_scaling_factor", "alpha")


def ranks(tp=1, **others):
    return {"target": "trtllm-ranks", "tp": tp} | others


@pytest.fixture(scope="module")
def models(tmp_path_factory, llama):
    """`padded` has sizes that each layout pads in its own way."""
    folder = tmp_path_factory.mktemp("models")
    return {
        "llama": llama,
        "padded": small_model(folder / "padded", intermediate_size=352),
        "mha": save_tiny(folder / "mha", num_key_value_heads=4, num_hidden_layers=1, attention_bias=True),
        "gpt2": small_model(folder / "gpt2", "gpt2"),
    }


def assert_same_but_for_last_bits(found, expected):
    """Padding changes the order in which calibration adds, and so, on some CPUs, the last bits of an input's scale."""
    assert weight_bytes(found).keys() == weight_bytes(expected).keys()
    for file in expected.glob("*.safetensors"):
        tensors, meant = load_file(found / file.name), load_file(file)
        assert tensors.keys() == meant.keys()
        for name, tensor in tensors.items():
            slack = 1e-5 if name.endswith(INPUT_SCALES) else 0
            assert tensor.dtype == meant[name].dtype
            torch.testing.assert_close(tensor.double(), meant[name].double(), rtol=slack, atol=0, msg=name)


def assert_same_checkpoint(found, expected, *, padded=False):
    if padded:
        assert_same_but_for_last_bits(found, expected)
    else:
        assert weight_bytes(found) == weight_bytes(expected)
    assert read_json(found / "config.json") == read_json(expected / "config.json")


SAME_SCHEMES = [
    ("padded", {"format": "full_prec"}, ranks(4, pp=2, parallel_embedding=True), MODELOPT),
    ("gpt2", {"format": "full_prec"}, ranks(2, share_embedding=True, parallel_embedding=True), ranks(4)),
    ("llama", {"format": "fp8", "kv_cache": "fp8", "exclude": "o_proj"}, MODELOPT, ranks(4, pp=2)),
    ("padded", {"format": "fp8", "lm_head": "fp8"}, ranks(4), COMPRESSED),
    ("gpt2", {"format": "fp8"}, COMPRESSED, MODELOPT),
    ("padded", {"format": "nvfp4"}, MODELOPT, ranks(4)),
    ("padded", {"format": "mxfp8"}, COMPRESSED, MODELOPT | {"tp": 2}),
    ("llama", {"format": "w4a8_awq"}, ranks(2), ranks(1, pp=2)),
    ("gpt2", {"format": "int4_awq"}, MODELOPT, MODELOPT | {"tp": 2}),
    ("llama", {"format": "int8_sq"}, ranks(2), MODELOPT),
    ("llama", {"format": "int8_sq", "smoothquant_form": "per_tensor", "kv_cache": "int8"}, ranks(2), ranks(4)),
    ("padded", {"format": "int4_wo"}, ranks(2, weight_order="hopper"), ranks(2, pp=2, weight_order="ampere")),
    ("llama", {"format": "int8_wo"}, ranks(2), ranks(4)),
    ("llama", {"format": "int4_wo"}, {"runtime": "trtllm"}, {"runtime": "edge-llm"}),
]


@pytest.mark.parametrize(("name", "numbers", "first", "second"), SAME_SCHEMES)
def test_it_gives_the_bytes_of_a_direct_conversion(name, numbers, first, second, models, tmp_path, out, monkeypatch):
    convert(models[name], tmp_path / "direct", **FAST, **numbers, **second)
    convert(models[name], tmp_path / "first", **FAST, **numbers, **first)
    monkeypatch.delattr(Runner, "load")
    report = convert(tmp_path / "first", out, verify=numbers["format"] not in ("full_prec", "int8_wo"), **second)
    assert_same_checkpoint(out, tmp_path / "direct", padded=name == "padded")
    assert (report.format, report.calibration_tokens) == (numbers["format"], 0)
    assert any("kept" in note and numbers["format"] in note for note in report.notes)


@pytest.mark.parametrize("family", ["mixtral", "falcon-40b", "phi3"])
def test_other_families_rejoin_and_split_again(family, tmp_path, out):
    source = build_case(family, tmp_path / "model").folder
    settings = {"format": "full_prec", "dtype": "float32"}
    convert(source, tmp_path / "first", **settings, **ranks(4, ep=2))
    convert(source, tmp_path / "direct", **settings, **ranks(2))
    convert(tmp_path / "first", out, tp=2)
    assert_same_checkpoint(out, tmp_path / "direct")


def test_quantized_medusa_heads_are_split_again_with_their_model(tmp_path, out):
    sources = read_json(REFERENCE / "medusa.json")["sources"]
    base, heads = (save_procedural(tmp_path / name, sources[name]) for name in ("llama", "medusa"))
    settings = {"format": "fp8", "medusa": str(heads), "quantize_medusa": True, "draft_length": 9}
    settings["calibration"] = save_tokens(tmp_path / "tokens.jsonl", random_tokens(2, 8, 64))
    convert(base, tmp_path / "first", **settings, **ranks(2))
    convert(base, tmp_path / "direct", **settings, **ranks(4, pp=2))
    convert(tmp_path / "first", out, tp=4, pp=2, verify=True)
    assert_same_checkpoint(out, tmp_path / "direct")


@pytest.mark.parametrize(("family", "variant"), [("baichuan-v2_13b", "v2_13b"), ("vila", None)])
def test_a_named_variant_and_a_language_model_in_a_subfolder_are_found_again(family, variant, tmp_path, out):
    source = build_case(family, tmp_path / "model").folder
    settings = {"format": "mxfp8", "variant": variant}
    convert(source, tmp_path / "first", **settings, **COMPRESSED)
    direct = convert(source, tmp_path / "direct", **settings, **MODELOPT)
    convert(tmp_path / "first", out, **MODELOPT)
    names = [name for name in direct.files if name != "README.md"]
    assert [(out / name).read_bytes() for name in names] == [(tmp_path / "direct" / n).read_bytes() for n in names]
    assert weightsmith.load_recipe(out).variant == variant


def test_a_mix_of_formats_keeps_each_linears_own(llama, tmp_path, out):
    first = convert(
        llama, tmp_path / "first", format="auto", max_size=1_350_000, runtime="vllm", calibration=CALIBRATED
    )
    assert len(set(first.layer_formats.values())) > 1
    convert(tmp_path / "first", out, pp=2, verify=True)
    assert_same_checkpoint(out, tmp_path / "first")


@pytest.mark.parametrize(
    ("name", "numbers", "first", "change"),
    [
        ("mha", {"format": "int4_awq"}, ranks(2), "pre-quant scales move"),
        ("llama", {"format": "int4_wo"}, ranks(2, weight_order="ampere"), None),
        ("llama", {"format": "int8_wo"}, MODELOPT, "scales are rounded to float16"),
    ],
)
def test_transformers_computes_the_same_model_where_schemes_differ(name, numbers, first, change, models, tmp_path, out):
    convert(models[name], tmp_path / "first", calibration=CALIBRATED, **numbers, **first)
    convert(tmp_path / "first", tmp_path / "floats", dequantize=True, format="full_prec", **MODELOPT)
    report = convert(tmp_path / "first", out, runtime="transformers", verify=True)
    assert distance(transformers_logits(out, TOKENS), transformers_logits(tmp_path / "floats", TOKENS)) < 3e-3
    said = [warning for warning in report.warnings if "The codes stay the same" in warning]
    assert any(change in warning for warning in said) if change else not said


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        (
            {"format": "int8_wo"} | MODELOPT,
            {"format": "fp8"},
            "already quantized as int8_wo, which allows no other --format",
        ),
        ({"format": "int8_wo"} | MODELOPT, {"kv_cache": "fp8"}, "no other --kv-cache"),
        ({"format": "int8_wo"} | MODELOPT, ranks(2), "Name a --weight-order"),
        ({"format": "int4_wo"} | MODELOPT, ranks(weight_order="ampere"), "a scale for every 128 weights of a row"),
        ({"format": "fp8_dynamic"} | ranks(2), {}, "o_proj has a scale for every 128 weights of a row"),
        ({"format": "int4_awq"} | MODELOPT, COMPRESSED, "heads with different factors share its values"),
        ({"format": "w4a8_awq"} | COMPRESSED, MODELOPT, "needs an input scale"),
    ],
)
def test_where_the_numbers_do_not_allow_it_the_plan_says_why(first, second, why, llama, out):
    convert(llama, out, calibration=CALIBRATED, **first)
    (problem,) = plan(out, **second).problems
    assert why in str(problem)
    assert f"instead: {llama}." in problem.fix


def test_floats_that_we_wrote_can_still_get_any_format(llama, tmp_path, out):
    convert(llama, tmp_path / "first", format="full_prec", kv_cache="fp8", calibration=CALIBRATED, **ranks(2))
    convert(tmp_path / "first", out, format="int4_wo", **COMPRESSED)
    convert(llama, tmp_path / "direct", format="int4_wo", **COMPRESSED)
    assert_same_checkpoint(out, tmp_path / "direct")


def test_quality_is_carried_over_only_where_it_holds_and_verify_finds_the_original(llama, tmp_path, out):
    first = convert(llama, tmp_path / "first", format="fp8", kv_cache="fp8", verify=True, **FAST, **MODELOPT)
    assert convert(tmp_path / "first", tmp_path / "same", verify=True, **COMPRESSED).quality == first.quality
    assert convert(tmp_path / "same", out, verify=True, **ranks(2)).quality is None
    measured = weightsmith.verify(out, device="cpu")
    assert measured.model == str(llama)
    assert measured.quality.kl == pytest.approx(first.quality.kl, rel=0.25)
    weightsmith.convert(weightsmith.load_recipe(out), tmp_path / "replayed")
    assert_same_checkpoint(tmp_path / "replayed", out)


def test_scales_that_the_new_files_cannot_hold_fail_the_job(llama, tmp_path, out):
    convert(llama, tmp_path / "first", format="fp8", **FAST, **MODELOPT)
    tensors = load_file(path := tmp_path / "first" / "model.safetensors", backend="pread")
    tensors["model.layers.1.self_attn.k_proj.weight_scale"] *= 2
    save_file(tensors, path)
    with pytest.raises(Failed, match=r"The scale of key \(layer 2 of 2\)"):
        convert(tmp_path / "first", out, verify=True, **ranks())
    assert not out.exists()


def test_rank_files_cannot_give_back_the_vision_parts(tmp_path, out):
    convert(build_case("llava", tmp_path / "model").folder, out, format="full_prec", **ranks())
    assert plan(out, tp=2).ok
    assert "only the language model" in plan(out, **MODELOPT).problems[0].cause


def test_a_native_output_that_was_laid_out_anew_verifies_against_its_original(own_llama):
    edit_config(own_llama, model_type="xverse", architectures=None)
    first = convert(own_llama, "first", native=True, calibration=QUICK, verify=True)
    convert("first", "second", target="compressed-tensors")
    assert weightsmith.verify("second").quality.kl == pytest.approx(first.quality.kl)
