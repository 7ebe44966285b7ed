"""What the configs have to say for each program that reads them. tests/runtimes holds them against the real loaders."""

import re
from fnmatch import fnmatchcase

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import QUICK, convert, distance, our_logits, plan, read_json, transformers_logits
from support.families import LLAMA, build_case, save_whole
from support.models import random_tokens, save_tokens
from weightsmith.formats.quantize import dequantize
from weightsmith.targets.hugging_face import WEIGHTS_KEY

LAYER = "model.layers.1"
ATTENTION = [f"{LAYER}.self_attn.{name}_proj" for name in "qkvo"]
TOKENS = random_tokens(4, 16, vocabulary=100)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return build_case("mixtral", tmp_path_factory.mktemp("mixtral")).folder


@pytest.fixture
def calibration(tmp_path):
    return save_tokens(tmp_path / "tokens.jsonl", TOKENS)


def settings_of(model, **settings):
    planned = plan(model, **settings)
    assert not planned.problems
    return planned.layout.documents["config.json"]["quantization_config"]


def mixed(model, **settings):
    """The settings of a mix with the first layer in its lowest format, and the second's attention in the next."""
    mix = plan(model, format="auto", max_size="1GB", **settings).task.mix
    names = (name for group in mix.groups for name in group.names)
    chosen = {name: mix.ladder[name.startswith(LAYER) and ".mlp." not in name] for name in names}
    return settings_of(model, format="auto", layer_formats=chosen, **settings)


def matches(patterns, name):
    return any(re.match(p.removeprefix("re:"), name) if p.startswith("re:") else p == name for p in patterns)


def formats_of(settings, name):
    if "quantized_layers" in settings:
        return [layer["quant_algo"] for path, layer in settings["quantized_layers"].items() if path == name]
    groups = (group for group in settings["config_groups"].values() if matches(group["targets"], name))
    return [f"{group['weights']['type']}{group['weights']['num_bits']}" for group in groups]


@pytest.mark.parametrize(("target", "gpu"), [("compressed-tensors", "H100"), ("modelopt", "B200")])
def test_a_mix_for_sglang_names_the_linears_that_it_fuses(target, gpu, llama):
    settings = mixed(llama, runtime="sglang", target=target, gpu=gpu)
    attention, mlp = (formats_of(settings, name) for name in (ATTENTION[0], f"{LAYER}.mlp.up_proj"))
    assert len({*attention, *mlp}) == 2
    assert formats_of(settings, f"{LAYER}.self_attn.qkv_proj") == attention
    assert formats_of(settings, f"{LAYER}.mlp.gate_up_proj") == mlp
    assert not formats_of(mixed(llama, runtime="vllm", target=target, gpu=gpu), f"{LAYER}.self_attn.qkv_proj")


def test_a_mix_for_sglang_names_mixtrals_experts_as_it_asks_for_them(mixtral, calibration):
    settings = mixed(mixtral, runtime="sglang", gpu="B200", calibration=calibration)
    for layer, format in enumerate(("float4", "float8")):
        for name in ("gate_proj", "up_proj", "down_proj"):
            assert formats_of(settings, f"layers.{layer}.block_sparse_moe.experts.0.{name}") == [format]


def test_beside_a_quantized_head_every_other_linear_is_ignored(llama):
    ignored = settings_of(llama, runtime="sglang", format="full_prec", lm_head="fp8")["ignore"]
    assert all(matches(ignored, name) for name in (*ATTENTION, f"{LAYER}.mlp.down_proj"))
    assert not matches(ignored, "lm_head")


def test_integer_experts_beside_an_fp8_head_have_the_format_that_sglang_asks_for(calibration, tmp_path, out):
    source = build_case("qwen3-moe", tmp_path / "model").folder
    convert(source, out, runtime="sglang", format="int8_wo", lm_head="fp8", calibration=calibration)
    config = read_json(out / "config.json")["quantization_config"]
    assert (config["format"], formats_of(config, "lm_head")) == ("pack-quantized", ["float8"])
    assert distance(transformers_logits(out, TOKENS), our_logits(out, TOKENS)[1]) < 0.02


