"""What the two Hugging Face layouts share: the source's module names, whole tensors, and shards with an index."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from math import lcm
from typing import Any

from ..architecture import Architecture, Block, Key, Module
from ..dtypes import DTYPE_BYTES, round_up
from ..errors import Problem
from ..formats.catalogue import FORMATS, FormatName
from ..formats.spec import QuantScheme
from ..models.declared.rope import in_both_spellings
from .layout import (
    BIAS,
    MODEL_DTYPE,
    WEIGHT,
    BlockLayout,
    Dialect,
    Entry,
    Field,
    Layout,
    Piece,
    Request,
    with_intermediate_size,
)
from .splitting import block_misfits, head_misfits, width_misfits

SHARD_BYTES = 5 * 10**9
_PASSTHROUGH_BLOCK_BYTES = 2**28
UNASSIGNED = ""  # an entry's file, until the shards are dealt out
# This key of config.json names the file that transformers takes weights from, and no server reads it. Any value
# that is not such a file makes `from_pretrained` raise, with the value in its message.
WEIGHTS_KEY = "transformers_weights"
NOT_FOR_TRANSFORMERS = (
    "none, because transformers would misread these quantized weights; README.md says what loads them"
)
# SGLang's names for the linears that it fuses, and for those of Mixtral's experts.
_SGLANG_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_SGLANG_EXPERT = ("gate_proj", "up_proj", "down_proj")
_EXPERTS = re.compile("expert|moe")


@dataclass(frozen=True)
class Linears:
    """The paths of a checkpoint's linears, by how they are stored."""

    quantized: dict[str, Dialect] = field(default_factory=dict)
    plain: list[str] = field(default_factory=list)
    plain_experts: list[str] = field(default_factory=list)  # a layer's experts are one module to a runtime
    plain_in_memory: list[str] = field(default_factory=list)  # the names of plain ones that transformers renames
    experts: dict[str, Dialect] = field(default_factory=dict)  # each layer's quantized experts, as that one module

    def add_plain(self, request: Request, block: Block, module: Module, paths: Iterable[str]) -> None:
        for path in (path.removesuffix(".weight") for path in paths):
            if not module.is_routed:
                self.plain.append(path)
            elif (experts := path.rsplit(".", 2)[0]) not in self.plain_experts:
                self.plain_experts.append(experts)
        if block.kind == "layer" and len(module.runs_as) == 1 and module.role == "other":
            layers = request.architecture.runnable.layers_path
            own = f"{block.layer}.{module.runs_as[0]}"
            if not f".{block.path(module)}".endswith(f".{layers.rpartition('.')[2]}.{own}"):
                self.plain_in_memory.append(f"{layers}.{own.removesuffix('.weight')}")

    def add_stack(self, path: str) -> None:
        """List the module that holds a tensor of stacked experts, unless that also holds a quantized linear."""
        experts = path.removesuffix(".weight").rpartition(".")[0]
        if experts not in self.plain_experts and not any(other.startswith(f"{experts}.") for other in self.quantized):
            self.plain_experts.append(experts)

    def named_for(self, request: Request) -> dict[str, Dialect]:
        """The quantized linears, and for SGLang also its own names for them, which most of its models cannot split."""
        if request.recipe.runtime != "sglang":
            return self.quantized
        own = {f"{path}.0.{name}": dialect for path, dialect in self.experts.items() for name in _SGLANG_EXPERT}
        for path, dialect in self.quantized.items():
            if path.rsplit(".", 2)[0] not in self.experts:
                own |= dict.fromkeys(sglang_fused(path), dialect)
        return self.quantized | own


def has_bare_layers(request: Request) -> bool:
    """SGLang's Mixtral looks its linears up as `layers.0...`, without the `model.` that the files have."""
    return request.recipe.runtime == "sglang" and request.config.get("model_type") == "mixtral"


def sglang_fused(path: str) -> list[str]:
    """The path of the linear that SGLang makes of this one and its neighbours, if it does."""
    parent, _, name = path.rpartition(".")
    return [f"{parent}.{fused}" for fused, parts in _SGLANG_FUSED.items() if name in parts]


@dataclass(frozen=True)
class Attention:
    """The paths that the scales of a layer's KV cache are named after."""

    whole: str
    key: str
    value: str


