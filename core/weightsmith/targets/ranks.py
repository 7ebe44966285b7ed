"""TensorRT-LLM rank files: one safetensors file for each GPU, already split, and one config.json."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..architecture import Block, Module, Role, Span
from ..formats.scheme import Scheme
from ..recipe import Recipe
from . import rank_rules
from .layout import BIAS, CACHE_PIECE, WEIGHT, BlockLayout, Dialect, Entry, Field, Layout, Piece, Request, Target
from .rank_dialects import FP8_ROW_CLAMP, int8_embedding, is_plugin
from .splitting import pieces, round_up, stages

_QKV = "attention.qkv"
# Modules with one name are stacked, in the family's order.
_NAMES: dict[Role, str] = {
    "embedding": "transformer.vocab_embedding",
    "position_embedding": "transformer.position_embedding",
    "attention_norm": "input_layernorm",
    "query": _QKV,
    "key": _QKV,
    "value": _QKV,
    "qkv": _QKV,
    "attention_out": "attention.dense",
    "mlp_norm": "post_layernorm",
    "mlp_activated": "mlp.fc",
    "mlp_linear": "mlp.gate",
    "mlp_out": "mlp.proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
# A list of exclusions replaces the loader's own, so ours has to repeat them.
_USUALLY_EXCLUDED = ("*lm_head", "*router", "*vocab_embedding", "*position_embedding", "*block_embedding")


def _lay_out(request: Request) -> Layout:
    architecture, recipe = request.architecture, request.recipe
    dialect = rank_rules.body_dialect(request)
    blocks = [_block(request, dialect, _embedding_block(request), stage=0, prefix="")]
    for stage, layers in enumerate(stages(architecture.layers, recipe.pp)):
        for place, index in enumerate(layers):
            block = architecture.layer_block(index).resized("inner", rank_rules.padded_inner(request))
            blocks.append(_block(request, dialect, block, stage, f"transformer.layers.{place}."))
    tile = rank_rules.kernel_tile(dialect.scheme) if dialect and recipe.lm_head else None
    head = architecture.head_block.resized("vocabulary", round_up(architecture.vocabulary, (tile or 1) * recipe.tp))
    blocks.append(_block(request, dialect, head, recipe.pp - 1, ""))
    documents = {"config.json": _config(request, dialect)}
    return Layout(tuple(blocks), documents, tuple(_notes(request, dialect)), tuple(_warnings(request)))


def _embedding_block(request: Request) -> Block:
    recipe, block = request.recipe, request.architecture.embedding_block

    def split(table: Module) -> Module:
        entries, width = table.shape
        if recipe.embedding_sharding_dim == 1:
            return replace(table, columns=Span("inner", width))
        return replace(table, rows=(Span("vocabulary", round_up(entries, recipe.tp)),))

    return replace(block, modules=tuple(map(split, block.modules))) if recipe.parallel_embedding else block


def _block(request: Request, dialect: Dialect | None, block: Block, stage: int, prefix: str) -> BlockLayout:
    tp, cache = request.recipe.tp, request.cache(block)
    schemes: dict[Role, Scheme] = {}
    stacks: dict[str, list[Module]] = {}
    fields: dict[str, tuple[Field, ...]] = {}
    for module in block.modules:
        if module.role == "head" and request.recipe.share_embedding:
            continue
        name = _NAMES[module.role]
        stacks.setdefault(name, []).append(module)
        scheme, fields[name] = _storage(request, dialect, block, module)
        if scheme:
            schemes[module.role] = scheme

    entries = []
    for rank in range(tp):
        file = f"rank{stage * tp + rank}.safetensors"
        for name, modules in stacks.items():
            parts = tuple(part for m in modules for part in pieces(m, request.architecture.head_size, tp, rank))
            entries.append(Entry(file, prefix + name, parts, fields[name] + (BIAS,) * modules[0].bias))
        if dialect and is_plugin(dialect) and block.layer is not None:
            entries += _plugin_input_scales(dialect.scheme, block, file, prefix)
        if cache:
            scale = Field("kv_cache_scaling_factor", "cache_scale", "F32", "one")
            entries.append(Entry(file, prefix + "attention", (CACHE_PIECE,), (scale,)))
    return BlockLayout(block, request.dtype, schemes, tuple(entries), cache)


def _storage(
    request: Request, dialect: Dialect | None, block: Block, module: Module
) -> tuple[Scheme | None, tuple[Field, ...]]:
    if module.role == "embedding" and request.recipe.int8_embedding:
        return int8_embedding(request)
    if not (dialect and request.format_of(block, module)):
        return None, (WEIGHT,)
    scheme, fields = dialect.applied(block, module)
    if is_plugin(dialect) and _NAMES[module.role] == _QKV:
        fields = tuple(replace(field, form="row") if field.holds == "scale" else field for field in fields)
    assert module.columns
    if module.columns.kind != "whole":
        # A rank sees only its own columns, so what it takes from a whole row it takes from that share of it.
        width = module.columns.size // request.recipe.tp
        if scheme.inputs and not (scheme.inputs.group or scheme.inputs.per_tensor):
            scheme = replace(scheme, inputs=replace(scheme.inputs, group=width))
        if not (scheme.weights.group or scheme.weights.per_tensor or scheme.smoothed):
            scheme = replace(scheme, weights=replace(scheme.weights, group=width))
    return scheme, fields


def _plugin_input_scales(scheme: Scheme, block: Block, file: str, prefix: str) -> Iterator[Entry]:
    """The plugins quantize a linear's input in the module before it, which needs the reciprocal of its scale."""
    for feed in block.feeds:
        reader = (Piece(feed.linears[0], range(1)),)
        scale = Field(
            "scale_to_int", "input_scale" if scheme.static_inputs else "unused", "F32", "one", reciprocal=True
        )
        if feed.producer and block.module(feed.producer).kind == "norm":
            yield Entry(file, prefix + _NAMES[feed.producer], reader, (scale,))
        elif scheme.static_inputs:
            parent = _NAMES[feed.linears[0]].partition(".")[0]
            yield Entry(file, prefix + parent, reader, (replace(scale, suffix="quantization_scaling_factor"),))