@pytest.mark.parametrize(
    ("model_type", "settings", "experts"),
    [
        ("llama4_text", {"intermediate_size_mlp": 192, "head_dim": 32}, "feed_forward.experts"),
        ("granitemoe", {}, "block_sparse_moe.experts"),
    ],
)
def test_experts_that_stay_in_floats_are_ignored(model_type, settings, experts, tmp_path, out):
    source = save_whole(tmp_path / "model", model_type, LLAMA | {"num_local_experts": 4} | settings).folder
    convert(source, out, format="int8_wo", runtime="vllm", exclude=[f"*{experts.partition('.')[0]}*"])
    ignored = read_json(out / "config.json")["quantization_config"]["ignore"]
    assert all(matches(ignored, f"{LAYER}.{experts}{end}") for end in ("", ".0.gate_proj", ".3.down_proj"))
    assert not any(matches(ignored, name) for name in ATTENTION)
    assert distance(transformers_logits(out, TOKENS), our_logits(out, TOKENS)[1]) < 2e-3


@pytest.mark.parametrize("nesting", ["model", "model.language_model", "language_model.model"])
def test_an_exclusion_matches_however_sglang_nests_the_language_model(nesting, calibration, tmp_path):
    source = build_case("qwen2.5-vl", tmp_path / "model").folder
    asked = {"runtime": "sglang", "exclude": ["layers.1.self_attn.[qkv]_proj"], "calibration": calibration}
    listed = settings_of(source, target="modelopt", **asked)["ignore"]
    wildcards = [wildcard.replace("attn.qkv", "attn.qkv_proj") for wildcard in listed]  # as SGLang does
    patterns = settings_of(source, target="compressed-tensors", **asked)["ignore"]
    for layer, is_excluded in ((f"{nesting}.layers.0", False), (f"{nesting}.layers.1", True)):
        assert any(fnmatchcase(f"{layer}.self_attn.qkv_proj", wildcard) for wildcard in wildcards) == is_excluded
        assert matches(patterns, f"{layer}.self_attn.q_proj") == is_excluded


def test_w4a8_is_measured_with_the_fp8_scales_of_vllms_kernel(llama):
    layout = plan(llama, format="w4a8_awq", runtime="vllm").layout
    scheme = layout.blocks[1].schemes["query"]
    codes = torch.zeros(1, 256)
    codes[0, [0, 1, 128, 129]] = torch.tensor([1.0, -8, 1, 7])
    real = dequantize(scheme, {"weight": codes, "scale": torch.tensor([[448.0, 100]])})
    # Over 8, the scales are 56 and 12.5, which FP8 holds as 12; and it holds 7 times that as 80.
    assert real[0, [0, 1, 128, 129]].tolist() == [448, -8 * 448, 8 * 12, 8 * 80]


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("llama", {"format": "fp8", "target": "modelopt"}),
        ("llama", {"format": "int8_wo", "runtime": "trtllm"}),
        ("gpt2", {"format": "fp8_dynamic", "target": "compressed-tensors"}),
        ("mixtral", {"format": "nvfp4", "target": "compressed-tensors", "dtype": "bfloat16"}),
    ],
)
def test_transformers_raises_on_what_it_would_misread(source, settings, calibration, request, out):
    convert(request.getfixturevalue(source), out, calibration=calibration, **settings)
    with pytest.raises(ValueError, match="would misread these quantized weights"):
        AutoModelForCausalLM.from_pretrained(out)
    assert AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(out))  # the servers use no more of it


@pytest.mark.parametrize("settings", [{"format": "fp8"}, {"format": "full_prec", "dequantize": True}])
def test_transformers_loads_such_a_folder_once_it_is_converted_for_it(settings, llama, tmp_path, out):
    first = tmp_path / "first"
    convert(llama, first, format="fp8", target="modelopt", calibration=QUICK)
    convert(first, out, runtime="transformers", **settings)
    assert WEIGHTS_KEY in read_json(first / "config.json")
    assert distance(transformers_logits(out, TOKENS), transformers_logits(llama, TOKENS)) < 0.2


@pytest.mark.parametrize(("runtime", "is_barred"), [("vllm", True), ("trtllm", False)])
def test_trtllm_can_still_take_a_vision_tower_through_transformers(runtime, is_barred, calibration, tmp_path):
    source = build_case("qwen2-vl", tmp_path / "model").folder
    layout = plan(source, runtime=runtime, target="modelopt", calibration=calibration).layout
    assert (WEIGHTS_KEY in layout.documents["config.json"]) == is_barred