@dataclass(frozen=True)
class HuggingFaceLayout:
    dialect: Callable[[FormatName, Request], Dialect]
    cache_entries: Callable[[Attention], Iterable[Entry]]
    # The `quantization_config` of config.json, and any further JSON files.
    describe: Callable[[Request, Linears], tuple[dict[str, Any], dict[str, Any]]]
    # Whether transformers would load the files without an error, and compute something else than they hold.
    is_misread: Callable[[Request, Linears], bool]
    stacks_codes: bool = False  # quantized experts stay in their stacks too

    def lay_out(self, request: Request) -> Layout:
        architecture, recipe, linears = request.architecture, request.recipe, Linears()
        whole = with_intermediate_size(architecture, padded_intermediate_size(request))
        keeps_stacks = self.stacks_codes or _keeps_stacks(request)
        blocks = [
            self._block(request, part, linears, keeps_stacks=keeps_stacks)
            for block in whole
            for part in _in_parts(block)
        ]
        documents: dict[str, Any] = {"config.json": _config(request)}
        if linears.quantized or recipe.kv_cache:
            documents["config.json"]["quantization_config"], more = self.describe(request, linears)
            documents |= more
            # TensorRT-LLM may take a vision tower from this folder through transformers, which then must not raise.
            if self.is_misread(request, linears) and not (architecture.passthrough and recipe.runtime == "trtllm"):
                documents["config.json"][WEIGHTS_KEY] = NOT_FOR_TRANSFORMERS
        blocks = list(_sharded(blocks, request.folder))
        tensors = [tensor for block in blocks for tensor in block.tensors()] if _is_sharded(blocks) else []
        if tensors:
            documents["model.safetensors.index.json"] = {
                "metadata": {"total_size": sum(tensor.size for tensor in tensors)},
                "weight_map": {tensor.name: tensor.file.removeprefix(request.folder) for tensor in tensors},
            }
        untied = "The quantized head becomes a tensor of its own; the embedding it was tied to is unchanged."
        notes = (untied,) if recipe.lm_head and architecture.tied else ()
        # A runtime looks for the quantization's own file at the top, even where the language model is in a subfolder.
        at_top = {name: content for name, content in documents.items() if name == "hf_quant_config.json"}
        documents = {request.folder + name: content for name, content in documents.items()} | at_top
        return Layout(tuple(blocks), documents, notes, folder=request.folder)

    def _block(self, request: Request, block: Block, linears: Linears, *, keeps_stacks: bool) -> BlockLayout:
        schemes: dict[Key, QuantScheme] = {}
        entries: dict[str, Entry] = {}
        dialect_of = lru_cache(lambda name: self.dialect(name, request))  # a layer may have a thousand linears
        for module in block.modules:
            fields: tuple[Field, ...] = (replace(WEIGHT, dtype=module.kept_type) if module.kept_type else WEIGHT,)
            parts = stored_parts(request, block, module)
            if name := request.format_of(block, module):
                dialect = dialect_of(name)
                linears.quantized.update(dict.fromkeys(parts, dialect))
                if module.is_routed:
                    linears.experts.update((path.rsplit(".", 2)[0], dialect) for path in parts)
                schemes[module.key], fields = dialect.applied(block, module)
            elif module.kind in ("linear", "small"):
                linears.add_plain(request, block, module, parts)
            elif module.kind == "tensor":
                fields = (Field("", "tensor", module.kept_type or MODEL_DTYPE, shape=module.shape),)
                if block.kind != "passthrough" and len(module.shape) == 2 and module.path.endswith(".weight"):
                    linears.add_plain(request, block, module, parts)  # a reader may take it for one
                elif block.kind == "layer" and len(module.shape) == 3 and _EXPERTS.search(module.path):
                    linears.add_stack(block.path(module))
            if module.stored_in and keeps_stacks:
                for path, stacked in _stacked_fields(block, module, fields):
                    pieces = (*(entries[path].pieces if path in entries else ()), Piece.whole(module))
                    entries[path] = Entry(UNASSIGNED, path, pieces, (stacked,), request.architecture.experts)
            elif name or module.role != "head" or request.stores_head:
                fields = _oriented(fields, transposed=module.transposed and not request.recipe.native)
                fields += (replace(BIAS, dtype=module.kept_type or MODEL_DTYPE),) if module.bias else ()
                for path, piece in parts.items():
                    before = entries[path].pieces if path in entries else ()
                    entries[path] = Entry(UNASSIGNED, path, (*before, piece), fields)
        cache = request.cache(block)
        scales = self.cache_entries(_attention(request, block)) if cache else ()
        if request.architecture.has_latent_cache:  # most of vLLM's classes drop its scales, and then use 1
            scales = [replace(own, fields=tuple(replace(f, holds="ones") for f in own.fields)) for own in scales]
        return BlockLayout(block, request.dtype, schemes, (*entries.values(), *scales), cache)


