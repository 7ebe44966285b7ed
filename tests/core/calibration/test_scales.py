"""Scales from a file, and the floor under input scales."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import convert, plan, weight_bytes
from support.companions import SCALES, save_scales
from support.families import VOCABULARY, build_case
from support.models import random_tokens, save_tokens
from weightsmith.models.runner import Runner


def test_given_scales_stand_in_for_calibration(llama, tmp_path, out, monkeypatch):
    caches = {f"_np:layers:{layer}:attention:kv_cache_scaling_factor": np.float32([0.5 + layer]) for layer in range(2)}
    monkeypatch.delattr(Runner, "__init__")
    report = convert(
        llama, out, scales=save_scales(tmp_path / "s.npz", SCALES | caches), kv_cache="fp8", target="trtllm-ranks"
    )
    written = {
        name.removeprefix("transformer.layers.1."): t for name, t in load_file(out / "rank0.safetensors").items()
    }
    names = ("attention.qkv.activation", "attention.qkv.weights", "mlp.proj.activation", "attention.kv_cache")
    assert [float(written[f"{name}_scaling_factor"]) for name in names] == [20 / 2**8, 20 / 2**13, 24 / 2**8, 1.5]
    source = load_file(llama / "model.safetensors")["model.layers.1.mlp.down_proj.weight"].float()
    assert torch.equal(written["mlp.proj.weight"].float(), (source / (24 / 2**13)).to(torch.float8_e4m3fn).float())
    assert report.calibration_tokens == 0


@pytest.mark.parametrize(
    ("scales", "settings", "words"),
    [
        (dict(list(SCALES.items())[1:]), {}, "lacks _np:layers:0:attention:qkv:q:activation"),
        (SCALES | {next(iter(SCALES)): np.float32([np.nan])}, {}, "not a number above zero"),
        (SCALES | {"_np:layers:2:mlp:fc:weights_scaling_factor": 1.0}, {}, "more than the model's 2 layers"),
        ({"x_scaling_factor": np.array([print], dtype=object)}, {}, "not a NumPy archive"),
        (SCALES, {"format": "int4_awq"}, "cannot use"),
        (SCALES, {"kv_cache": "fp8"}, "so those are 1"),
        (SCALES, {"calibration": {"samples": 3}}, "stands in for calibration"),
    ],
)
def test_scales_that_do_not_fit_are_named(scales, settings, words, llama, tmp_path):
    planned = plan(llama, scales=save_scales(tmp_path / "s.npz", scales), **settings)
    assert words in str(planned.problems or planned.warnings)


@pytest.mark.parametrize("format", ["fp8", "int8_sq"])
def test_squared_relu_gets_a_floor_under_its_input_scales(format, tmp_path):
    folder = build_case("nemotron", tmp_path / "model").folder
    tensors = load_file(folder / "model.safetensors", backend="pread")
    tensors["model.layers.0.mlp.up_proj.weight"] /= 100
    save_file(tensors, folder / "model.safetensors")
    settings = {
        "format": format,
        "target": "modelopt",
        "calibration": save_tokens(tmp_path / "t.jsonl", random_tokens(4, 16, VOCABULARY)),
    }
    assert "at least 0.01" in str(convert(folder, "floor", **settings).notes)
    convert(folder, "none", min_input_scale=0, **settings)
    floor, none = (
        min(t for name, t in load_file(f"{out}/model.safetensors").items() if "input_scale" in name)
        for out in ("floor", "none")
    )
    assert none < floor / 2 == 0.005


def test_an_output_outlives_the_file_of_its_scales(llama, tmp_path):
    report = convert(llama, "first", scales=save_scales(tmp_path / "s.npz", SCALES), verify=True)
    (tmp_path / "s.npz").unlink()
    assert weightsmith.verify("first").quality == report.quality
    convert("first", "second", runtime="vllm")
    weightsmith.convert(weightsmith.load_recipe("second"), "third")
    assert weight_bytes("third") == weight_bytes("second")
