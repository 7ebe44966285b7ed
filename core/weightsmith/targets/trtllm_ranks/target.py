"""TensorRT-LLM rank files: one safetensors file for each GPU, already split, and one config.json."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

from ...architecture import Block, Key, Module, Span
from ...dtypes import round_up
from ...formats.spec import QuantScheme
from ...models.declared.rank_form import rank_form
from ...recipe import Recipe
from ..layout import (
    BIAS,
    CACHE_PIECE,
    KERNEL_ORDERS,
    WEIGHT,
    BlockLayout,
    Dialect,
    Entry,
    Field,
    Layout,
    Piece,
    Request,
    Target,
    with_intermediate_size,
)
from ..splitting import pieces, slices, stages
from . import rules
from .config import rank_config
from .dialects import int8_embedding, is_plugin
from .medusa import medusa_problems, with_medusa_terms
from .names import POSITION_TABLE, QKV, rank_name


def _lay_out(request: Request) -> Layout:
    architecture, recipe = request.architecture, request.recipe
    dialect = rules.body_dialect(request)
    embeddings, *resized = with_intermediate_size(architecture, rules.padded_intermediate_size(request))
    blocks = [_block(request, dialect, _split_tables(request, embeddings), [0], "")]
    for stage, layers in enumerate(stages(architecture.layers, recipe.pp)):
        for place, index in enumerate(layers):
            blocks.append(_block(request, dialect, resized[index], [stage], f"transformer.layers.{place}."))
    tile = rules.kernel_tile(dialect.scheme) if dialect and recipe.lm_head else None
    head = architecture.head_block.resized("vocabulary", round_up(architecture.vocabulary, (tile or 1) * recipe.tp))
    blocks.append(_block(request, dialect, head, [recipe.pp - 1], ""))
    for block in (block for block in resized if block.kind == "extra_head"):  # the class builds them on every stage
        tile = rules.kernel_tile(dialect.scheme) if dialect and recipe.quantize_medusa else None
        padded = block.resized("vocabulary", round_up(architecture.vocabulary, (tile or 1) * recipe.tp))
        blocks.append(_block(request, dialect, padded, range(recipe.pp), block.prefix))
    documents = {"config.json": with_medusa_terms(rank_config(request, dialect), request)}
    notes, warnings = tuple(_notes(request, dialect)), tuple(_warnings(request))
    return Layout(tuple(blocks), documents, notes, warnings, is_whole_model=False)


def _split_tables(request: Request, block: Block) -> Block:
    def split(table: Module) -> Module:
        entries, width = table.shape
        if request.recipe.embedding_sharding_dim == 1:
            return replace(table, columns=Span("intermediate", width))
        return replace(table, rows=(Span("vocabulary", round_up(entries, request.recipe.tp)),))

    if not rules.splits_embedding(request):
        return block
    return block.with_modules(tuple(split(module) if module.kind == "table" else module for module in block.modules))


def _block(request: Request, dialect: Dialect | None, block: Block, held_by: Iterable[int], prefix: str) -> BlockLayout:
    architecture, tp, cache = request.architecture, request.recipe.tp, request.cache(block)
    schemes: dict[Key, QuantScheme] = {}
    stacks: dict[str, list[Module]] = {}
    fields: dict[str, tuple[Field, ...]] = {}
    for module in block.modules:
        if module.role == "head" and request.recipe.share_embedding:
            continue
        name = rank_name(rank_form(architecture), module)
        stacks.setdefault(name, []).append(module)
        scheme, fields[name] = _storage(request, dialect, block, module)
        if scheme:
            schemes[module.key] = scheme

    entries = []
    for stage, rank in product(held_by, range(tp)):
        file = f"rank{stage * tp + rank}.safetensors"
        for name, modules in stacks.items():
            entries.append(_entry(request, modules, rank, Entry(file, prefix + name, (), fields[name])))
        if dialect and is_plugin(dialect) and block.kind == "layer":
            entries += _plugin_input_scales(request, dialect.scheme, block, file, prefix)
        if cache:
            scale = Field("kv_cache_scaling_factor", "cache_scale", "F32", "one")
            entries.append(Entry(file, prefix + "attention", (CACHE_PIECE,), (scale,)))
        if block.kind == "embeddings" and rank_form(architecture).sinusoids:
            table = Field("weight", "sinusoids", shape=(architecture.positions, architecture.hidden))
            entries.append(Entry(file, POSITION_TABLE, (Piece("embedding", range(0)),), (table,)))
    return BlockLayout(block, request.dtype, schemes, tuple(entries), cache)


def _entry(request: Request, modules: list[Module], rank: int, empty: Entry) -> Entry:
    """Fills the entry `empty` with this rank's pieces of the modules that it stacks."""
    first, head_size, form = modules[0], request.architecture.head_size, rank_form(request.architecture)
    if first.is_routed:
        ep, each = request.recipe.ep, len(modules) // request.architecture.experts
        held = request.architecture.experts // ep
        experts = (modules[n * each : (n + 1) * each] for n in range(rank % ep * held, (rank % ep + 1) * held))
        parts = (part for own in experts for part in pieces(own, head_size, slices(request, first), rank // ep))
        return replace(empty, pieces=tuple(parts), experts=held)
    bias = BIAS
    if rank and first.role == "down_proj" and form.adds_bias_on_every_rank:
        bias = Field("bias", "zeros", shape=first.shape[:1])
    by_head = form.qkv_by_head and empty.name.endswith(QKV)
    own_pieces = tuple(pieces(modules, head_size, request.recipe.tp, rank, by_head=by_head))
    return replace(empty, pieces=own_pieces, fields=(*empty.fields, bias) if first.bias else empty.fields)


def _storage(
    request: Request, dialect: Dialect | None, block: Block, module: Module
) -> tuple[QuantScheme | None, tuple[Field, ...]]:
    form = rank_form(request.architecture)
    if module.role == "embedding" and request.recipe.int8_embedding:
        return int8_embedding(request)
    if module.role == "router":
        return None, (replace(WEIGHT, dtype="F32"),)
    if module.role == "head" and form.head_factor != 1:
        return None, (replace(WEIGHT, times=form.head_factor, casts_first=True),)
    if not (dialect and request.format_of(block, module)):
        return None, (replace(WEIGHT, plus=module.offset, casts_first=form.casts_before_offset),)
    scheme, fields = dialect.applied(block, module)
    if is_plugin(dialect) and rank_name(form, module) == QKV:
        fields = tuple(replace(field, form="row") if field.holds == "scale" else field for field in fields)
    if module.is_routed:  # the experts' kernel keeps Ampere's byte order on Hopper
        fields = tuple(replace(field, form="ampere") if field.form in KERNEL_ORDERS else field for field in fields)
    assert module.columns
    if module.columns.kind != "whole":
        # A rank sees only its own columns, so what it takes from a whole row it takes from that share of it.
        width = module.columns.size // slices(request, module)
        if scheme.inputs and not (scheme.inputs.group or scheme.inputs.per_tensor):
            scheme = replace(scheme, inputs=scheme.inputs.with_group(width))
        if not (scheme.weights.group or scheme.weights.per_tensor or scheme.smoothed):
            scheme = replace(scheme, weights=scheme.weights.with_group(width))
    return scheme, fields


def _plugin_input_scales(
    request: Request, scheme: QuantScheme, block: Block, file: str, prefix: str
) -> Iterator[Entry]:
    """Lays out the `scale_to_int` tensors of the SmoothQuant plugins.

    The plugins quantize a linear's input in the module before it, which needs the reciprocal of the input's scale.
    """
    form = rank_form(request.architecture)
    scale = Field("scale_to_int", "input_scale" if scheme.static_inputs else "ones", "F32", "one", reciprocal=True)
    for input_group in block.input_groups:
        reader = (Piece(input_group.linears[0], range(1)),)
        if input_group.prev_op and (prev_op := block.module(input_group.prev_op)).kind == "norm":
            yield Entry(file, prefix + rank_name(form, prev_op), reader, (scale,))
        elif scheme.static_inputs:
            parent = rank_name(form, block.module(input_group.linears[0])).partition(".")[0]
            yield Entry(file, prefix + parent, reader, (replace(scale, suffix="quantization_scaling_factor"),))


def _notes(request: Request, dialect: Dialect | None) -> Iterator[str]:
    if rules.splits_embedding(request) and not request.recipe.parallel_embedding:
        yield "The embedding is split among the GPUs, as TensorRT-LLM's class for this model always expects."
    if dialect and (limit := dialect.scheme.weights.clamp):
        yield f"Weights and activations are clamped at {limit:g}, as TensorRT-LLM's own converter has it."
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
    if architecture.head_size not in rules.ATTENTION_HEAD_SIZES:
        yield f"TensorRT-LLM's attention kernel has no head size {architecture.head_size}; the engine may not build."
    if architecture.layers % recipe.pp:
        yield (
            f"{architecture.layers} layers do not divide into {recipe.pp} stages. That needs TensorRT-LLM 0.20 or "
            "later: older releases drop the remaining layers without a word."
        )
    yield from rank_form(architecture).warnings
    if architecture.passthrough or request.folder:
        yield "Rank files hold only the language model. The vision parts need an engine of their own."
    if recipe.format == "fp8_dynamic" and not rank_form(architecture).fp8_by_row:
        yield "TensorRT-LLM 0.17 cannot build this model in fp8_dynamic; 1.1 adds the families with layer norms."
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
        "ep",
        "parallel_embedding",
        "embedding_sharding_dim",
        "share_embedding",
        "int8_embedding",
        "logits_dtype",
        "weight_order",
    ),
    lambda request: [*rules.problems(request), *medusa_problems(request)],
    rules.misfits,
    _lay_out,
    _unread,
    is_split=True,
)