def _keeps_stacks(request: Request) -> bool:
    """Whether stacked experts are written as the source has them. The servers read quantized ones only one by one,
    and expect all layers alike.
    """
    quantized = [module for module, is_quantized in request.layer_linears() if is_quantized]
    if request.architecture.runnable.expert_files == "apart if quantized":
        return not (quantized or request.recipe.lm_head or request.recipe.kv_cache)
    return not any(module.is_routed for module in quantized)


def _stacked_fields(block: Block, module: Module, fields: tuple[Field, ...]) -> Iterator[tuple[str, Field]]:
    """The stacks that one expert's linear is part of. Those of codes and scales are named after the float one."""
    weight, *bias = block.weight_refs(module)
    for own in fields:
        if own.suffix == "weight":
            yield weight.tensor, replace(own, suffix="", transposed=weight.transposed)
        else:
            yield f"{weight.tensor}_{own.suffix}", replace(own, suffix="")
    yield from ((ref.tensor, replace(BIAS, suffix="")) for ref in bias)


def stored_parts(request: Request, block: Block, module: Module) -> dict[str, Piece]:
    """A module's name in the output. Under its native architecture, it may be cut into its spans."""
    if not request.recipe.native:
        return {block.path(module): Piece.whole(module)}
    prefix = f"{request.architecture.runnable.layers_path}.{block.layer}." if block.kind == "layer" else ""
    if len(module.places) == 1:
        return {prefix + module.places[0]: Piece.whole(module)}
    spans = enumerate(module.places)
    return {prefix + place: Piece.whole(module)._replace(rows=module.stored_rows(index)[0]) for index, place in spans}


def head_path(request: Request) -> str:
    block = request.architecture.head_block
    return next(iter(stored_parts(request, block, block.module("head"))))


def is_before_layers(architecture: Architecture, path: str) -> bool:
    """Whether a linear belongs to the embeddings. vLLM nests Gemma 3n's in a module of its own."""
    return any(path == module.path.removesuffix(".weight") for module in architecture.embeddings)


def passthrough_parts(architecture: Architecture) -> list[str]:
    """A pattern for each part that is not the language model. Runtimes nest these differently, so it is one word.

    Where that word is also in a name within the layers, it is the module's whole path.
    """
    outer = {*architecture.layers_path.split("."), "model"}
    intermediate_size = " ".join(module.path for module in architecture.layer_modules)
    matrices = (module for module in architecture.passthrough if len(module.shape) == 2)
    paths = (m.path.removesuffix(".weight") for m in matrices if not m.path.startswith(architecture.mtp_paths))
    words = {path: next((word for word in path.split(".") if word not in outer), path) for path in paths}
    return sorted({path if word in intermediate_size else word for path, word in words.items()})


def mtp_parts(architecture: Architecture) -> list[str]:
    """The multi-token-prediction layers, without the start of their paths, which each runtime has its own way."""
    start = architecture.layers_path.rpartition(".")[0] + "."
    return [path.removeprefix(start).removeprefix("model.") for path in architecture.mtp_paths]


def _attention(request: Request, block: Block) -> Attention:
    caches = request.architecture.caches
    if caches and block.layer is not None and (cache := caches[block.layer]) and cache.is_latent:
        return Attention(*[block.prefix + cache.attention] * 3)
    inputs = (module for module in block.modules if module.role in ("key", "value", "key_value", "qkv"))
    paths = [path for module in inputs for path in stored_parts(request, block, module)]
    whole = paths[0].rpartition(".")[0]
    return Attention(whole, *paths[-2:]) if len(paths) > 1 else Attention(whole, whole, whole)


def _config(request: Request) -> dict[str, Any]:
    architecture, recipe, intermediate_size = request.architecture, request.recipe, padded_intermediate_size(request)
    config = dict(architecture.runnable.config if recipe.native else request.config)
    changes: dict[str, Any] = (
        {"tie_word_embeddings": False} if architecture.tied and (recipe.lm_head or request.stores_head) else {}
    )

    def updated(section: Mapping[str, Any], *, is_top: bool) -> dict[str, Any]:
        types = {key: recipe.dtype for key in ("dtype", "torch_dtype") if key in section or (is_top and key == "dtype")}
        return {**section, **types, **changes}

    config = updated(config, is_top=True)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = updated(config["text_config"], is_top=False)
    if intermediate_size != architecture.intermediate_size and architecture.intermediate_key:
        *sections, key = architecture.intermediate_key
        if recipe.native:
            config[key if key in config else "intermediate_size"] = intermediate_size
        else:
            (config[sections[0]] if sections else config)[key] = intermediate_size * architecture.intermediate_factor
    return in_both_spellings(config)


