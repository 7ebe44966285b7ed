"""What the two Hugging Face layouts share: the source's module names, whole tensors, and shards with an index."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import lcm
from typing import Any

from ..architecture import Block, Module, Role
from ..errors import Problem
from ..formats.catalogue import FORMATS
from ..formats.scheme import Scheme
from ..recipe import FormatName
from .layout import BIAS, WEIGHT, BlockLayout, Dialect, Entry, Field, Layout, Piece, Request
from .splitting import head_misfits, round_up, width_misfits

SHARD_BYTES = 5 * 10**9
UNASSIGNED = ""  # an entry's file, until the shards are dealt out


@dataclass(frozen=True)
class Linears:
    """The paths of a checkpoint's linears, by how they are stored."""

    quantized: dict[str, Dialect]
    plain: list[str]


@dataclass(frozen=True)
class HuggingFaceLayout:
    dialect: Callable[[FormatName, Request], Dialect]
    cache_entries: Callable[[Request, Block], Iterable[Entry]]
    # The `quantization_config` of config.json, and any further JSON files.
    describe: Callable[[Request, Linears], tuple[dict[str, Any], dict[str, Any]]]

    def lay_out(self, request: Request) -> Layout:
        architecture, recipe, inner = request.architecture, request.recipe, padded_inner(request)
        linears = Linears({}, [])
        blocks = [self._block(request, block.resized("inner", inner), linears) for block in architecture.blocks()]

        config = dict(request.config)
        config |= {key: recipe.dtype for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}
        if inner != architecture.inner:
            config[architecture.inner_key] = inner
        notes = []
        if recipe.lm_head and architecture.tied:
            config["tie_word_embeddings"] = False
            notes.append("The quantized head becomes a tensor of its own; the embedding it was tied to is unchanged.")
        documents: dict[str, Any] = {"config.json": config}
        if linears.quantized or recipe.kv_cache:
            config["quantization_config"], more = self.describe(request, linears)
            documents |= more
        layout = Layout(tuple(_sharded(blocks)), documents, tuple(notes))
        if len(layout.files) > 1:
            tensors = [tensor for block in layout.blocks for tensor in block.tensors()]
            documents["model.safetensors.index.json"] = {
                "metadata": {"total_size": sum(tensor.size for tensor in tensors)},
                "weight_map": {tensor.name: tensor.file for tensor in tensors},
            }
        return layout

    def _block(self, request: Request, block: Block, linears: Linears) -> BlockLayout:
        schemes: dict[Role, Scheme] = {}
        entries = []
        for module in block.modules:
            fields: tuple[Field, ...] = (WEIGHT,)
            if name := request.format_of(block, module):
                dialect = linears.quantized[block.path(module)] = self.dialect(name, request)
                schemes[module.role], fields = dialect.applied(block, module)
            elif module.kind == "linear":
                linears.plain.append(block.path(module))
            if name or module.role != "head" or request.stores_head:
                entries.append(Entry(UNASSIGNED, block.path(module), (Piece.whole(module),), _oriented(module, fields)))
        if cache := request.cache(block):
            entries += self.cache_entries(request, block)
        return BlockLayout(block, request.dtype, schemes, tuple(entries), cache)


def _oriented(module: Module, fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """vLLM and SGLang transpose whatever a Conv1D module calls `weight`, quantized or not."""
    turned = (replace(field, transposed=module.transposed and field.suffix == "weight") for field in fields)
    return (*turned, *(BIAS,) * module.bias)


def _sharded(blocks: list[BlockLayout]) -> Iterator[BlockLayout]:
    shards: list[int] = []
    filled = 0
    for block in blocks:
        size = sum(tensor.size for tensor in block.tensors())
        is_full = filled and filled + size > SHARD_BYTES
        shards.append((shards[-1] if shards else 1) + bool(is_full))
        filled = size if is_full else filled + size
    for block, shard in zip(blocks, shards, strict=True):
        file = f"model-{shard:05}-of-{shards[-1]:05}.safetensors" if shards[-1] > 1 else "model.safetensors"
        yield replace(block, entries=tuple(replace(entry, file=file) for entry in block.entries))


def _group(request: Request, name: FormatName | None) -> int:
    if name is None or name == "full_prec":
        return 1
    return FORMATS[name].with_group(request.recipe.group_size).weights.group or 1


def padded_inner(request: Request) -> int:
    group, inner = _group(request, request.recipe.format), request.architecture.inner
    return round_up(inner, group * request.recipe.tp) if group > 1 else inner


def misfits(request: Request) -> list[str]:
    """The runtime splits these files as it loads them, and fails there if they do not divide."""
    recipe, hidden = request.recipe, request.architecture.hidden
    body = _group(request, recipe.format)
    found = head_misfits(request.architecture, recipe.tp) or width_misfits(request, body, padded_inner(request))
    if not found and hidden % (group := lcm(body, _group(request, recipe.lm_head))):
        return [f"the hidden size {hidden} is not a multiple of {group}"]
    return found


def cache_problems(request: Request) -> list[Problem]:
    if request.recipe.kv_cache == "int8":
        cause = "No runtime reads an INT8 KV cache from a Hugging Face layout."
        return [Problem(cause, "Use --kv-cache fp8, or --target trtllm-ranks.")]
    return []
