"""The vocabulary that families speak and everything else reads: modules, their roles, and how they feed each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from .errors import Problem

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
    "mlp_activated",  # the branch that goes through the activation function
    "mlp_linear",  # the branch that multiplies it, in a gated MLP
    "mlp_both",  # those two as one matrix, in that order
    "mlp_inner_norm",
    "mlp_out",
    "mlp_out_norm",
    "final_norm",
    "head",
    "other",
]
Key = str  # a module's name within its block
CACHE: Key = "cache"  # holds no weights, only the scales of a quantized KV cache
# "inner" is the one width that may be padded with zeros; "fixed_inner" is divided like it, but never padded.
SpanKind = Literal["whole", "heads", "kv_heads", "inner", "fixed_inner", "vocabulary"]
MEDUSA_PATH = "medusa_heads"
Expert = int | Literal["shared"] | None


class Span(NamedTuple):
    """A stretch of one axis. Its kind says how tensor parallelism divides it."""

    kind: SpanKind
    size: int


@dataclass(frozen=True)
class Module:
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

    @cached_property
    def key(self) -> Key:
        if self.role == "other":
            return self.path
        return self.role if self.expert is None else f"{self.role}.{self.expert}"

    @property
    def places(self) -> tuple[str, ...]:
        return self.runs_as or (self.path,)

    @property
    def is_routed(self) -> bool:
        return isinstance(self.expert, int)

    @property
    def rests(self) -> bool:
        """Whether it stays in host memory, and visits the GPU only a piece at a time."""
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
            turn: turn * (sum(turns) - size) + before for turn in range(part.start // size, -(-part.stop // size))
        }
        return [
            range(max(part.start, turn * size) + shift, min(part.stop, (turn + 1) * size) + shift)
            for turn, shift in shifts.items()
        ]

    def resized(self, kind: SpanKind, size: int) -> "Module":
        def resize(span: Span) -> Span:
            return Span(kind, size) if span.kind == kind else span

        rows, columns = tuple(map(resize, self.rows)), self.columns and resize(self.columns)
        if (rows, columns) == (self.rows, self.columns):
            return self
        alternates = self.groups > 1 and rows != self.rows  # row by row, so there is a turn for each
        return replace(self, rows=rows, columns=columns, groups=size if alternates else self.groups)


@dataclass(frozen=True)
class Feed:
    """Linears that read the same input, which calibration measures once."""

    fused: tuple[tuple[Key, ...], ...]  # in the sets that a runtime multiplies as one matrix
    # The module whose last span of output channels can be rescaled to rescale that input, if there is one.
    producer: Key | None
    beside: Key | None = None  # a second norm, whose output follows the producer's in that input

    @cached_property
    def linears(self) -> tuple[Key, ...]:
        return tuple(key for keys in self.fused for key in keys)

    @cached_property
    def has_fused_linears(self) -> bool:
        return len(self.linears) > len(self.fused)


@dataclass(frozen=True, eq=False)
class Layer:
    """Layers that are alike share one of these."""

    modules: tuple[Module, ...]
    feeds: tuple[Feed, ...] = ()

    @cached_property
    def by_key(self) -> dict[Key, Module]:
        return {module.key: module for module in self.modules}

    @cached_property
    def feed_of(self) -> dict[Key, Feed]:
        return {key: feed for feed in self.feeds for key in feed.linears}


@dataclass(frozen=True)
class Block:
    """What is in memory at one time: the embeddings, one layer, the final norm with the head, and so on."""

    kind: Literal["embeddings", "layer", "head", "medusa", "carried"]
    name: str
    contents: Layer
    layer: int | None = None
    prefix: str = ""

    @property
    def modules(self) -> tuple[Module, ...]:
        return self.contents.modules

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return self.contents.feeds

    @property
    def linears(self) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if module.kind == "linear")

    def module(self, key: Key) -> Module:
        return self.contents.by_key[key]

    def path(self, module: Module) -> str:
        return self.prefix + module.path

    def feed(self, key: Key) -> Feed | None:
        return self.contents.feed_of.get(key)

    def stored_shapes(self, module: Module) -> dict[str, tuple[int, ...]]:
        """A module's tensors as the source names and shapes them: its weight, then its bias."""
        if module.kind == "tensor":
            return {self.path(module): module.shape}
        weight = {f"{self.path(module)}.weight": module.shape[::-1] if module.transposed else module.shape}
        return weight | ({f"{self.path(module)}.bias": module.shape[:1]} if module.bias else {})

    def with_modules(self, modules: tuple[Module, ...]) -> "Block":
        return self if modules == self.modules else replace(self, contents=Layer(modules, self.feeds))

    def resized(self, kind: SpanKind, size: int) -> "Block":
        return self.with_modules(tuple(module.resized(kind, size) for module in self.modules))


