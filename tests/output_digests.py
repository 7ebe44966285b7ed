"""Converts tiny models in every format and target, and prints a digest of each output.

A change that should alter no output is checked by comparing two runs on one machine, since CPUs differ in last bits:

    python tests/output_digests.py > before.txt     # then make the change
    python tests/output_digests.py | diff before.txt -
"""

import hashlib
import json
import os
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch

import weightsmith
from support import families
from support.companions import SCALES, save_draft, save_scales
from support.models import random_tokens, save_config, save_tiny, save_tokens

FORMATS = ("full_prec", "fp8", "fp8_dynamic", "mxfp8", "nvfp4", "int8_wo", "int4_wo", "int8_sq", "int4_awq", "w4a8_awq")
TARGETS = ("compressed-tensors", "modelopt", "trtllm-ranks")
SMOOTHED = ("nvfp4", "int8_sq", "int4_awq")
DECLARED = ("gemma3", "phi3", "falcon-40b", "qwen2-moe", "llava", "baichuan-v2_13b")
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
TRACED = {"olmo2": families.LLAMA, "granite": families.LLAMA, "deepseek_v3": families.EXPERTS | LATENT | ROUTING}
RECORDS = ("README.md", "weightsmith.yaml", "weightsmith-report.json")  # they hold times and prose


def cases():
    """Each model's name, with the settings of one conversion."""
    for model, format, target in product(("llama", "gpt2"), FORMATS, TARGETS):
        yield model, {"format": format, "target": target, "verify": model == "llama"}
    for model, format, target in product((*DECLARED, *TRACED), ("fp8", *SMOOTHED), TARGETS):
        yield model, {"format": format, "target": target}
    for target in TARGETS:
        for format in (*SMOOTHED, "w4a8_awq"):
            yield "llama", {"format": format, "target": target, "method": "modelopt"}
            yield "llama", {"format": format, "target": target, "kv_cache": "fp8", "exclude": "layers.0.mlp", "tp": 2}
        for head in ("fp8", "nvfp4", "int4_awq"):
            yield "llama", {"format": head, "target": target, "lm_head": head, "verify": True}
        yield "llama", {"target": target, "scales": "scales.npz"}
        yield "draft", {"target": target, "format": "int4_awq", "base_model": "llama", "verify": True}
    for form in ("per_tensor", "per_channel", "per_channel_per_token"):
        yield "llama", {"format": "int8_sq", "target": "trtllm-ranks", "smoothquant_form": form, "pp": 2}
    yield "llama", {"format": "int4_wo", "target": "trtllm-ranks", "weight_order": "ampere", "tp": 2}
    yield "llama", {"target": "trtllm-ranks", "medusa": "heads", "quantize_medusa": True, "verify": True}
    for runtime in ("vllm", "sglang", "trtllm"):
        yield "llama", {"format": "auto", "runtime": runtime, "max_size": "1.4MB", "verify": True}
    yield "quantized", {"target": "trtllm-ranks", "tp": 2, "verify": True}
    yield "quantized", {"format": "fp8", "dequantize": True}


def save_models():
    save_tiny(Path("llama"))
    save_tiny(Path("gpt2"), "gpt2")
    for name in DECLARED:
        families.build_case(name, Path(name))
    for name, settings in TRACED.items():
        families.save_whole(Path(name), name, settings)
    save_draft(Path("draft"), embed_tokens=(384, 256))
    config = json.loads(Path("draft/config.json").read_text())
    save_config(Path("draft"), config | {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    shapes = {"0.0.linear.weight": (256, 256), "0.0.linear.bias": (256,), "0.1.weight": (384, 256)}
    heads = {name: torch.randn(shape).half() / 16 for name, shape in shapes.items()}
    torch.save(heads, save_config(Path("heads"), {}) / "medusa_lm_head.pt")
    save_scales(Path("scales.npz"), SCALES)
    weightsmith.convert(recipe("llama", {"format": "int4_awq", "target": "modelopt"}), "quantized")


def recipe(model, settings):
    calibration = save_tokens(Path("tokens.jsonl"), random_tokens(12, 16, 90))
    return weightsmith.Recipe.of(
        {"model": model, "verify": False, "device": "cpu", "calibration": calibration} | settings
    )


def described(model, settings, output):
    try:
        report = weightsmith.convert(recipe(model, settings), output)
    except weightsmith.Refused:
        return "refused"
    files = sorted(path for path in output.rglob("*") if path.is_file() and path.name not in RECORDS)
    digest = hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()[:16]
    return f"{digest} KL {report.quality and report.quality.kl} errors {list(report.layer_errors.values())}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = f"{folder}/state"
        save_models()
        for number, (model, settings) in enumerate(cases()):
            if any(word in f"{model} {settings}" for word in sys.argv[1:] or [""]):
                print(model, settings, described(model, settings, Path(f"out-{number}")), flush=True)
        for row in weightsmith.compare(recipe("llama", {}), FORMATS[1:]):
            print("compare", row.plan.recipe.format, row.quality.kl)


if __name__ == "__main__":
    main()
