"""A layout says, for every block, which pieces of which modules become which tensors of which file.

One codec writes and reads all targets from these declarations, and the plan takes its sizes from them.
"""

import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from ..architecture import CACHE, Architecture, Block, Key, Layer, Module
from ..dtypes import DTYPE_BYTES, DTYPE_CODES, DtypeName, ceil_div
from ..errors import Problem
from ..formats.catalogue import CACHE_FORMATS, FORMATS, FormatName
from ..formats.spec import BITS, Content, QuantScheme, QuantSpec
from ..recipe import Recipe, TargetName

MODEL_DTYPE = "model"

Form = Literal[
    "whole",  # a weight or bias in its own shape; scales in the shape that their spec gives
    "vector",
    "row",  # [1, n]
    "scalar",  # []
    "one",  # [1]
    "cell",  # [1, 1]
    "fp4_pairs",
    "fp4_groups",  # the same bytes, with an axis for the groups
    "row_pairs",
    "words",  # 32-bit words that are packed along each row
    "column_words",  # or along each column
    "ampere",
    "hopper",
    "plain",
]
SINGLE_VALUE_SHAPES: dict[Form, tuple[int, ...]] = {"scalar": (), "one": (1,), "cell": (1, 1)}
KERNEL_ORDERS = ("ampere", "hopper", "plain")
# Tensors that come from no module: a loader wants them, and nothing is read back from them.
Made = Literal["dimensions", "ones", "zeros", "sinusoids"]


@dataclass(frozen=True)
class Field:
    """One stored tensor of a module."""

    suffix: str
    holds: Content | Made
    dtype: str = MODEL_DTYPE
    form: Form = "whole"
    reciprocal: bool = False
    transposed: bool = False
    # Stored is value * times + plus, computed from the value as the checkpoint's type holds it if `casts_first`.
    times: float = 1
    plus: float = 0
    casts_first: bool = False
    shape: tuple[int, ...] | None = None  # where it does not follow from the pieces


WEIGHT, BIAS = Field("weight", "weight"), Field("bias", "bias")
FP8_CODES, INT8_CODES = Field("weight", "weight", "F8_E4M3"), Field("weight", "weight", "I8")


@dataclass(frozen=True)
class Dialect:
    """Says how one target stores one format."""

    label: str  # what the target's config calls it
    scheme: QuantScheme
    fields: tuple[Field, ...]
    pre_quant_scale: Field | None = None
    folds_into_norms: bool = False  # a linear that follows a norm has no pre-scale of its own
    # The runtime ignores the pre-scale of linears that it fuses, and demands one, if only of ones, of all others.
    ignores_fused_pre_quant_scales: bool = False

    def applied(self, block: Block, module: Module) -> tuple[QuantScheme, tuple[Field, ...]]:
        """The scheme and the stored tensors of one linear, which depend on whether it keeps a pre-quant scale."""
        input_group = block.input_group(module.key)
        if self.pre_quant_scale is None or input_group is None:
            return self.scheme, self.fields
        folds = (
            self.folds_into_norms
            and input_group.prev_op is not None
            and block.module(input_group.prev_op).kind == "norm"
        )
        if not (folds or (self.ignores_fused_pre_quant_scales and input_group.has_fused_linears)):
            return replace(self.scheme, stores_pre_quant_scale=True), (*self.fields, self.pre_quant_scale)
        if self.ignores_fused_pre_quant_scales and (module.is_routed or (module.key,) in input_group.fused):
            return self.scheme, (*self.fields, replace(self.pre_quant_scale, holds="ones"))
        return self.scheme, self.fields


class Piece(NamedTuple):
    """A rectangle of one module's weight."""

    key: Key
    rows: range
    columns: range | None = None

    @classmethod
    def whole(cls, module: Module) -> "Piece":
        return cls(module.key, range(0)) if module.kind == "tensor" else cls(module.key, *map(range, module.shape))


CACHE_PIECE = Piece(CACHE, range(1))