def _oriented(fields: tuple[Field, ...], *, transposed: bool) -> tuple[Field, ...]:
    """vLLM and SGLang transpose whatever a Conv1D module calls `weight`, quantized or not."""
    return tuple(replace(field, transposed=field.suffix == "weight") for field in fields) if transposed else fields


def _in_parts(block: Block) -> Iterator[Block]:
    """Splits the tensors that only pass through into small blocks, so that few are in memory at once."""
    part: list[Module] = []
    held = 0
    for module in block.modules if block.kind == "passthrough" else ():
        if held > _PASSTHROUGH_BLOCK_BYTES:
            yield block.with_modules(tuple(part))
            part, held = [], 0
        part.append(module)
        held += module.parameters * DTYPE_BYTES[module.kept_type or "F32"]
    yield block.with_modules(tuple(part)) if part else block


def _is_sharded(blocks: list[BlockLayout]) -> bool:
    return len({entry.file for block in blocks for entry in block.entries[:1]}) > 1


def _sharded(blocks: list[BlockLayout], folder: str) -> Iterator[BlockLayout]:
    shards: list[int] = []
    filled = 0
    for block in blocks:
        size = sum(tensor.size for tensor in block.tensors())
        is_full = filled and filled + size > SHARD_BYTES
        shards.append((shards[-1] if shards else 1) + bool(is_full))
        filled = size if is_full else filled + size
    for block, shard in zip(blocks, shards, strict=True):
        file = f"model-{shard:05}-of-{shards[-1]:05}.safetensors" if shards[-1] > 1 else "model.safetensors"
        yield replace(block, entries=tuple(replace(entry, file=folder + file) for entry in block.entries))


def _group(request: Request, name: FormatName | None) -> int:
    if name is None or name == "full_prec":
        return 1
    return FORMATS[name].with_group(request.recipe.group_size).weights.group or 1


def padded_intermediate_size(request: Request) -> int:
    group = lcm(*(_group(request, name) for name in request.recipe.layer_format_names))
    intermediate_size = request.architecture.intermediate_size
    return (
        round_up(intermediate_size, group * request.recipe.tp)
        if group > 1 and request.architecture.intermediate_key
        else intermediate_size
    )


def misfits(request: Request) -> list[str]:
    """The runtime splits these files as it loads them, and fails there if they do not divide."""
    recipe, hidden = request.recipe, request.architecture.hidden
    group, padded = _group(request, recipe.lm_head), padded_intermediate_size(request)
    found = head_misfits(request.architecture, recipe.tp) or width_misfits(request, None, padded)
    if not found and any(request.scheme_of(name).weights.block_rows > 1 for _, name in request.layer_linears() if name):
        return list(block_misfits(request, padded))
    if not found and hidden % group:
        return [f"the hidden size {hidden} is not a multiple of {group}"]
    return found


def common_problems(request: Request, title: str, formats: Collection[FormatName]) -> list[Problem]:
    """Why a Hugging Face layout that stores these formats cannot hold the request."""
    for name in {*request.recipe.layer_format_names, request.recipe.lm_head} - {*formats, "full_prec", None}:
        return [Problem(f"{title} cannot hold {name}.", "Choose another --target or --format.")]
    if request.recipe.kv_cache == "int8":
        cause = "No runtime reads an INT8 KV cache from a Hugging Face layout."
        return [Problem(cause, "Use --kv-cache fp8, or --target trtllm-ranks.")]
    if request.recipe.kv_cache and not request.architecture.has_cache:
        return [Problem("This model's KV cache does not hold plain keys and values to quantize.", "Drop --kv-cache.")]
    if request.recipe.lm_head and request.architecture.output != "logits":
        return [Problem("This model predicts no tokens, so it has no head to quantize.", "Drop --lm-head.")]
    if request.architecture.experts and request.recipe.ep not in (1, request.recipe.tp):
        return [Problem("The servers deal the experts out to all the TP GPUs, or to none.", "Use --ep 1, or as --tp.")]
    return []
