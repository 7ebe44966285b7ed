"""Checks an output against transformers, which shares no code with weightsmith's layer loop or its reader."""

import re
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from safetensors import safe_open
from transformers import conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

import weightsmith
from weightsmith.data.samples import Packer
from weightsmith.pipeline.sampling import verification_samples
from weightsmith.sources.hub.access import DEFAULT_ACCESS

from .checkpoints import convert, distance, our_logits, plan, read_json
from .current_models import mtp_prefixes, settings_for

CALIBRATION = {"samples": 4, "length": 32}
# transformers has no rule that stacks these models' experts, so it cannot load them quantized.
ONLY_FLOAT_STACKS = ("qwen3-vl-moe", "gemma4-moe", "granite-moe", "granite4-h", "mistral4")
_NEEDED_IN_FLOATS = [
    r"\.(gate|router|router\.(layer|proj)|shared_expert_gate)\.(weight|tid2eid)$",
    r"conv(1d)?\.weight$",
    r"\.kv_b_proj\.",  # the servers turn it into two dense matrices
    r"\.(in_proj_(a|b|ba)|b_proj|[fg]_b_proj)\.",  # a few rows or columns that steer linear attention
    r"\.(indexer\.(wk|weights_proj)|compressor\.)",  # they pick the keys of sparse attention
    r"\.(altup|laurel)\.|\.per_layer_projection\.",  # Gemma's, far narrower than a group
    r"\.hc_\w+_fn$|\.wo_a\.",  # DeepSeek-V4's, which are no plain linears
]


def tensor_headers(folder):
    """The type and shape of each tensor in a folder's weight files."""
    files = (safe_open(path, "pt") for path in Path(folder).glob("*.safetensors"))
    return {n: (f.get_slice(n).get_dtype(), f.get_slice(n).get_shape()) for f in files for n in f.offset_keys()}


def needlessly_in_floats(folder, model_name):
    """The matrices of the language model's layers that are in floats although a server would take them quantized."""
    fused_with_floats = [r"layers\.0\.self_attn\.([qkv]|f_a)_proj"] * (model_name == "kimi-linear")
    for name, (dtype, shape) in tensor_headers(folder).items():
        is_in_layer = re.search(r"(^|\.)layers\.\d", name) and not re.search("vis(ion|ual)", name)
        is_in_layer = is_in_layer and not name.startswith(mtp_prefixes(folder))
        is_matrix = dtype in ("BF16", "F32") and sum(size > 1 for size in shape) > 1
        is_weight = is_matrix and not name.endswith(("_scale", "_bias"))
        if is_in_layer and is_weight and not re.search("|".join(_NEEDED_IN_FLOATS + fused_with_floats), name):
            yield name


def verification_tokens(folder):
    model = weightsmith.plan(weightsmith.load_recipe(folder).changed(output=None)).model
    return torch.tensor(verification_samples(Packer(model, DEFAULT_ACCESS), model, None, DEFAULT_ACCESS).windows)


def load(folder, dtype="float32", **options):
    """The model, as the class that its config names. Only MTP layers may be left over, and nothing may be missing."""
    stated = read_json(folder / "config.json")["architectures"][0]
    model_class = getattr(transformers, stated, transformers.AutoModelForImageTextToText)
    model, info = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not info["missing_keys"]
    assert not [name for name in info["unexpected_keys"] if not name.startswith(mtp_prefixes(folder))]
    return model


@torch.no_grad()
def logits(model, tokens):
    return model(input_ids=tokens, use_cache=False).logits.float()


def kl(expected, found):
    """The mean over all positions but each window's last, as in a report."""
    one, other = (rows[:, :-1].double().log_softmax(-1) for rows in (expected, found))
    return float((one.exp() * (one - other)).sum(-1).mean())


@contextmanager
def stacking_experts(folder):
    """Teaches transformers to stack a model's experts, as docs/models.md shows, and gives the config to load with."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.transformers_weights
    rules = [
        WeightConverter(
            ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"],
            "experts.gate_up_proj",
            [MergeModulelist(dim=0), Concatenate(dim=1)],
        ),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(dim=0)]),
    ]
    own = conversion_mapping.get_checkpoint_conversion_mapping(config.model_type) or []
    with patch.dict(conversion_mapping._checkpoint_conversion_mapping_cache, {config.model_type: own + rules}):
        yield config


def assert_transformers_agrees(name, source, out, format):
    """Converts a model of `current_models`, and checks the files, the source's logits, and the report's KL."""
    settings = settings_for(name, format)
    report = convert(source, out, verify=True, calibration=CALIBRATION, **settings)
    assert name == "gpt-oss" or not list(needlessly_in_floats(out, name))
    assert not report.dropped
    tokens = verification_tokens(out)
    unpacked = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)} if "+fp8" in name else {}
    expected = logits(torch.nn.Module.float(load(source, "bfloat16", **unpacked)) if unpacked else load(source), tokens)
    assert distance(our_logits(out, tokens)[0], expected) < 1e-4
    is_refused = name in ONLY_FLOAT_STACKS or (name, format) == ("kimi-linear", "int4_awq")
    assert ("but not transformers" in plan(source, **settings).loads_in) == is_refused
    if name == "kimi-linear" and is_refused:
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            load(out)
        return
    if is_refused:
        with pytest.raises(ValueError, match="would misread"):
            load(out)
        with stacking_experts(out) as config:
            loaded = load(out, config=config)
    else:
        loaded = load(out)
    found = kl(expected, logits(torch.nn.Module.float(loaded), tokens))
    if settings["format"] != "fp8_dynamic":
        assert found == pytest.approx(report.quality.kl, rel=0.02)
    elif any(".experts." in tensor for tensor in tensor_headers(out)):  # whose inputs transformers does not round
        assert 0.4 * report.quality.kl < found < 1.2 * report.quality.kl
    else:
        assert found == pytest.approx(report.quality.kl, rel=0.1)
