"""The vocabulary that families speak and everything else reads: modules, their roles, and how they feed each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, NamedTuple

from .errors import Problem

Role = Literal[
    "embedding",
    "position_embedding",
    "attention_norm",
    "query",
    "key",
    "value",
    "qkv",
    "attention_out",
    "mlp_norm",
    "mlp_activated",  # the branch that goes through the activation function
    "mlp_linear",  # the branch that multiplies it, in a gated MLP
    "mlp_out",
    "cache",  # holds no weights, only the scales of a quantized KV cache
    "final_norm",
    "head",
]
SpanKind = Literal["whole", "heads", "kv_heads", "inner", "vocabulary"]


class Span(NamedTuple):
    """A stretch of one axis. Its kind says how tensor parallelism divides it."""

    kind: SpanKind
    size: int


@dataclass(frozen=True)
class Module:
    role: Role
    path: str  # as transformers names it in memory, from its block
    kind: Literal["linear", "norm", "table"]
    rows: tuple[Span, ...]
    columns: Span | None = None
    bias: bool = False
    transposed: bool = False  # the source stores [in, out]; everywhere else a linear is [out, in]

    @property
    def shape(self) -> tuple[int, ...]:
        height = sum(span.size for span in self.rows)
        return (height, self.columns.size) if self.columns else (height,)

    @property
    def parameters(self) -> int:
        return prod(self.shape) + self.shape[0] * self.bias

    def resized(self, kind: SpanKind, size: int) -> "Module":
        def resize(span: Span) -> Span:
            return Span(kind, size) if span.kind == kind else span

        return replace(self, rows=tuple(map(resize, self.rows)), columns=self.columns and resize(self.columns))


def linear(role: Role, path: str, columns: Span, *rows: Span, bias: bool = False, transposed: bool = False) -> Module:
    return Module(role, path, "linear", rows, columns, bias, transposed)


def norm(role: Role, path: str, size: int, *, bias: bool = False) -> Module:
    return Module(role, path, "norm", (Span("whole", size),), bias=bias)


def table(role: Role, path: str, entries: int, width: int) -> Module:
    return Module(role, path, "table", (Span("whole", entries),), Span("whole", width))


@dataclass(frozen=True)
class Feed:
    """Linears that read the same input. Runtimes fuse them, and calibration measures that input once."""

    linears: tuple[Role, ...]
    # The module whose last span of output channels can be rescaled to rescale that input, if there is one.
    producer: Role | None


@dataclass(frozen=True)
class Block:
    """What is in memory at one time: the embeddings, one layer, or the final norm with the head."""

    name: str
    modules: tuple[Module, ...]
    feeds: tuple[Feed, ...] = ()
    layer: int | None = None
    prefix: str = ""

    def module(self, role: Role) -> Module:
        return next(module for module in self.modules if module.role == role)

    def path(self, module: Module) -> str:
        return self.prefix + module.path

    def feed(self, role: Role) -> Feed | None:
        return next((feed for feed in self.feeds if role in feed.linears), None)

    @property
    def linears(self) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if module.kind == "linear")

    def resized(self, kind: SpanKind, size: int) -> "Block":
        return replace(self, modules=tuple(module.resized(kind, size) for module in self.modules))


@dataclass(frozen=True)
class Architecture:
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    vocabulary: int
    positions: int
    tied: bool
    embeddings: tuple[Module, ...]
    layer: tuple[Module, ...]
    feeds: tuple[Feed, ...]
    final_norm: Module
    layers_path: str
    attention_path: str
    inner_key: str  # where config.json keeps `inner`
    rank_config: Mapping[str, Any]  # what TensorRT-LLM's config needs beyond the sizes
    rank_problems: tuple[Problem, ...] = ()  # what the source's config says and that one cannot

    @property
    def embedding_block(self) -> Block:
        return Block("embeddings", self.embeddings)

    def layer_block(self, index: int) -> Block:
        return Block(
            f"layer {index + 1} of {self.layers}", self.layer, self.feeds, index, f"{self.layers_path}.{index}."
        )

    @property
    def head_block(self) -> Block:
        head = linear("head", "lm_head", Span("whole", self.hidden), Span("vocabulary", self.vocabulary))
        return Block("head", (self.final_norm, head), (Feed(("head",), "final_norm"),))

    def blocks(self) -> Iterator[Block]:
        yield self.embedding_block
        yield from map(self.layer_block, range(self.layers))
        yield self.head_block

    @property
    def parameters(self) -> int:
        """Tied weights count once."""
        total = sum(module.parameters for block in self.blocks() for module in block.modules)
        return total - self.tied * self.vocabulary * self.hidden
