"""Public reports about checkpoints that were written without an error, and were wrong."""

from fnmatch import fnmatch
from importlib.metadata import version

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

from support.checkpoints import QUICK, convert, plan, read_json
from support.families import LLAMA, VOCABULARY, build_case, load_whole, save_whole
from support.models import random_tokens, save_config, save_tokens, tiny_tokenizer
from support.tensors import edited
from weightsmith import load_recipe

# The fields of compressed-tensors 0.9, which later releases only added to.
OLD_ARGUMENTS = {"num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder"}
OLD_SCHEME = {"targets", "weights", "input_activations", "output_activations"}


@pytest.fixture
def tokens(tmp_path):
    return save_tokens(tmp_path / "tokens.jsonl", random_tokens(8, 32, VOCABULARY))


@pytest.mark.parametrize("method", ["gptq", "modelopt"])
def test_nvfp4_block_scales_stay_numbers_beside_an_extreme_block(method, own_llama, out):
    """MO#1633"""
    with edited(own_llama) as tensors:
        tensors["model.layers.1.self_attn.k_proj.weight"][0, :16] = 3e4
        tensors["model.layers.1.self_attn.q_proj.weight"][0, :16] = 1e-7
    convert(own_llama, out, format="nvfp4", method=method, target="modelopt", calibration=QUICK)
    scales = [tensor for name, tensor in load_file(out / "model.safetensors").items() if name.endswith("weight_scale")]
    codes = torch.cat([scale.view(torch.uint8).flatten() for scale in scales])
    assert (len(scales), int(codes.min()), int(codes.max())) == (14, 0x01, 0x7E)  # 0x7E is 448, and 0x7F is NaN


def test_experts_that_are_stored_stacked_are_never_left_in_floats(tokens, tmp_path, out):
    """MO PR#1323"""
    folder = build_case("qwen3-moe", tmp_path / "m").folder
    settings = {"format": "nvfp4", "runtime": "vllm", "calibration": tokens}
    report, model = convert(folder, out, **settings), load_whole(folder)
    in_layers = [weight for name, weight in model.model.layers.named_parameters() if "proj" in name]
    assert report.quantized_parameters == sum(weight.numel() for weight in in_layers)
    assert report.files == {name: (out / name).stat().st_size for name in report.files}

    save_file(model.state_dict(), folder / "model.safetensors")
    assert model.state_dict()["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    assert convert(folder, tmp_path / "stacked", **settings).quantized_parameters == report.quantized_parameters


@pytest.mark.parametrize("name", ["mixtral", "qwen2-moe"])
def test_exactly_the_matrices_left_in_floats_are_excluded(name, tokens, tmp_path, out):
    """MO PR#1858"""
    convert(build_case(name, tmp_path / "m").folder, out, format="fp8", target="modelopt", calibration=tokens)
    written = load_file(out / "model.safetensors")
    matrices = {name.removesuffix(".weight"): t for name, t in written.items() if t.ndim == 2 and "embed" not in name}
    patterns = read_json(out / "hf_quant_config.json")["quantization"]["exclude_modules"]
    excluded = {path for path in matrices if any(fnmatch(path, pattern) for pattern in patterns)}
    assert excluded == {path for path, tensor in matrices.items() if tensor.dtype == torch.float16}
    assert any(path.endswith(".gate") for path in excluded)


def test_the_damage_of_a_quantized_cache_is_told_apart(tmp_path, out):
    """TRT#4218"""
    folder = save_whole(tmp_path / "m", "qwen2", LLAMA | {"vocab_size": 384}).folder
    tiny_tokenizer().save_pretrained(folder)
    with edited(folder) as tensors:
        tensors["model.layers.0.self_attn.k_proj.bias"][4] = 400
    assert plan(folder, format="fp8").recipe.kv_cache is None
    report = convert(folder, out, format="fp8", kv_cache="fp8", runtime="vllm", calibration=QUICK, verify=True)
    assert report.quality.kl > 3 * report.quality.kl_without_cache
    assert "KV cache does most of the damage" in " ".join(report.warnings)


def test_a_gpu_without_the_kernel_gets_a_format_that_it_has(llama):
    """LC#2048, vllm#35439"""
    (problem,) = plan(llama, format="int8_sq", runtime="vllm", gpu="12.0").problems
    assert "fp8" in problem.fix
    assert plan(llama, format="fp8", runtime="vllm", gpu="12.0").ok


@pytest.mark.parametrize("format", ["int8_sq", "int4_awq"])
def test_vllm_gets_integer_formats_only_as_compressed_tensors(format, llama):
    """vllm#46929"""
    assert plan(llama, format=format, runtime="vllm").recipe.target == "compressed-tensors"
    assert not plan(llama, format=format, runtime="vllm", target="modelopt").ok


@pytest.mark.parametrize("format", ["fp8", "fp8_dynamic", "int8_wo", "int4_wo", "int8_sq", "int4_awq"])
def test_the_config_has_no_field_that_an_older_runtime_would_reject(format, tmp_path):
    """LC#2057"""
    planned = plan(save_config(tmp_path, {"model_type": "llama"}), format=format, target="compressed-tensors")
    config = planned.layout.documents["config.json"]["quantization_config"]
    QuantizationConfig.model_validate(config)
    (scheme,) = config["config_groups"].values()
    assert scheme.keys() - {"format"} <= OLD_SCHEME
    assert {*scheme["weights"], *(scheme.get("input_activations") or ())} <= OLD_ARGUMENTS


def test_the_output_records_what_made_it(llama, out):
    """LC#2057"""
    convert(llama, out, format="int8_wo")
    assert load_recipe(out).made_with.items() >= {(name, version(name)) for name in ("weightsmith", "nvidia-modelopt")}
