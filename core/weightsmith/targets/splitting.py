"""Tensor, expert and pipeline parallelism: what has to divide, and which part each rank gets."""

from collections.abc import Iterator
from itertools import pairwise

from ..architecture import Architecture, Module, Span
from .layout import Piece, Request


def head_misfits(architecture: Architecture, tp: int) -> list[str]:
    heads, kv_heads = architecture.heads, architecture.kv_heads
    if heads % tp:
        return [f"{heads} attention heads do not divide among {tp} GPUs"]
    if kv_heads % tp and tp % kv_heads:
        return [f"{kv_heads} KV heads can be neither divided among {tp} GPUs nor copied evenly to them"]
    return []


def slices(request: Request, module: Module) -> int:
    """How many ranks share a module. Expert parallelism deals out whole experts, which leaves fewer to share each."""
    return request.recipe.tp // request.recipe.ep if module.is_routed else request.recipe.tp


def width_misfits(request: Request, multiple: int | None, intermediate_size: int) -> list[str]:
    """Each rank's share of a quantized linear's input has to be a multiple of that number, or else whole groups."""
    found: dict[str, None] = {}
    for module, own in request.layer_linears():
        assert module.columns
        kind, width = (
            module.columns.kind,
            intermediate_size if module.columns.kind == "intermediate" else module.columns.size,
        )
        ranks = 1 if kind == "whole" else slices(request, module)
        name = {"heads": "attention width", "intermediate": "intermediate size"}.get(
            kind, f"input width of {module.path}"
        )
        name = "hidden size" if (kind, width) == ("whole", request.architecture.hidden) else name
        if width % ranks:
            found[f"the {name} {width} does not divide among {ranks} GPUs"] = None
        elif own and width // ranks % (unit := multiple or request.scheme_of(own).weights.group or 1):
            found[f"the {name}{' per GPU' if ranks > 1 else ''} {width // ranks} is not a multiple of {unit}"] = None
    return list(found)[:3]


def block_misfits(request: Request, intermediate_size: int) -> Iterator[str]:
    """No 2-D block of scales may straddle two ranks, or two linears that a runtime fuses."""
    architecture = request.architecture
    for block in map(architecture.layer_block, range(architecture.layers)):
        for keys in (keys for group in block.input_groups for keys in group.fused):
            modules = list(map(block.module, keys))
            name = request.format_of(block, modules[0])
            if not name or (height := request.scheme_of(name).weights.block_rows) == 1:
                continue
            spans = [(module, span) for module in modules for span in module.rows]
            for number, (module, span) in enumerate(spans, start=1):
                span = span._replace(size=intermediate_size) if span.kind == "intermediate" else span
                rows = len(share(span, architecture.head_size, slices(request, module), 0))
                if rows % height and (number < len(spans) or rows < span.size):
                    yield f"{module.path} has {rows} rows on each GPU, which is not a multiple of {height}"
                    return


def share(span: Span, head_size: int, tp: int, rank: int) -> range:
    if span.kind == "whole":
        return range(span.size)
    if span.kind == "kv_heads" and (copies := tp * head_size // span.size) > 1:
        start = rank // copies * head_size
        return range(start, start + head_size)
    size = span.size // tp
    return range(rank * size, (rank + 1) * size)


def pieces(modules: list[Module], head_size: int, tp: int, rank: int, *, by_head: bool = False) -> Iterator[Piece]:
    """A rank's part of modules that are stored as one: its share of each span, or of each head, in turn."""
    first = modules[0]
    columns = first.columns and share(first.columns, head_size, tp, rank)
    if first.groups > 1 and first.role == "gate_up_proj":  # rows that alternate stay as they are
        yield Piece(first.key, share(Span("intermediate", first.shape[0]), head_size, tp, rank), columns)
        return
    parts = [(m, index, share(span, head_size, tp, rank)) for m in modules for index, span in enumerate(m.rows)]
    if first.role in ("gate_proj", "gate_up_proj"):  # joined, the linear branch comes first
        parts.reverse()
    if by_head:
        starts = range(0, len(parts[0][2]), head_size)
        parts = [(module, index, rows[start : start + head_size]) for start in starts for module, index, rows in parts]
    for module, index, rows in parts:
        yield from (Piece(module.key, stored, columns) for stored in module.stored_rows(index, rows))


def stages(layers: int, pp: int) -> list[range]:
    """The layers of each pipeline stage. The first stages take what does not divide."""
    each, extra = divmod(layers, pp)
    starts = [stage * each + min(stage, extra) for stage in range(pp + 1)]
    return [range(start, stop) for start, stop in pairwise(starts)]
