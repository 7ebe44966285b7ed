"""What Medusa heads ask of rank files."""

from collections.abc import Iterator
from typing import Any

from ...errors import Problem
from ...models.declared.rank_form import rank_form
from ...wording import listed
from ..layout import Request
from .names import USUALLY_EXCLUDED

DEFAULT_DRAFT_LENGTH = 63
_BASES = {"LlamaForCausalLM": "llama", "Qwen2ForCausalLM": "qwen2"}
_HEAD_FORMATS = ("fp8", "nvfp4", "int4_awq")  # those in which the loader takes a linear called lm_head


def medusa_problems(request: Request) -> Iterator[Problem]:
    architecture, recipe, terms = request.architecture, request.recipe, rank_form(request.architecture).config
    if not architecture.extra_heads:
        return
    if terms.get("architecture") not in _BASES or terms.get("hidden_act") != "silu":
        cause = "TensorRT-LLM puts Medusa heads only on Llama, Mistral and Qwen2 models with the SiLU activation."
        yield Problem(cause, "Convert the model without its heads: --medusa-heads 0.")
    if recipe.quantize_medusa and recipe.format not in _HEAD_FORMATS:
        fix = f"Drop --quantize-medusa, or use --format {listed(_HEAD_FORMATS)}."
        yield Problem(f"TensorRT-LLM does not load Medusa heads in {recipe.format}.", fix)
    if architecture.hidden % recipe.tp:
        yield Problem(f"The Medusa heads' width {architecture.hidden} does not divide by TP.", "Use another --tp.")
    if recipe.draft_length and recipe.draft_length < len(architecture.extra_heads):
        cause = f"A draft of {recipe.draft_length} tokens cannot use {len(architecture.extra_heads)} Medusa heads."
        yield Problem(cause, f"Raise --draft-length, or use --medusa-heads {recipe.draft_length}.")


def with_medusa_terms(config: dict[str, Any], request: Request) -> dict[str, Any]:
    heads, recipe, quantization = request.architecture.extra_heads, request.recipe, dict(config["quantization"])
    if not heads:
        return config
    if quantization["quant_algo"]:
        excluded = quantization.get("exclude_modules", USUALLY_EXCLUDED)
        # The usual pattern would also match the last linear of each Medusa head.
        exact = ["lm_head" if name == "*lm_head" else name for name in excluded]
        quantization["exclude_modules"] = exact if recipe.quantize_medusa else [*excluded, "*medusa_heads*"]
    return config | {
        "architecture": "MedusaForCausalLM",
        "model_type": _BASES[config["architecture"]],
        "num_medusa_heads": len(heads),
        "num_medusa_layers": len(heads[0].modules) - 1,
        "max_draft_len": recipe.draft_length,
        "quantization": quantization,
    }
