"""A block's tensors to the tensors of its files, and back, as its layout declares."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..architecture import Role
from ..errors import Failed
from ..formats import packing
from ..formats.rounding import ModuleTensors
from ..formats.scheme import BITS, Content, Scheme
from .layout import KERNEL_ORDERS, SINGLE_VALUE_SHAPES, BlockLayout, Entry, Field, Piece, StoredTensor

BlockTensors = dict[Role, ModuleTensors]
TORCH_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_STACKED = ("weight", "bias", "scale")  # the contents that have a value for each row
_EXPONENT_BIAS = 127


def encode(layout: BlockLayout, tensors: BlockTensors) -> Iterator[tuple[StoredTensor, Tensor]]:
    for entry in layout.entries:
        scheme = layout.schemes.get(entry.pieces[0].role)
        for field in entry.fields:
            stored = layout.stored(entry, field)
            value = _packed(field, scheme, _gathered(entry, field, scheme, tensors))
            yield stored, value.reshape(stored.shape).to(TORCH_DTYPES[stored.dtype])


def decode(layout: BlockLayout, read: Callable[[StoredTensor], Tensor]) -> BlockTensors:
    """Rejoin the pieces. What several ranks each hold a copy of has to agree."""
    regions: dict[tuple[Role, Content], dict[tuple[range, ...], Tensor]] = {}
    for entry in layout.entries:
        scheme = layout.schemes.get(entry.pieces[0].role)
        for field in entry.fields:
            if field.holds == "dimensions" or field.holds == "unused":
                continue
            stored = layout.stored(entry, field)
            value = _unpacked(entry, field, scheme, read(stored))
            heights = [len(piece.rows) for piece in entry.pieces]
            parts = value.split(heights) if field.holds in _STACKED else [value] * len(heights)
            for piece, part in zip(entry.pieces, parts, strict=True):
                known = regions.setdefault((piece.role, field.holds), {})
                first = known.setdefault(_region(field.holds, piece, scheme), part)
                if first is not part and not torch.allclose(first, part, rtol=1e-6, atol=0):
                    cause = f"{stored.name} in {stored.file} differs from another copy of the same values."
                    raise Failed(cause, "The checkpoint is damaged: convert it again.")
    tensors: BlockTensors = {}
    for (role, content), parts_by_region in regions.items():
        tensors.setdefault(role, {})[content] = _joined(parts_by_region)
    return tensors


def _region(content: Content, piece: Piece, scheme: Scheme | None) -> tuple[range, ...]:
    """Where a piece lies in the module's whole tensor of this content."""
    rows, columns = piece.rows, piece.columns
    if content == "bias" or (content == "weight" and not columns):
        return (rows,)
    if not columns:
        return ()
    if content == "scale":
        group = scheme and scheme.weights.group
        return (rows, range(columns.start // group, columns.stop // group) if group else range(1))
    return {"weight": (rows, columns), "pre_scale": (columns,)}.get(content, ())


def _index(region: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)


def _gathered(entry: Entry, field: Field, scheme: Scheme | None, tensors: BlockTensors) -> Tensor:
    content = field.holds
    if content == "dimensions":
        return torch.tensor(tensors[entry.pieces[0].role]["weight"].shape)
    if content == "unused":
        return torch.ones(())
    pieces = entry.pieces if content in _STACKED else entry.pieces[:1]
    parts = [tensors[piece.role][content][_index(_region(content, piece, scheme))] for piece in pieces]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _joined(parts: dict[tuple[range, ...], Tensor]) -> Tensor:
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return first
    whole = first.new_empty([max(axis.stop for axis in axes) for axes in zip(*parts, strict=True)])
    for region, part in parts.items():
        whole[_index(region)] = part
    return whole


def _packers(field: Field, scheme: Scheme | None, width: int) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    bits = BITS[scheme.weights.element] if scheme else 0
    if field.form in KERNEL_ORDERS:
        settings: dict[str, Any] = {"bits": bits, "order": field.form}
        return partial(packing.pack_for_kernel, **settings), partial(packing.unpack_from_kernel, **settings)
    if field.form == "words":
        return partial(packing.pack_words, bits=bits), partial(packing.unpack_words, bits=bits, width=width)
    if field.form == "row_pairs":
        return packing.pack_row_pairs, packing.unpack_row_pairs
    return (packing.pack_fp4, packing.unpack_fp4) if field.form == "fp4_pairs" else None


def _packed(field: Field, scheme: Scheme | None, value: Tensor) -> Tensor:
    if field.form in SINGLE_VALUE_SHAPES:
        value = value.flatten()[0]
    if field.reciprocal:
        value = 1 / value
    if field.holds == "scale" and field.dtype == "U8":
        value = torch.log2(value).round() + _EXPONENT_BIAS
    if packers := _packers(field, scheme, value.shape[-1] if value.ndim else 0):
        value = packers[0](value)
    return value.T if field.transposed else value


def _unpacked(entry: Entry, field: Field, scheme: Scheme | None, value: Tensor) -> Tensor:
    value = value.T if field.transposed else value
    if packers := _packers(field, scheme, len(entry.pieces[0].columns or ())):
        codes: Tensor = packers[1](value)
        return codes
    if field.holds in ("weight", "bias") and scheme is None:
        return value
    value = value.float()
    if field.holds == "scale":
        rows = sum(len(piece.rows) for piece in entry.pieces)
        value = value.reshape(1, 1).expand(rows, 1) if field.form in SINGLE_VALUE_SHAPES else value.reshape(rows, -1)
        return torch.exp2(value - _EXPONENT_BIAS) if field.dtype == "U8" else value
    if field.holds not in _STACKED:
        value = value.reshape(-1 if field.holds == "pre_scale" else ())
    return 1 / value if field.reciprocal else value