@dataclass(frozen=True)
class Runnable:
    """What computes the model."""

    config: Mapping[str, Any]  # for transformers; or the settings of our own decoder
    layers_path: str
    class_name: str | None = None  # transformers' class, where it is not the config's usual causal one
    is_own: bool = False
    experts_path: str = "mlp.experts"


@dataclass(frozen=True)
class RankForm:
    """The model as TensorRT-LLM's class for it wants it, and what that class cannot do."""

    # Beyond the sizes. A `Problem` for a value is something that the source's config says and this one cannot.
    config: Mapping[str, Any]
    names: Mapping[Key, str] = field(default_factory=dict)  # where they are not the usual ones
    inner_key: str = "intermediate_size"
    splits: bool = True
    pipelines: bool = True
    has_plain_layers: bool = True  # some formats swap in simpler attention and norms, which must compute the same
    fp8_by_row: bool = False  # known to build with FP8 scales for each row
    always_pads: bool = False  # its published intermediate sizes are odd
    qkv_by_head: bool = False
    splits_embedding: bool = False  # whatever the config says
    casts_before_offset: bool = False
    sinusoids: bool = False  # a table of positions that the source computes has to be stored
    adds_bias_on_every_rank: bool = False  # so the MLP's last bias is zero on all but the first
    head_factor: float = 1
    warnings: tuple[str, ...] = ()

    @property
    def problems(self) -> list[Problem]:
        return [value for value in self.config.values() if isinstance(value, Problem)]


@dataclass(frozen=True)
class Draft:
    """What an EAGLE-3 draft reads of its base model."""

    state_width: int
    named_layers: tuple[Any, ...]  # as its config has them; none for the usual three
    norms_residual: bool


@dataclass(frozen=True)
class Architecture:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int  # of one expert, where there are experts
    vocabulary: int
    positions: int
    tied: bool
    embeddings: tuple[Module, ...]
    stack: tuple[Layer, ...]
    layers_path: str
    tail: Layer  # what follows the layers: as a rule the final norm, and always the head
    runnable: Runnable
    ranks: RankForm
    # Where config.json keeps `inner`, and how many times; None if it has no way to say a padded size.
    inner_key: tuple[str, ...] | None = ("intermediate_size",)
    inner_factor: int = 1
    experts: int = 0
    has_cache: bool = True  # every layer has plain keys and values, which can be quantized
    carried: tuple[Module, ...] = ()  # what text does not pass through, such as a vision tower
    medusa: tuple[Layer, ...] = ()  # further heads, each of which guesses one token further on
    draft: Draft | None = None
    ignored: tuple[str, ...] = ()  # patterns of tensors that the model never loads
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.stack)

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
        for index, head in enumerate(self.medusa):
            yield Block("medusa", f"Medusa head {index + 1}", head, prefix=f"{MEDUSA_PATH}.{index}.")
        if self.carried:
            yield Block("carried", "unchanged tensors", Layer(self.carried))

    @property
    def layer_modules(self) -> list[Module]:
        """Those of each kind of layer, once."""
        return [module for layer in dict.fromkeys(self.stack) for module in layer.modules]

    @property
    def parameters(self) -> int:
        """Tied weights count once."""
        total = sum(module.parameters for block in self.blocks() for module in block.modules)
        return total - self.tied * prod(self.head_block.module("head").shape)
