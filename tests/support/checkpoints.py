"""Making checkpoints, and looking into them."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

import weightsmith
from weightsmith.evaluation.verifier import Verifier
from weightsmith.events import ignore
from weightsmith.sources.tensors import SourceWeights
from weightsmith.targets import TARGETS

REFERENCE = Path(__file__).parents[1] / "reference"
GENERAL_TARGETS = [name for name in TARGETS if name != "gpt-oss"]  # that one is for a single model
QUICK = {"samples": 8, "length": 64}


def read_json(path):
    return json.loads(Path(path).read_text())


def recipe_for(model, **settings):
    return weightsmith.Recipe.of({"model": str(model), "verify": False, "device": "cpu"} | settings)


def convert(model, output, *, on_event=ignore, overwrite=False, **settings):
    return weightsmith.convert(recipe_for(model, **settings), output, on_event=on_event, overwrite=overwrite)


def plan(model, **settings):
    return weightsmith.plan(recipe_for(model, **settings))


def digest(tensor):
    return hashlib.sha256(tensor.reshape(-1).contiguous().view(torch.uint8).numpy()).hexdigest()[:16]


def described(path):
    """As in the reference data: each tensor's dtype, shape and digest."""
    with safe_open(path, "pt") as file:
        views = {name: file.get_slice(name) for name in file.offset_keys()}
        return {name: [v.get_dtype(), v.get_shape(), digest(file.get_tensor(name))] for name, v in views.items()}


def weight_bytes(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def _replanned(folder):
    return weightsmith.plan(weightsmith.load_recipe(folder).changed(output=None))


@torch.no_grad()
def our_logits(folder, tokens, flat=False):
    """Of the source and of the checkpoint, as verification computes them."""
    planned = _replanned(folder)
    verifier = Verifier.of_folder(
        planned.model, SourceWeights(planned.model), planned.layout, Path(folder), torch.device("cpu")
    )
    logits = [torch.cat(parts) for parts in zip(*verifier.logits(tokens, ignore), strict=True)]
    return logits if flat else [rows.view(*tokens.shape, -1) for rows in logits]


@torch.no_grad()
def transformers_logits(folder, tokens, dtype=None):
    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype or "float32", output_loading_info=True)
    assert not info["missing_keys"]
    assert not [name for name in info["unexpected_keys"] if not name.endswith(".attn.bias")]
    return model(tokens).logits.float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
