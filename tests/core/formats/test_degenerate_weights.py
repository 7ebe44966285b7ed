"""Weights that are odd but valid convert in every format, to finite files that still compute the model."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import convert, distance, our_logits, transformers_logits
from support.models import random_tokens, save_tiny, save_tokens
from support.tensors import edited
from weightsmith import Failed
from weightsmith.formats.catalogue import FORMATS
from weightsmith.planning.runtimes.support import RUNTIMES
from weightsmith.targets.modelopt import STORAGE

TOKENS = random_tokens(2, 32)
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "tokenizer": False}
ROUTES = [
    {"target": "compressed-tensors", "kv_cache": "fp8"},
    {"target": "trtllm-ranks", "gpu": "A100", "smoothquant_form": "per_channel", "kv_cache": "int8"},
]
QUANTIZED = [name for name, format in FORMATS.items() if format.scheme]


def make_odd(layer, name, tensor):
    tiny = torch.finfo(tensor.dtype).tiny
    if tensor.ndim == 1:  # dead channels, and a norm that lets nothing through
        tensor[:: 1 if (layer, name) == (2, "post_attention_layernorm") else 2] = 0
    elif layer == 0:
        tensor[::3] = tensor[:, :64] = 0
    elif layer == 1:
        tensor.sign_().mul_(tiny / 4)  # denormal
    else:
        tensor.fill_(0 if name in ("k_proj", "down_proj") else 2**-7)


@pytest.fixture(scope="module", params=[torch.float16, torch.bfloat16], ids=str)
def odd(request, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("odd"), dtype=request.param, num_hidden_layers=3, **SMALL)
    with edited(folder) as tensors:
        for name, tensor in tensors.items():
            if ".layers." in name:
                make_odd(int(name.split(".")[2]), name.split(".")[-2], tensor)
    return folder, transformers_logits(folder, TOKENS)


def convert_to_finite_files(folder, out, **settings):
    convert(folder, out, overwrite=True, calibration=save_tokens(out.with_name("tokens.jsonl"), TOKENS), **settings)
    (file,) = out.glob("*.safetensors")
    assert not [name for name, tensor in load_file(file).items() if not tensor.float().isfinite().all()]


@pytest.mark.parametrize("format", QUANTIZED)
def test_zero_constant_and_denormal_weights_convert(format, odd, out):
    folder, expected = odd
    for route in ROUTES if format in RUNTIMES["trtllm-engine"].formats else ROUTES[:1]:
        convert_to_finite_files(folder, out, format=format, **route)
        assert distance(our_logits(out, TOKENS)[1], expected) < 0.4, route


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("huge"), dtype=torch.bfloat16, num_hidden_layers=1, **SMALL)
    with edited(folder) as tensors:
        for name in [name for name in tensors if "proj" in name]:
            tensors[name][1, 1] = 1e7
    return folder


@pytest.mark.parametrize("format", QUANTIZED)
def test_huge_weights_convert(format, huge, out):
    convert_to_finite_files(huge, out, format=format, target="modelopt" if format in STORAGE else "compressed-tensors")


def test_what_modelopts_smoothquant_cannot_take_points_to_the_other_method(huge, out):
    with pytest.raises(Failed, match="--method gptq"):
        convert_to_finite_files(huge, out, format="int8_sq", method="modelopt", target="modelopt")


@pytest.mark.parametrize("format", ["int8_wo", "fp8"])
@pytest.mark.parametrize(
    ("value", "message"), [(float("inf"), "holds NaN or infinity"), (1e5, "too large for float16")]
)
def test_one_number_that_cannot_be_stored_stops_the_job_and_is_named(value, message, format, tmp_path, out):
    folder, name = save_tiny(tmp_path / "m", dtype=torch.bfloat16, **SMALL), "model.layers.1.mlp.up_proj.weight"
    with edited(folder) as tensors:
        tensors[name][5, 7] = value
    with pytest.raises(Failed, match=f"{name} .*{message}"):
        convert(folder, out, format=format, dtype="float16", calibration=save_tokens(tmp_path / "t.jsonl", TOKENS))
    assert not out.exists()
