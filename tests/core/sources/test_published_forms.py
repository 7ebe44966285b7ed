"""Sources as publishers and trainers store them, read as transformers reads them."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from support.checkpoints import convert, plan, read_json, weight_bytes
from support.models import edit_config, save_config
from support.stored_forms import random_bytes, save_gpt_oss_in_mxfp4, stored_tensors, weights_of
from support.tensors import edited
from weightsmith import Refused
from weightsmith.sources import tensors as reading
from weightsmith.sources.quantized import open_quantized
from weightsmith.sources.repository import Folder

BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
E8M0 = torch.float8_e8m0fnu


def exponents(*shape, dtype=E8M0):
    return random_bytes(*shape, low=112, high=120).view(dtype)


def fp8_codes(*shape):
    return (50 * torch.randn(shape)).to(torch.float8_e4m3fn)


def dequantized(folder):
    return open_quantized(Folder(folder), dequantize=True)


def save_fp8(folder, tensors):
    save_config(folder, {"model_type": "deepseek_v4", "quantization_config": BLOCK_FP8})
    save_file(tensors | {"embed.weight": torch.ones(64, 64, dtype=torch.bfloat16)}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    root = tmp_path_factory.mktemp("gpt_oss")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_local_experts": 4}
    config = transformers.GptOssConfig(
        vocab_size=96, num_attention_heads=4, num_key_value_heads=2, head_dim=16, **sizes
    )
    transformers.GptOssForCausalLM(config).bfloat16().save_pretrained(root / "floats")
    return save_gpt_oss_in_mxfp4(root / "floats", root / "mxfp4")


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("weight_scale_inv", E8M0), ("weight_scale_inv", torch.uint8), ("scale", E8M0)]
)
def test_block_fp8_with_power_of_two_scales_converts_to_what_transformers_loads(suffix, dtype, own_llama, out):
    with edited(own_llama) as tensors:
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            tensors[name] = fp8_codes(rows, columns)
            tensors[name.replace("weight", suffix)] = exponents(rows // 128, columns // 128, dtype=dtype)
    edit_config(own_llama, quantization_config=BLOCK_FP8 | {"scale_fmt": "ue8m0"})
    convert(own_llama, out, format="full_prec", dequantize=True)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": "float16"}
    expected = transformers.AutoModelForCausalLM.from_pretrained(own_llama, **options).state_dict()
    found = {name: value for file in out.glob("*.safetensors") for name, value in load_file(file).items()}
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def test_fp4_experts_and_stacks_in_an_fp8_checkpoint_are_read_as_transformers_does(tmp_path):
    pairs = {
        ("layers.0.ffn.experts.0.w1.weight", "layers.0.ffn.experts.0.w1.scale"): (
            random_bytes(256, 64).view(torch.int8),
            exponents(256, 4),
        ),
        ("layers.0.attn.wkv.weight", "layers.0.attn.wkv.scale"): (fp8_codes(128, 256), exponents(1, 2)),
        ("experts.gate_up_proj", "experts.gate_up_proj_scale_inv"): (fp8_codes(3, 256, 128), exponents(3, 2, 1)),
        ("experts.down_proj", "experts.down_proj_scale_inv"): (fp8_codes(3, 256, 384), torch.rand(3, 1, 1)),
    }
    tensors = {name: value for names, values in pairs.items() for name, value in zip(names, values, strict=True)}
    found = stored_tensors(dequantized(save_fp8(tmp_path / "v4", tensors)), in_parts=True)
    theirs = Fp8Dequantize(None)._dequantize_one
    expected = {names[0]: theirs(*values, output_dtype=torch.bfloat16) for names, values in pairs.items()}
    torch.testing.assert_close(found, expected | {"embed.weight": torch.ones(64, 64).bfloat16()}, rtol=0, atol=0)


def test_a_matrix_may_end_in_part_of_a_block(tmp_path):
    codes, scales = fp8_codes(192, 160), exponents(2, 2)
    source = dequantized(save_fp8(tmp_path / "ragged", {"wkv.weight": codes, "wkv.scale": scales}))
    spread = torch.kron(2.0 ** (scales.view(torch.uint8).float() - 127), torch.ones(128, 128))[:192, :160]
    assert torch.equal(weights_of(source).tensor("wkv.weight"), (codes.float() * spread).bfloat16())


@pytest.mark.parametrize("in_parts", [False, True])
def test_gpt_oss_in_mxfp4_is_the_float_model_that_transformers_makes_of_it(in_parts, gpt_oss):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": "bfloat16"}
    expected, source = transformers.GptOssForCausalLM.from_pretrained(gpt_oss, **options), dequantized(gpt_oss)
    torch.testing.assert_close(stored_tensors(source, in_parts=in_parts), dict(expected.state_dict()), rtol=0, atol=0)
    assert {n: h.shape for n, h in source.headers.items()} == {n: v.shape for n, v in expected.state_dict().items()}
    assert "quantization_config" not in source.config


def test_one_expert_takes_only_its_own_bytes_and_shards(gpt_oss, tmp_path, monkeypatch):
    folder, name = shutil.copytree(gpt_oss, tmp_path / "sharded"), "model.layers.1.mlp.experts.down_proj"
    tensors = load_file(folder / "model.safetensors")
    shards = [{f"{name}_{end}": tensors.pop(f"{name}_{end}")} for end in ("blocks", "scales")] + [tensors]
    (folder / "model.safetensors").unlink()
    for number, shard in enumerate(shards, 1):
        save_file(shard, folder / f"model-{number}-of-3.safetensors")
    source, shapes, read_at = dequantized(folder), [], reading.read_at
    assert [file.name for file in source.files_of(name)] == ["model-1-of-3.safetensors", "model-2-of-3.safetensors"]
    (folder / "model-3-of-3.safetensors").unlink()
    monkeypatch.setattr(
        reading, "read_at", lambda file, shape, *rest: shapes.append(shape) or read_at(file, shape, *rest)
    )
    assert weights_of(source)._slicer(name)(range(2, 3)).shape == (1, 96, 64)
    assert shapes == [(1, 64, 3, 16), (1, 64, 3)]


def test_mxfp4_scales_that_do_not_fit_are_refused(gpt_oss, tmp_path):
    with edited(shutil.copytree(gpt_oss, tmp_path / "damaged")) as tensors:
        tensors["model.layers.0.mlp.experts.down_proj_scales"] = random_bytes(4, 64, 2)
    with pytest.raises(Refused, match=r"down_proj_scales as U8 .4, 64, 2., which does not fit"):
        dequantized(tmp_path / "damaged")


@pytest.mark.parametrize(
    ("folder", "named", "has_original"),
    [("DeepSeek-V4", None, False), ("DeepSeek-V4", "owner/DeepSeek-V4-Base", False), ("Q-8B-FP8", "owner/Q-8B", True)],
)
def test_the_original_is_asked_for_only_where_there_is_one(folder, named, has_original, tmp_path):
    source = save_fp8(tmp_path / folder, {"wkv.weight": fp8_codes(128, 128), "wkv.scale": exponents(1, 1)})
    if named:
        (source / "README.md").write_text(f"---\nbase_model: {named}\n---\n")
    with pytest.raises(Refused, match="dd --dequantize") as refusal:
        plan(source)
    assert ("original" in refusal.value.problems[0].fix) == has_original


WRAPPED = {
    "compile": lambda name: f"_orig_mod.{name}",
    "ddp": lambda name: f"module._orig_mod.{name}",
    "fsdp": lambda name: (
        "_fsdp_wrapped_module."
        + name.replace(".self_attn", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn")
    ),
}


@pytest.mark.parametrize(("wrapper", "is_pickle"), [("compile", False), ("ddp", True), ("fsdp", False)])
def test_the_names_of_a_trainers_wrappers_are_taken_off(wrapper, is_pickle, llama, own_llama, tmp_path, out):
    file = own_llama / "model.safetensors"
    tensors = {WRAPPED[wrapper](name): value.clone() for name, value in load_file(file).items()}
    file.unlink()
    torch.save(tensors, own_llama / "pytorch_model.bin") if is_pickle else save_file(tensors, file)
    edit_config(own_llama, architectures=["FSDPLlamaForCausalLM"])
    convert(own_llama, out, format="int8_wo")
    convert(llama, tmp_path / "plain", format="int8_wo")
    assert weight_bytes(out) == weight_bytes(tmp_path / "plain")
    assert "FSDP" not in json.dumps(read_json(out / "config.json"))


def test_a_tensor_under_both_a_wrapped_and_a_plain_name_is_refused(own_llama):
    with edited(own_llama) as tensors:
        tensors["_orig_mod.model.norm.weight"] = torch.ones(256)
    with pytest.raises(Refused, match=r"model\.norm\.weight twice"):
        plan(own_llama)