@dataclass(frozen=True)
class Entry:
    """The tensors stored under one name in one file: the pieces, stacked by rows, in each field's form."""

    file: str
    name: str
    pieces: tuple[Piece, ...]
    fields: tuple[Field, ...]
    experts: int = 0  # the pieces are those of this many, which get an axis of their own in all but the input's scale

    def by_expert(self, field: Field) -> list["Entry"]:
        if not self.experts or field.holds == "input_scale":
            return []
        each = len(self.pieces) // self.experts
        return [replace(self, pieces=self.pieces[n * each : (n + 1) * each], experts=0) for n in range(self.experts)]

    def shape(self, field: Field, scheme: QuantScheme | None) -> tuple[int, ...]:
        if field.shape is not None:
            return field.shape
        if experts := self.by_expert(field):
            return (len(experts), *experts[0].shape(field, scheme))
        rows, columns = sum(len(piece.rows) for piece in self.pieces), len(self.pieces[0].columns or ())
        if field.form in SINGLE_VALUE_SHAPES:
            return SINGLE_VALUE_SHAPES[field.form]
        if field.holds == "dimensions":
            return (2,)
        if field.form in ("vector", "row"):
            length = columns if field.holds in ("pre_quant_scale", "ones") else rows
            return (length,) if field.form == "vector" else (1, length)
        if field.holds == "bias" or not columns:
            return (rows,)
        if scheme and field.holds in ("scale", "zero_point"):
            rows, columns = scheme.weights.scale_shape(rows, columns)
        bits = BITS[scheme.weights.element] if scheme else 0
        packed: dict[str, tuple[int, ...]] = {
            "fp4_pairs": (rows, columns // 2),
            "fp4_groups": (rows, columns // 32, 16),
            "row_pairs": (rows // 2, columns),
            "words": (rows, ceil_div(columns * bits, 32)),
            "column_words": (ceil_div(rows * bits, 32), columns),
            **dict.fromkeys(KERNEL_ORDERS, (columns, rows * bits // 8)),
        }
        shape = packed.get(field.form, (rows, columns))
        return shape[::-1] if field.transposed else shape


class StoredTensor(NamedTuple):
    file: str
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True)
class BlockLayout:
    """How one block is quantized, and which tensors it becomes."""

    block: Block  # with the padded sizes
    dtype: DtypeName
    schemes: Mapping[Key, QuantScheme]  # of the modules that are quantized
    entries: tuple[Entry, ...]
    cache: QuantSpec | None = None

    def stored(self, entry: Entry, field: Field) -> StoredTensor:
        dtype = DTYPE_CODES[self.dtype] if field.dtype == MODEL_DTYPE else field.dtype
        shape = entry.shape(field, self.schemes.get(entry.pieces[0].key))
        return StoredTensor(entry.file, f"{entry.name}.{field.suffix}" if field.suffix else entry.name, dtype, shape)

    def tensors(self) -> Iterator[StoredTensor]:
        return (self.stored(entry, field) for entry in self.entries for field in entry.fields)


class WeightFile:
    """A safetensors file whose every offset is known before any tensor exists."""

    def __init__(self, tensors: list[StoredTensor]) -> None:
        index: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for tensor in sorted(tensors, key=lambda tensor: -DTYPE_BYTES[tensor.dtype]):  # keeps every tensor aligned
            index[tensor.name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": (end, end + tensor.size),
            }
            end += tensor.size
        text = json.dumps(index, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self.header = struct.pack("<Q", len(text)) + text
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.offsets = {name: len(self.header) + index[name]["data_offsets"][0] for name in self.tensors}
        self.size = len(self.header) + end


@dataclass(frozen=True)
class Layout:
    """All the weight files and configs of a checkpoint."""

    blocks: tuple[BlockLayout, ...]
    documents: Mapping[str, Mapping[str, Any]]  # the JSON files, by name
    notes: tuple[str, ...] = ()  # what the user should know about these files
    warnings: tuple[str, ...] = ()
    folder: str = ""  # of the language model within the output, with its slash
    is_whole_model: bool = True  # or only the language model

    @cached_property
    def files(self) -> dict[str, WeightFile]:
        by_file: dict[str, list[StoredTensor]] = {}
        for block in self.blocks:
            for tensor in block.tensors():
                by_file.setdefault(tensor.file, []).append(tensor)
        return {name: WeightFile(tensors) for name, tensors in by_file.items()}

    @property
    def weight_bytes(self) -> int:
        return sum(file.size for file in self.files.values())


@dataclass(frozen=True)
class Request:
    """What a target is asked for. The recipe has its choices filled in."""

    architecture: Architecture
    config: Mapping[str, Any]
    recipe: Recipe
    stores_head: bool
    excluded: frozenset[str] = field(default_factory=frozenset)  # paths of linears that stay unquantized
    folder: str = ""  # where the source keeps its language model, with its slash
    own_formats: Mapping[str, FormatName] = field(default_factory=dict)  # that `layer_format` gives, by path
    weights_only: frozenset[FormatName] = frozenset()  # the formats that the runtime serves with 16-bit activations

    @property
    def varies_by_layer(self) -> bool:
        return bool(self.excluded or self.own_formats or self.recipe.layer_formats)

    def scheme_of(self, name: FormatName) -> QuantScheme:
        """A format's scheme with the recipe's group size and zero points."""
        return FORMATS[name].with_group(self.recipe.group_size, zero_point=self.recipe.zero_point)

    @property
    def dtype(self) -> DtypeName:
        assert self.recipe.dtype
        return self.recipe.dtype

    def cache(self, block: Block) -> QuantSpec | None:
        return (
            CACHE_FORMATS[self.recipe.kv_cache]
            if self.recipe.kv_cache and self.architecture.has_cache_in(block)
            else None
        )

    def format_of(self, block: Block, module: Module) -> FormatName | None:
        """The format of a module, or None if it stays in floats."""
        if module.kind != "linear" or block.path(module) in self.excluded:
            return None
        recipe = self.recipe
        name: FormatName | None = self.own_formats.get(block.path(module), recipe.plain_format)
        if block.kind == "head" or (block.kind == "extra_head" and not recipe.quantizes_extra_heads):
            name = recipe.lm_head if module.role == "head" else None
        elif recipe.layer_formats:
            name = recipe.layer_formats.get(choice_name(block, module), name)
        return None if name == "full_prec" else name

    def layer_linears(self) -> Iterator[tuple[Module, FormatName | None]]:
        """Each kind of linear in the layers, with its format if it is quantized."""
        stack = self.architecture.stack
        for index in range(len(stack)) if self.varies_by_layer else map(stack.index, dict.fromkeys(stack)):
            block = self.architecture.layer_block(index)
            yield from ((module, self.format_of(block, module)) for module in block.linears)

    def changed(self, **values: Any) -> "Request":
        return replace(self, recipe=self.recipe.model_copy(update=values))


@dataclass(frozen=True)
class Target:
    """A way to lay a model out in files."""

    name: TargetName
    title: str
    options: tuple[str, ...]  # the recipe's keys that only some targets read
    problems: Callable[[Request], list[Problem]]  # whatever the TP size
    misfits: Callable[[Request], list[str]]  # the sizes that this TP and group size do not divide
    lay_out: Callable[[Request], Layout]
    unread: Callable[[Recipe], dict[str, str]] = lambda recipe: {}  # keys that it ignores for this recipe, and why
    # Its files are split among the GPUs already. They hold only the language model, in one format for all linears.
    is_split: bool = False
    has_zero_points: bool = False


def choice_name(block: Block, module: Module) -> str:
    """What `layer_formats` calls a linear; one name stands for all of a layer's experts. Recipe keys have no case."""
    path = block.path(module)
    return (path.rsplit(".", 2)[0] if module.is_routed else path).lower().replace("-", "_")


def with_intermediate_size(architecture: Architecture, intermediate_size: int) -> Iterator[Block]:
    """The blocks, padded to that size. Layers that were alike stay one object, which matters with many experts."""
    resized: dict[Layer, Layer] = {}
    for block in architecture.blocks():
        if block.contents not in resized:
            resized[block.contents] = block.resized("intermediate", intermediate_size).contents
        yield replace(block, contents=resized[block.contents])
