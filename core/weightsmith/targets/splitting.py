"""Tensor and pipeline parallelism: what has to divide, and which part each rank gets."""

from collections.abc import Iterator
from itertools import pairwise

from ..architecture import Architecture, Module, Span
from .layout import Piece, Request


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_misfits(architecture: Architecture, tp: int) -> list[str]:
    heads, kv_heads = architecture.heads, architecture.kv_heads
    if heads % tp:
        return [f"{heads} attention heads do not divide among {tp} GPUs"]
    if kv_heads % tp and tp % kv_heads:
        return [f"{kv_heads} KV heads can be neither divided among {tp} GPUs nor copied evenly to them"]
    return []


def width_misfits(request: Request, multiple: int, inner: int) -> list[str]:
    """Each rank's share of a linear's input has to be whole groups."""
    architecture, tp = request.architecture, request.recipe.tp
    if inner % tp:
        return [f"the intermediate size {inner} does not divide among {tp} GPUs"]
    widths = {
        "hidden size": architecture.hidden,
        "attention width per GPU": architecture.heads * architecture.head_size // tp,
    }
    return [f"the {name} {width} is not a multiple of {multiple}" for name, width in widths.items() if width % multiple]


def share(span: Span, head_size: int, tp: int, rank: int) -> range:
    if span.kind == "whole":
        return range(span.size)
    if span.kind == "kv_heads" and (copies := tp * head_size // span.size) > 1:
        start = rank // copies * head_size
        return range(start, start + head_size)
    size = span.size // tp
    return range(rank * size, (rank + 1) * size)


def pieces(module: Module, head_size: int, tp: int, rank: int) -> Iterator[Piece]:
    """A rank's part of a module: one piece for each span of its rows."""
    columns = module.columns and share(module.columns, head_size, tp, rank)
    offset = 0
    for span in module.rows:
        rows = share(span, head_size, tp, rank)
        yield Piece(module.role, range(offset + rows.start, offset + rows.stop), columns)
        offset += span.size


def stages(layers: int, pp: int) -> list[range]:
    """The layers of each pipeline stage. The first stages take what does not divide."""
    each, extra = divmod(layers, pp)
    starts = [stage * each + min(stage, extra) for stage in range(pp + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]
