"""Checkpoints in the forms that publishers store them in, and a way to read any source without an architecture."""

import shutil
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

from weightsmith.sources.tensors import SourceWeights

from .models import edit_config


def weights_of(source):
    return SourceWeights(SimpleNamespace(base=None, stored_as=lambda name: (source, name)))


def stored_tensors(source, *, in_parts=False):
    """Every tensor of a source. `in_parts` reads each in two stretches, where the source allows that."""
    weights, found = weights_of(source), {}
    for name, header in source.headers.items():
        if in_parts and header.shape and (read := weights._slicer(name)):
            found[name] = torch.cat([read(range(1)), read(range(1, header.shape[0]))])
        else:
            found[name] = weights.tensor(name)
    return found


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def save_gpt_oss_in_mxfp4(floats, folder):
    """A gpt-oss with random codes and scales in place of its experts."""
    torch.manual_seed(0)
    tensors = load_file(shutil.copytree(floats, folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random_bytes(experts, outputs, inputs // 32, 16)
        tensors[f"{name}_scales"] = random_bytes(experts, outputs, inputs // 32, low=118, high=124)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return folder
