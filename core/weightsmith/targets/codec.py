"""Turns a block's tensors into the tensors of its files, and back, as its layout declares."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log
from typing import Any, cast, get_args

import torch
from torch import Tensor

from ..architecture import Key
from ..compute.tensor_io import TORCH_DTYPES
from ..dtypes import ceil_div
from ..errors import Failed
from ..formats import packing
from ..formats.quantize import BlockTensors, for_each_row, rows_at_a_time
from ..formats.spec import BITS, Content, QuantScheme
from .layout import KERNEL_ORDERS, SINGLE_VALUE_SHAPES, BlockLayout, Entry, Field, Made, Piece, StoredTensor

_BY_BLOCK = ("scale", "zero_point")
_STACKED = ("weight", "bias", *_BY_BLOCK)  # the contents that have a value for each row
_EXPONENT_BIAS = 127
_FIRST_SINUSOID = 2  # the positions before it are for padding


def encode(layout: BlockLayout, tensors: BlockTensors) -> Iterator[tuple[StoredTensor, Tensor]]:
    """Yields each stored tensor of a block, packed and in its stored type."""
    for entry in layout.entries:
        scheme = layout.schemes.get(entry.pieces[0].key)
        for field in entry.fields:
            stored = layout.stored(entry, field)
            dtype = TORCH_DTYPES[stored.dtype]
            if field.holds in get_args(Made):
                yield stored, _made(entry, field, stored.shape).to(dtype)
                continue
            parts = [
                _packed(field, scheme, _gathered(part, field, scheme, tensors), dtype).to(dtype)
                for part in entry.by_expert(field) or [entry]
            ]
            yield stored, (torch.stack(parts) if len(parts) > 1 else parts[0]).reshape(stored.shape)


def decode(layout: BlockLayout, read: Callable[[StoredTensor], Tensor]) -> BlockTensors:
    """Reads a block back as codes and scales. Where several files hold a copy of some values, they have to agree."""
    regions: dict[tuple[Key, Content], dict[tuple[range, ...], Tensor]] = {}
    for entry in layout.entries:
        scheme = layout.schemes.get(entry.pieces[0].key)
        for field in (field for field in entry.fields if field.holds not in get_args(Made)):
            stored, content = layout.stored(entry, field), cast(Content, field.holds)
            for piece, part in _by_piece(entry, field, scheme, read(stored)):
                known = regions.setdefault((piece.key, content), {})
                first = known.setdefault(_region(content, piece, scheme), part)
                if first is not part and not torch.allclose(first, part, rtol=1e-6, atol=0):
                    cause = f"{stored.name} in {stored.file} differs from another copy of the same values."
                    raise Failed(cause, "The checkpoint is damaged: convert it again.")
    tensors: BlockTensors = {}
    for (key, content), parts_by_region in regions.items():
        tensors.setdefault(key, {})[content] = _joined(parts_by_region)
    return tensors


def _by_piece(entry: Entry, field: Field, scheme: QuantScheme | None, value: Tensor) -> Iterator[tuple[Piece, Tensor]]:
    if experts := entry.by_expert(field):
        for expert, own in zip(experts, value, strict=True):
            yield from _by_piece(expert, field, scheme, own)
        return
    value, heights = _unpacked(entry, field, scheme, value), [len(piece.rows) for piece in entry.pieces]
    yield from zip(
        entry.pieces, value.split(heights) if field.holds in _STACKED else [value] * len(heights), strict=True
    )


def _made(entry: Entry, field: Field, shape: tuple[int, ...]) -> Tensor:
    if field.holds == "dimensions":
        return torch.tensor([sum(len(piece.rows) for piece in entry.pieces), len(entry.pieces[0].columns or ())])
    if field.holds == "sinusoids":
        count, pairs = shape[0], shape[1] // 2
        speeds = torch.exp(torch.arange(pairs).float() * -(log(10000) / (pairs - 1)))
        angles = (torch.arange(count).float() + _FIRST_SINUSOID)[:, None] * speeds
        return torch.cat((angles.sin(), angles.cos()), dim=1)
    return torch.full(shape, float(field.holds == "ones"))


def _region(content: Content, piece: Piece, scheme: QuantScheme | None) -> tuple[range, ...]:
    """Where a piece lies in the module's whole tensor of this content."""
    rows, columns = piece.rows, piece.columns
    if content == "bias" or (content == "weight" and not columns):
        return (rows,)
    if not columns:
        return ()
    if scheme and content in _BY_BLOCK:
        return (rows, scheme.weights.scale_columns(columns))
    return {"weight": (rows, columns), "pre_quant_scale": (columns,)}.get(content, ())


