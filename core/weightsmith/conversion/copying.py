"""Copies the matrices that are only cast and split from file to file, a few rows at a time whatever their size."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..architecture import Key, Module
from ..compute.tensor_io import TORCH_DTYPES
from ..pipeline.reading import check_values
from ..sources.tensors import SourceWeights
from ..targets.layout import WEIGHT, BlockLayout, Piece, StoredTensor
from .writer import CheckpointWriter

_WEIGHTS_AT_A_TIME, _PIECES_THAT_FIT_THE_CACHE = 2**20, 8


def copyable(layout: BlockLayout) -> set[Key]:
    """The modules of a block that can be copied without being held in memory."""

    def is_plain(module: Module) -> bool:
        is_simple = len(module.rows) == 1 or all(
            span.kind != "intermediate" for span in module.rows
        )  # or padded within
        return bool(module.columns) and is_simple and not (module.transposed or module.unit_rows)

    keys = {module.key for module in layout.block.modules if is_plain(module)} - layout.schemes.keys()
    for entry in layout.entries:
        if entry.fields != (WEIGHT,) or not keys.issuperset(piece.key for piece in entry.pieces):
            keys -= {piece.key for piece in entry.pieces}
    return keys


def without(layout: BlockLayout, keys: Collection[Key]) -> BlockLayout:
    return replace(layout, entries=tuple(entry for entry in layout.entries if entry.pieces[0].key not in keys))


def copy_modules(source: SourceWeights, layout: BlockLayout, keys: Collection[Key], writer: CheckpointWriter) -> None:
    """Copies these modules into the output. Rows of padding are not written, since a new file holds zeros."""
    places: dict[Key, list[tuple[StoredTensor, int, Piece]]] = {}
    for place in _places(layout, keys):
        places.setdefault(place[2].key, []).append(place)
    for key, own in places.items():
        module = layout.block.module(key)
        matrix, width = source.matrix(layout.block, module), module.shape[1]
        step = max(1, _WEIGHTS_AT_A_TIME // width)
        for start in range(0, matrix.height, step):
            rows = matrix.rows(range(start, min(start + step, matrix.height)))
            check_values(rows, matrix.name, layout.dtype)
            if rows.shape[1] < width:
                rows = torch.nn.functional.pad(rows, (0, width - rows.shape[1]))
            for stored, first_row, piece in own:
                first, stop = max(start, piece.rows.start), min(start + len(rows), piece.rows.stop)
                if first < stop and (columns := piece.columns):
                    part = rows[first - start : stop - start, columns.start : columns.stop]
                    offset = (first_row + first - piece.rows.start) * len(columns)
                    writer.put(stored, offset, _cast(part, TORCH_DTYPES[stored.dtype]))


def _cast(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts some rows. Between the two 16-bit types, going by way of float32 is three times as fast."""
    if rows.dtype == dtype or (rows.itemsize, dtype.itemsize) != (2, 2):
        return rows.to(dtype)
    cast = torch.empty(rows.shape, dtype=dtype)
    for place, piece in zip(
        cast.chunk(_PIECES_THAT_FIT_THE_CACHE), rows.chunk(_PIECES_THAT_FIT_THE_CACHE), strict=True
    ):
        place.copy_(piece.float())
    return cast


def _places(layout: BlockLayout, keys: Collection[Key]) -> Iterator[tuple[StoredTensor, int, Piece]]:
    """Each piece, with the tensor that it goes into and its first row there."""
    for entry in (entry for entry in layout.entries if entry.pieces[0].key in keys):
        stored, row = layout.stored(entry, WEIGHT), 0
        for piece in entry.pieces:
            yield stored, row, piece
            row += len(piece.rows)