def _config(request: Request, dialect: Dialect | None) -> dict[str, Any]:
    architecture, recipe = request.architecture, request.recipe
    # For the weight-only kernels the loader pads this size itself.
    pads_itself = dialect and rank_rules.kernel_tile(dialect.scheme)
    return {
        **architecture.rank_config,
        "dtype": recipe.dtype,
        "logits_dtype": recipe.logits_dtype or "float32",
        "vocab_size": architecture.vocabulary,
        "hidden_size": architecture.hidden,
        "intermediate_size": architecture.inner if pads_itself else rank_rules.padded_inner(request),
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_size": architecture.head_size,
        "max_position_embeddings": architecture.positions,
        "use_parallel_embedding": recipe.parallel_embedding,
        "embedding_sharding_dim": recipe.embedding_sharding_dim,
        **({"share_embedding_table": True} if recipe.share_embedding else {}),
        "mapping": {"world_size": recipe.tp * recipe.pp, "tp_size": recipe.tp, "pp_size": recipe.pp},
        "quantization": _quantization(request, dialect),
    }


def _quantization(request: Request, dialect: Dialect | None) -> dict[str, Any]:
    """Only the keys that matter: one that a release does not know is fatal."""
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
    if weights.group and dialect.pre_scale:
        keys |= {"has_zero_point": False, "pre_quant_scale": True}
    if weights.clamp:
        keys["clamp_val"] = [-FP8_ROW_CLAMP, FP8_ROW_CLAMP]
    if recipe.lm_head or recipe.int8_embedding or request.excluded:
        quantized = {"*lm_head": recipe.lm_head, "*vocab_embedding": recipe.int8_embedding}
        chosen = {
            f"transformer.layers.{place}.{_NAMES[role]}"
            for stage in rank_rules.excluded_by_stage(request)
            for place, role in stage
        }
        keys["exclude_modules"] = [name for name in _USUALLY_EXCLUDED if not quantized.get(name)] + sorted(chosen)
    return keys


def _notes(request: Request, dialect: Dialect | None) -> Iterator[str]:
    if dialect and dialect.scheme.at_load:
        yield (
            "The weights are in the portable form: floats that TensorRT-LLM quantizes for the GPU it finds. "
            "To store them packed, give a Turing, Ampere or Ada --gpu, or a --weight-order."
        )
    elif dialect and dialect.scheme.weights.like_trtllm:
        order = request.recipe.weight_order
        yield f"The weights are packed in the {order} byte order. A GPU that wants another loads them as noise."


def _warnings(request: Request) -> Iterator[str]:
    architecture, recipe = request.architecture, request.recipe
    if architecture.head_size not in rank_rules.ATTENTION_HEAD_SIZES:
        yield f"TensorRT-LLM's attention kernel has no head size {architecture.head_size}; the engine may not build."
    if architecture.layers % recipe.pp:
        yield (
            f"{architecture.layers} layers do not divide into {recipe.pp} stages. That needs TensorRT-LLM 0.20 or "
            "later: older releases drop the remaining layers without a word."
        )
    if recipe.lm_head == "fp8":
        yield "TensorRT-LLM 0.17 refuses an FP8 head; later releases take it."


def _unread(recipe: Recipe) -> dict[str, str]:
    if recipe.format in ("int8_wo", "int4_wo"):
        return {"group_size": "weight-only rank files have one scale for each row"}
    return {"weight_order": "only int8_wo and int4_wo have a byte order"}


RANKS = Target(
    "trtllm-ranks",
    "TensorRT-LLM rank files",
    (
        "parallel_embedding",
        "embedding_sharding_dim",
        "share_embedding",
        "int8_embedding",
        "logits_dtype",
        "weight_order",
    ),
    rank_rules.problems,
    rank_rules.misfits,
    _lay_out,
    _unread,
)