def _index(region: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in region)


def _gathered(entry: Entry, field: Field, scheme: QuantScheme | None, tensors: BlockTensors) -> Tensor:
    content = cast(Content, field.holds)
    pieces = entry.pieces if content in _STACKED else entry.pieces[:1]
    parts = [tensors[piece.key][content][_index(_region(content, piece, scheme))] for piece in pieces]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _joined(parts: dict[tuple[range, ...], Tensor]) -> Tensor:
    first = next(iter(parts.values()))
    if len(parts) == 1:
        return first
    whole = first.new_empty([max(axis.stop for axis in axes) for axes in zip(*parts, strict=True)])
    for region, part in parts.items():
        whole[_index(region)] = part
    return whole


def _bits(scheme: QuantScheme | None) -> int:
    return BITS[scheme.weights.element] if scheme else 0


def _packers(
    field: Field, scheme: QuantScheme | None, width: int
) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    bits = _bits(scheme)
    if field.form in KERNEL_ORDERS:
        settings: dict[str, Any] = {"bits": bits, "order": field.form}
        return partial(packing.pack_for_kernel, **settings), partial(packing.unpack_from_kernel, **settings)
    if field.form == "words":
        return partial(packing.pack_words, bits=bits), partial(packing.unpack_words, bits=bits, width=width)
    if field.form == "row_pairs":
        return packing.pack_row_pairs, packing.unpack_row_pairs
    if field.form == "fp4_groups":
        return packing.pack_fp4, lambda packed: packing.unpack_fp4(packed.flatten(-2))
    return (packing.pack_fp4, packing.unpack_fp4) if field.form == "fp4_pairs" else None


def _packed(field: Field, scheme: QuantScheme | None, value: Tensor, dtype: torch.dtype) -> Tensor:
    if (field.times, field.plus) != (1, 0):
        value = (value.to(dtype) if field.casts_first else value).float() * field.times + field.plus
    if field.form in SINGLE_VALUE_SHAPES:
        value = value.flatten()[0]
    elif scheme and field.holds in _BY_BLOCK:
        value = value[:: scheme.weights.block_rows]
    if field.form == "column_words":
        return packing.pack_words(_transposed(value).float(), _bits(scheme)).T
    if field.reciprocal:
        value = 1 / value
    if field.holds == "scale" and field.dtype == "U8":
        value = torch.log2(value).round() + _EXPONENT_BIAS
    if packers := _packers(field, scheme, value.shape[-1] if value.ndim else 0):
        rows = len(value) if field.form in KERNEL_ORDERS else rows_at_a_time(value)
        value = torch.cat([packers[0](codes.float()) for codes in value.split(rows)])
    return value.T if field.transposed else value


def _transposed(value: Tensor) -> Tensor:
    """A copy with plain strides. torch calls a single row contiguous whatever they are, but will not view it so."""
    return value.T.clone(memory_format=torch.contiguous_format)


def _unpacked(entry: Entry, field: Field, scheme: QuantScheme | None, value: Tensor) -> Tensor:
    value, rows = value.T if field.transposed else value, sum(len(piece.rows) for piece in entry.pieces)
    if field.form == "column_words":
        return packing.unpack_words(_transposed(value), _bits(scheme), rows).T
    if packers := _packers(field, scheme, len(entry.pieces[0].columns or ())):
        codes: Tensor = packers[1](value)
        return codes
    if (field.times, field.plus) != (1, 0):
        return (value.float() - field.plus) / field.times
    if field.holds in ("weight", "bias", "tensor") and scheme is None:
        return value
    value = value.float()
    if scheme and field.holds in _BY_BLOCK:
        if field.form in SINGLE_VALUE_SHAPES:
            value = value.reshape(1, 1).expand(rows, 1)
        else:
            value = for_each_row(scheme.weights, value.reshape(ceil_div(rows, scheme.weights.block_rows), -1), rows)
        return torch.exp2(value - _EXPONENT_BIAS) if (field.holds, field.dtype) == ("scale", "U8") else value
    if field.holds not in _STACKED:
        value = value.reshape(-1 if field.holds == "pre_quant_scale" else ())
    return 1 / value if field.reciprocal else value
