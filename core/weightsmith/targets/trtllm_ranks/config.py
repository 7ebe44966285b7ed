"""The config.json of rank files."""

from typing import Any

from ...models.declared.rank_form import rank_form
from ..layout import Dialect, Request
from . import rules
from .dialects import FP8_ROW_CLAMP
from .names import USUALLY_EXCLUDED


def rank_config(request: Request, dialect: Dialect | None) -> dict[str, Any]:
    architecture, recipe, form = request.architecture, request.recipe, rank_form(request.architecture)
    # The loader pads this size itself, but correctly only for separate, dense linears of the weight-only kernels.
    is_plain = not (architecture.experts or form.always_pads or request.excluded)
    is_joined = any(module.role == "gate_up_proj" for module in architecture.layer_modules)
    pads_itself = dialect and rules.kernel_tile(dialect.scheme) and is_plain and not is_joined
    intermediate_size = architecture.intermediate_size if pads_itself else rules.padded_intermediate_size(request)
    mapping = {"world_size": recipe.tp * recipe.pp, "tp_size": recipe.tp, "pp_size": recipe.pp}
    if architecture.experts:
        mapping |= {"moe_tp_size": recipe.tp // recipe.ep, "moe_ep_size": recipe.ep}
    return {
        **form.config,
        "dtype": recipe.dtype,
        "logits_dtype": recipe.logits_dtype or "float32",
        "vocab_size": architecture.vocabulary,
        "hidden_size": architecture.hidden,
        form.intermediate_key: intermediate_size * architecture.intermediate_factor,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_size": architecture.head_size,
        "max_position_embeddings": architecture.positions,
        "use_parallel_embedding": rules.splits_embedding(request),
        "embedding_sharding_dim": recipe.embedding_sharding_dim,
        **({"share_embedding_table": True} if recipe.share_embedding else {}),
        "mapping": mapping,
        "quantization": _quantization(request, dialect),
    }


def _quantization(request: Request, dialect: Dialect | None) -> dict[str, Any]:
    """Builds the `quantization` section, with only the keys that matter: a release fails on one that it lacks."""
    recipe = request.recipe
    keys: dict[str, Any] = {
        "quant_algo": dialect and dialect.label,
        "kv_cache_quant_algo": recipe.kv_cache and recipe.kv_cache.upper(),
    }
    if dialect is None:
        return keys
    weights = dialect.scheme.weights
    if weights.group:
        keys["group_size"] = weights.group
    if weights.group and dialect.pre_quant_scale:
        keys |= {"has_zero_point": False, "pre_quant_scale": True}
    if weights.clamp:
        keys["clamp_val"] = [-FP8_ROW_CLAMP, FP8_ROW_CLAMP]
    if recipe.lm_head or recipe.int8_embedding or request.excluded:
        quantized = {"*lm_head": recipe.lm_head, "*vocab_embedding": recipe.int8_embedding}
        chosen = {
            f"transformer.layers.{place}.{name}" for stage in rules.excluded_by_stage(request) for place, name in stage
        }
        keys["exclude_modules"] = [name for name in USUALLY_EXCLUDED if not quantized.get(name)] + sorted(chosen)
    return keys
