"""The modelopt target and the modelopt method, against ModelOpt itself."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from benchmarks.peers import run_modelopt
from support.checkpoints import QUICK, REFERENCE, convert, described, distance, our_logits, read_json
from support.models import random_tokens, save_tiny, save_tokens

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@pytest.mark.parametrize("path", sorted((REFERENCE / "modelopt").glob("*.json")), ids=lambda path: path.stem)
def test_names_shapes_and_configs_are_modelopts(path, tmp_path, out):
    shape = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256}
    source = save_tiny(tmp_path / "model", tokenizer=False, **shape)
    special = {"fp8_kv": {"format": "fp8", "kv_cache": "fp8"}, "fp8_pc_pt": {"format": "fp8_dynamic"}}
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(vocabulary=256))
    settings = special.get(path.stem, {"format": path.stem})
    convert(source, out, target="modelopt", group_size=64, calibration=calibration, **settings)

    reference = read_json(path)
    written = {name: facts[:2] for name, facts in described(out / "model.safetensors").items()}
    assert written == {name: facts[:2] for name, facts in reference["tensors"].items()}
    config, separate = read_json(out / "config.json")["quantization_config"], read_json(out / "hf_quant_config.json")
    assert config.pop("producer")["name"] == separate["producer"]["name"] == "modelopt"
    assert config == {key: value for key, value in reference["quantization_config"].items() if key != "producer"}
    assert separate["quantization"] == reference["hf_quant_config"]["quantization"]


def both_exports(source, format, tmp_path, dtype="float32"):
    tokens = random_tokens()
    with torch.no_grad():
        whole = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        run_modelopt(whole, format, 128, tokens, tmp_path / "theirs")
    calibration = save_tokens(tmp_path / "tokens.jsonl", tokens)
    settings = {"target": "modelopt", "method": "modelopt", "dtype": dtype, "calibration": calibration}
    convert(source, tmp_path / "ours", format=format, **settings)
    return (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "theirs"))


def test_fp8_scales_equal_those_of_the_whole_model_up_to_sharing(model, tmp_path):
    ours, theirs = both_exports(model, "fp8", tmp_path, dtype=None)
    scales = [name for name in theirs if name.endswith("_scale")]
    assert ours.keys() == theirs.keys()
    assert len(scales) >= 16
    for name in scales:
        linear = name.split(".")[-2]
        fused = next((group for group in FUSED if linear in group), (linear,))
        assert ours[name] == max(theirs[name.replace(linear, other)] for other in fused), name


@pytest.mark.parametrize(("dtype", "least", "most"), [(None, 1e-5, 0.02), ("float32", 0, 0)])
def test_bfloat16_hardware_calibrates_unless_float32_is_asked_for(dtype, least, most, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    ours, theirs = both_exports(save_tiny(tmp_path / "model", dtype=torch.bfloat16), "fp8", tmp_path, dtype)
    gaps = [abs(ours[name] / theirs[name] - 1) for name in theirs if name.endswith("input_scale")]
    assert least <= max(gaps) <= most


@pytest.mark.parametrize(
    "format", ["fp8_dynamic", "mxfp8", "nvfp4", "int8_wo", "int4_wo", "int8_sq", "int4_awq", "w4a8_awq"]
)
def test_a_layer_at_a_time_gives_what_modelopt_exports(format, model, tmp_path):
    ours, theirs = both_exports(model, format, tmp_path)
    if "gpt2" in model.name and "awq" in format:
        # ModelOpt folds a pre-scale into the norm only for fused linears, of which GPT-2 has none.
        for norm, linear in (("ln_1", "attn.c_attn"), ("ln_2", "mlp.c_fc")):
            for layer in ("transformer.h.0", "transformer.h.1"):
                name = f"{layer}.{linear}.pre_quant_scale"
                pre_quant_scale, theirs[name] = theirs[name], torch.ones_like(theirs[name])
                for parameter in ("weight", "bias"):
                    theirs[f"{layer}.{norm}.{parameter}"] = theirs[f"{layer}.{norm}.{parameter}"] * pre_quant_scale
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        if expected.element_size() == 1:  # a weight exactly between two codes may round either way
            assert (ours[name].view(torch.uint8) != expected.view(torch.uint8)).float().mean() < 2e-3, name
        else:
            torch.testing.assert_close(ours[name], expected, rtol=1e-4, atol=0, msg=name)


def test_cache_scales_are_modelopts(llama, tmp_path, out):
    import modelopt.torch.quantization as mtq

    tokens, whole = random_tokens(), AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    rules = [{"quantizer_name": "*", "enable": False}, *mtq.FP8_KV_CFG["quant_cfg"]]
    mtq.quantize(whole, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(tokens))
    calibration = save_tokens(tmp_path / "tokens.jsonl", tokens)
    convert(llama, out, format="fp8", kv_cache="fp8", target="modelopt", calibration=calibration)
    ours, attention = load_file(out / "model.safetensors"), whole.model.layers[1].self_attn
    assert ours["model.layers.1.self_attn.k_proj.k_scale"] == attention.k_bmm_quantizer.amax / 448
    assert ours["model.layers.1.self_attn.v_proj.v_scale"] == attention.v_bmm_quantizer.amax / 448


def test_trtllm_gets_the_pre_scales_of_ones_that_its_int4_loader_demands(llama, out):
    convert(llama, out, format="int4_wo", runtime="trtllm")
    pre_scales = {name: t for name, t in load_file(out / "model.safetensors").items() if "pre_quant" in name}
    assert {name.split(".")[-2] for name in pre_scales} == {"o_proj", "down_proj"}
    assert all((tensor == 1).all() for tensor in pre_scales.values())


@pytest.mark.parametrize("head", ["fp8", "nvfp4", "mxfp8", "int4_awq"])
def test_a_quantized_head_leaves_the_tied_embedding_alone(head, deep_llama, out):
    convert(deep_llama, out, format="fp8", lm_head=head, target="modelopt", calibration=QUICK)
    ours, source = load_file(out / "model.safetensors"), load_file(deep_llama / "model.safetensors")
    quantization = read_json(out / "hf_quant_config.json")["quantization"]
    assert torch.equal(ours["model.embed_tokens.weight"], source["model.embed_tokens.weight"])
    assert ours["lm_head.weight"].element_size() == 1
    assert read_json(out / "config.json")["tie_word_embeddings"] is False
    assert "lm_head" not in quantization["exclude_modules"]
    assert quantization["quant_algo"] == ("FP8" if head == "fp8" else "MIXED_PRECISION")
    assert head == "fp8" or len(quantization["quantized_layers"]) == 6 * 7 + 1
    assert distance(*reversed(our_logits(out, random_tokens()))) < 0.35
