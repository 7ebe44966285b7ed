"""Describes a model without its weights: its modules, their roles, and which linears read the same input."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from .dtypes import ceil_div

Role = Literal[
    "embedding",
    "position_embedding",
    "block_embedding",  # GLM-10B's second table of positions
    "embedding_norm",
    "attention_norm",
    "query",
    "key",
    "value",
    "key_value",
    "qkv",
    "query_norm",
    "key_norm",
    "attention_inner_norm",  # before the output projection
    "attention_out",
    "attention_out_norm",  # after it
    "mlp_norm",
    "router",
    "shared_gate",  # weighs the output of the expert that every token visits
    "gate_proj",  # the branch that goes through the activation function
    "up_proj",  # the branch that multiplies it, in a gated MLP
    "gate_up_proj",  # those two as one matrix, in that order
    "mlp_inner_norm",
    "down_proj",
    "mlp_out_norm",
    "final_norm",
    "head",
    "other",
]
Key = str  # a module's name within its block
CACHE: Key = "cache"  # holds no weights, only the scales of a quantized KV cache
# "intermediate" is the one width that may be padded with zeros. TP divides "fixed_intermediate" too.
SpanKind = Literal["whole", "heads", "kv_heads", "intermediate", "fixed_intermediate", "vocabulary"]
Expert = int | Literal["shared"] | None


class Span(NamedTuple):
    """A stretch of one axis. Its kind says how tensor parallelism divides it."""

    kind: SpanKind
    size: int


class WeightRef(NamedTuple):
    """Says where a module's weight [out, in], or its bias [out], lies in the source's files."""

    tensor: str
    shape: tuple[int, ...]  # of that whole stored tensor
    expert: int | None = None  # the index along its first axis, where it stacks all of a layer's experts
    rows: range | None = None  # where it holds other modules too; the step is 2 if gate and up rows alternate
    transposed: bool = False  # it is stored as [in, out]


@dataclass(frozen=True)
class Module:
    """A linear, a norm, an embedding table, or any other parameter."""

    role: Role
    path: str  # as the source's files name it, from its block
    # A "small" linear is never quantized. A "tensor" is any other parameter, with `path` as its whole name.
    kind: Literal["linear", "small", "norm", "table", "tensor"]
    rows: tuple[Span, ...] = ()
    columns: Span | None = None
    bias: bool = False
    transposed: bool = False  # the source stores [in, out]; everywhere else a linear is [out, in]
    groups: int = 1  # the spans of its rows take turns this many times, as in a QKV matrix stored by head
    offset: float = 0  # a norm's gain is its weight plus this
    unit_rows: bool = False  # the model uses each row divided by its length
    expert: Expert = None
    # Its place in the class that runs it, where that differs from `path`; one for each span, if split there.
    runs_as: tuple[str, ...] = ()
    dimensions: tuple[int, ...] = ()  # of a "tensor"
    kept_type: str | None = None  # the safetensors type of a module that is not cast to the checkpoint's own
    # Its weight and bias, named from its block, if they are parts of larger tensors. `path` then names its output.
    stored_in: tuple[WeightRef, ...] = ()

    @cached_property
    def key(self) -> Key:
        if self.role == "other":
            return self.path
        return self.role if self.expert is None else f"{self.role}.{self.expert}"

    @property
    def places(self) -> tuple[str, ...]:
        """Its paths in the class that runs it."""
        return self.runs_as or (self.path,)

    @property
    def is_routed(self) -> bool:
        return isinstance(self.expert, int)

    @property
    def can_offload(self) -> bool:
        """Whether it is large and used in pieces: a routed expert, an embedding table or a head."""
        return self.is_routed or self.kind == "table" or any(span.kind == "vocabulary" for span in self.rows)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        if self.kind == "tensor":
            return self.dimensions
        height = sum(span.size for span in self.rows)
        return (height, self.columns.size) if self.columns else (height,)

    @property
    def parameters(self) -> int:
        return prod(self.shape) + (self.shape[0] if self.bias else 0)

    def stored_rows(self, span: int, part: range | None = None) -> list[range]:
        """Where the rows of one span, or that part of them, lie among the module's rows."""
        turns = [other.size // self.groups for other in self.rows]
        size, before, part = turns[span], sum(turns[:span]), part or range(self.rows[span].size)
        shifts = {
            turn: turn * (sum(turns) - size) + before for turn in range(part.start // size, ceil_div(part.stop, size))
        }
        return [
            range(max(part.start, turn * size) + shift, min(part.stop, (turn + 1) * size) + shift)
            for turn, shift in shifts.items()
        ]

    def resized(self, kind: SpanKind, size: int) -> "Module":
        """The module with every span of that kind padded to `size`."""

        def resize(span: Span) -> Span:
            return Span(kind, size) if span.kind == kind else span

        rows, columns = tuple(map(resize, self.rows)), self.columns and resize(self.columns)
        if (rows, columns) == (self.rows, self.columns):
            return self
        alternates = self.groups > 1 and rows != self.rows  # row by row, so there is a turn for each
        return replace(self, rows=rows, columns=columns, groups=size if alternates else self.groups)


@dataclass(frozen=True)
class InputGroup:
    """Linears that read the same input, and so share one Hessian and one pre-quant scale."""

    fused: tuple[tuple[Key, ...], ...]  # in the sets that a runtime multiplies as one matrix
    # The module whose last span of output channels can be rescaled to rescale that input, if there is one.
    prev_op: Key | None
    head_size: int | None = None  # where that module gives the values, and its heads are not the architecture's size
    beside: Key | None = None  # a second norm, whose output follows the producer's in that input

    @cached_property
    def linears(self) -> tuple[Key, ...]:
        return tuple(key for keys in self.fused for key in keys)

    @cached_property
    def has_fused_linears(self) -> bool:
        return len(self.linears) > len(self.fused)


@dataclass(frozen=True, eq=False)
class Layer:
    """The modules of one block. Layers that are alike share one of these objects."""

    modules: tuple[Module, ...]
    input_groups: tuple[InputGroup, ...] = ()

    @cached_property
    def by_key(self) -> dict[Key, Module]:
        return {module.key: module for module in self.modules}

    @cached_property
    def input_group_of(self) -> dict[Key, InputGroup]:
        return {key: input_group for input_group in self.input_groups for key in input_group.linears}


@dataclass(frozen=True)
class Block:
    """A part of the model that is in memory at one time.

    It is the embeddings, one layer, the final norm with the head, an extra head, or tensors that only pass through.
    """

    kind: Literal["embeddings", "layer", "head", "extra_head", "passthrough"]
    name: str
    contents: Layer
    layer: int | None = None
    prefix: str = ""

    @property
    def modules(self) -> tuple[Module, ...]:
        return self.contents.modules

    @property
    def input_groups(self) -> tuple[InputGroup, ...]:
        return self.contents.input_groups

    @property
    def linears(self) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if module.kind == "linear")

    def module(self, key: Key) -> Module:
        return self.contents.by_key[key]

    def path(self, module: Module) -> str:
        return self.prefix + module.path

    def input_group(self, key: Key) -> InputGroup | None:
        return self.contents.input_group_of.get(key)

    def weight_refs(self, module: Module) -> tuple[WeightRef, ...]:
        """Where the source stores a module's weight, and then its bias if it has one."""
        if module.stored_in:
            return tuple(ref._replace(tensor=self.prefix + ref.tensor) for ref in module.stored_in)
        path, shape = self.path(module), module.shape
        if module.kind == "tensor":
            return (WeightRef(path, shape),)
        weight = WeightRef(f"{path}.weight", shape[::-1] if module.transposed else shape, transposed=module.transposed)
        return (weight, WeightRef(f"{path}.bias", shape[:1])) if module.bias else (weight,)

    def stored_shapes(self, module: Module) -> dict[str, tuple[int, ...]]:
        """The names and shapes of the source's tensors that hold a module."""
        return {ref.tensor: ref.shape for ref in self.weight_refs(module)}

    def with_modules(self, modules: tuple[Module, ...]) -> "Block":
        return self if modules == self.modules else replace(self, contents=Layer(modules, self.input_groups))

    def resized(self, kind: SpanKind, size: int) -> "Block":
        return self.with_modules(tuple(module.resized(kind, size) for module in self.modules))


class Slot(NamedTuple):
    """One tensor that passes from a layer to later ones, besides or as the hidden states."""

    # "hidden"; "output" for a further result of the layer before; "shared" for an entry of a mapping that all layers
    # get; "tokens" for an argument that the model computes from the tokens before its first layer.
    origin: Literal["hidden", "output", "shared", "tokens"]
    name: tuple[Any, ...]  # (argument, place among the results), (argument, key, place) or (argument, layer)
    axes: tuple[int, int]  # those of the batch and of the positions
    shape: tuple[int, ...]  # of one position; one size may be -1, if it grows with the number of positions
    dtype: str


@dataclass(frozen=True)
class Runnable:
    """Says which class computes the model, and with which config."""

    config: Mapping[str, Any]  # for transformers; or the settings of our own decoder
    layers_path: str
    class_name: str | None = None  # transformers' class, where it is not the config's usual causal one
    is_own: bool = False
    experts_path: str = "mlp.experts"
    # How that class loads experts from files. "apart if quantized" is stacked in a model without any codes.
    expert_files: Literal["apart", "stacked", "apart if quantized"] = "apart"
    # What goes into each layer, and then into the head, if that is more than hidden states [batch, positions, hidden].
    handover: tuple[tuple[Slot, ...], ...] = ()
    obstacle: str | None = None  # why the model cannot be run one layer at a time, if it cannot


class LayerCache(NamedTuple):
    """What one layer keeps for each token while it is served."""

    attention: str  # the path of its attention module, from the layer
    heads: int  # TP divides these; a latent cache has one
    width: int  # the values of one head's key and value together
    window: int | None = None  # the most tokens that it keeps, if it slides
    is_latent: bool = False
    can_quantize: bool = True


@dataclass(frozen=True)
class Architecture:
    """A whole model: its sizes, and its modules block by block."""

    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate_size: int  # of one expert, where there are experts
    vocabulary: int
    positions: int
    tied: bool
    embeddings: tuple[Module, ...]
    stack: tuple[Layer, ...]
    layers_path: str
    tail: Layer  # what follows the layers: as a rule the final norm, and always the head
    runnable: Runnable
    activation: str  # of the MLPs, by transformers' name for it
    # Where config.json keeps `intermediate_size`, and how many times; None if it has no way to say a padded size.
    intermediate_key: tuple[str, ...] | None = ("intermediate_size",)
    intermediate_factor: int = 1
    experts: int = 0
    has_cache: bool = True  # its KV cache can be quantized
    caches: tuple[LayerCache | None, ...] = ()  # of each layer of a traced model; a declared one has them in all
    output: Literal["logits", "embedding", "scores"] = "logits"  # an embedding model's head is tied, and never stored
    mtp_paths: tuple[str, ...] = ()  # of the multi-token-prediction layers, whose tensors are among the passthrough
    passthrough: tuple[Module, ...] = ()  # what text does not pass through, such as a vision tower
    extra_heads: tuple[Block, ...] = ()  # they read what the head reads, to guess tokens further on
    stands_alone: bool = True  # it reads tokens, and not the hidden states of another model
    ignored: tuple[str, ...] = ()  # patterns of tensors that the model never loads
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.stack)

    def has_cache_in(self, block: Block) -> bool:
        return block.layer is not None and (not self.caches or self.caches[block.layer] is not None)

    def kv_heads_in(self, block: Block) -> int:
        cache = self.caches[block.layer] if self.caches and block.layer is not None else None
        return cache.heads if cache else self.kv_heads

    @property
    def has_latent_cache(self) -> bool:
        return any(cache and cache.is_latent for cache in self.caches)

    @property
    def has_alternating_experts(self) -> bool:
        """Whether an expert's gate and up rows alternate within one matrix, as gpt-oss's do."""
        return any(module.is_routed and module.role == "gate_up_proj" for module in self.layer_modules)

    @property
    def embedding_block(self) -> Block:
        return Block("embeddings", "embeddings", Layer(self.embeddings))

    def layer_block(self, index: int) -> Block:
        name = f"layer {index + 1} of {self.layers}"
        return Block("layer", name, self.stack[index], index, self.layers_path and f"{self.layers_path}.{index}.")

    @property
    def head_block(self) -> Block:
        return Block("head", "head", self.tail)

    def blocks(self) -> Iterator[Block]:
        yield self.embedding_block
        yield from map(self.layer_block, range(self.layers))
        yield self.head_block
        yield from self.extra_heads
        if self.passthrough:
            yield Block("passthrough", "unchanged tensors", Layer(self.passthrough))

    @property
    def layer_modules(self) -> list[Module]:
        """The modules of each kind of layer, once."""
        return [module for layer in dict.fromkeys(self.stack) for module in layer.modules]

    @property
    def parameters(self) -> int:
        """The number of weights. Tied ones count once."""
        total = sum(module.parameters for block in self.blocks() for module in block.modules)
        return total - self.tied * prod(self.head_block.module("head").shape)
