"""transformers is the independent reader: it has to load each form, and compute what verification simulates."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import QUICK, convert, distance, our_logits, plan, read_json, transformers_logits
from support.models import random_tokens, save_tiny
from weightsmith.targets import hugging_face

FORMS = [
    ({"format": "fp8"}, 0.2),
    ({"format": "fp8_dynamic"}, 0.2),
    ({"format": "mxfp8", "dtype": "bfloat16"}, 0.2),
    ({"format": "nvfp4", "dtype": "bfloat16"}, 0.5),
    ({"format": "int8_wo"}, 0.03),
    ({"format": "int4_wo", "group_size": 32}, 0.4),
    ({"format": "int4_awq"}, 0.4),
    ({"format": "int4_awq", "method": "modelopt"}, 0.45),
    ({"format": "w4a8_awq"}, 0.4),
    ({"format": "int8_sq"}, 0.06),
    ({"format": "int8_sq", "smoothquant_form": "per_tensor"}, 0.2),
    ({"format": "int8_sq", "smoothquant_form": "per_channel", "alpha": 0.5}, 0.2),
    ({"format": "int8_sq", "smoothquant_form": "per_tensor_per_token", "method": "modelopt", "alpha": 0.6}, 0.15),
    ({"format": "full_prec", "kv_cache": "fp8"}, 0.1),
    ({"format": "int4_awq", "kv_cache": "fp8"}, 0.4),
    ({"format": "int8_wo", "exclude": ["layers.0.mlp"]}, 0.03),
    ({"format": "int8_wo", "lm_head": "int4_awq"}, 0.2),
    ({"format": "full_prec", "lm_head": "fp8"}, 0.1),
    ({"format": "fp8", "lm_head": "fp8"}, 0.2),
]


@pytest.mark.parametrize(
    ("settings", "limit"),
    FORMS,
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else "",
)
def test_transformers_loads_and_computes_it(settings, limit, llama, out):
    convert(llama, out, runtime="transformers", calibration=QUICK, **settings)
    tokens = random_tokens()
    source, loaded = transformers_logits(llama, tokens), transformers_logits(out, tokens, settings.get("dtype"))
    simulated = our_logits(out, tokens)[1]
    assert 0 < distance(loaded, source) < limit
    assert distance(simulated, source) == pytest.approx(distance(loaded, source), rel=0.15)
    if settings["format"].endswith(("_wo", "4_awq")) and "kv_cache" not in settings:
        assert distance(simulated, loaded) < 2e-3


@pytest.mark.parametrize("target", ["modelopt", "compressed-tensors"])
def test_unquantized_shards_are_the_source_model(target, model, out, monkeypatch):
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 1_000_000)
    report = convert(model, out, format="full_prec", target=target)
    assert len(set(read_json(out / "model.safetensors.index.json")["weight_map"].values())) > 2
    assert report.files == {name: (out / name).stat().st_size for name in report.files}
    assert torch.equal(transformers_logits(out, random_tokens()), transformers_logits(model, random_tokens()))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_padding_the_intermediate_size_changes_nothing(family, tmp_path, out):
    key = {"llama": "intermediate_size", "gpt2": "n_inner"}[family]
    source = save_tiny(tmp_path / "model", family, **{key: 384})
    report = convert(source, out, format="int4_wo", runtime="vllm", tp=2)
    convert(source, tmp_path / "unpadded", format="int4_wo", runtime="vllm")
    assert read_json(out / "config.json")[key] == 512
    assert any("padded with zeros from 384 to 512" in warning for warning in report.warnings)
    expected = our_logits(tmp_path / "unpadded", random_tokens())[1]
    assert distance(our_logits(out, random_tokens())[1], expected) < 1e-5
    assert family == "gpt2" or distance(transformers_logits(out, random_tokens()), expected) < 2e-3


def test_quantized_conv1d_keeps_its_orientation_and_is_not_offered_to_transformers(gpt2, out):
    convert(gpt2, out, format="fp8", target="compressed-tensors", calibration=QUICK)
    name = "transformer.h.0.mlp.c_proj.weight"
    ours, source = load_file(out / "model.safetensors"), load_file(gpt2 / "model.safetensors")
    assert distance(ours[name].float() * ours[f"{name}_scale"], source[name].float()) < 0.04
    assert "Conv1D" in str(plan(gpt2, format="fp8", runtime="transformers").problems[0])
