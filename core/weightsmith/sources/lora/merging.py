"""Computes merged tensors, or stretches of them, with PEFT's arithmetic and its order of rounding."""

import threading
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ...compute.tensor_io import TORCH_DTYPES
from ..source import ReadPart, Source
from .changes import BiasShift, Edit, LowRank, Place, Replacement, TokenRows

_FACTORS_KEPT = 6  # those of a layer's two stacks, which are read again for each expert, and some to spare
_CHUNK_VALUES = 2**24  # of an update in float32, so that an embedding's is never held whole


class Merger:
    """Reads a base model's tensors with an adapter's edits applied. `origins` has the base's name where it differs."""

    def __init__(
        self, base: Source, adapter: Source, edits: Mapping[str, list[Edit]], origins: Mapping[str, str]
    ) -> None:
        self._base, self._adapter, self._edits, self._origins = base, adapter, edits, origins
        self._factors: dict[str, Tensor] = {}
        self._lengths: dict[tuple[str, int], Tensor] = {}  # DoRA's column norms, by tensor and edit
        self._keeping = threading.Lock()

    def read(self, name: str, part: range | None, read: ReadPart, edits: int | None = None) -> Tensor:
        """The tensor or a stretch of its first axis, after all its edits or only the first few."""
        own, origin = self._edits.get(name, [])[:edits], self._origins.get(name, name)
        whole = [(edit.place, edit.change) for edit in own if isinstance(edit.change, Replacement)]
        value = self._replacement(origin, *whole[-1], part, read) if whole else read(self._base, origin, part)
        rows = range(len(value) if value.ndim else 0) if part is None else part
        for index, edit in enumerate(own):
            change, first = edit.change, edit.place.first_row
            if isinstance(change, LowRank) and value.ndim == 3:
                for matrix, expert in zip(value, rows, strict=True):
                    self._add(matrix, range(len(matrix)), Place(name, expert, 0, edit.place.transposed), change, read)
            elif isinstance(change, LowRank):
                is_by_column = change.magnitude and change.transposed != edit.place.transposed
                lengths = self._column_lengths(name, index, value, part, read) if is_by_column else None
                self._add(value, rows, edit.place, change, read, lengths)
            elif isinstance(change, BiasShift):
                value += self._factor(change.tensor, read)[first + rows.start : first + rows.stop] * change.scale
            elif isinstance(change, TokenRows):
                for row, trained in zip(change.rows, self._factor(change.tensor, read), strict=True):
                    if row in rows:
                        value[row - rows.start] = trained
        return value

    def _replacement(
        self, origin: str, place: Place, change: Replacement, part: range | None, read: ReadPart
    ) -> Tensor:
        header, tensor = self._base.headers[origin], change.tensor
        if place == Place(place.stored) and not change.is_split:
            return read(self._adapter, tensor, part).to(TORCH_DTYPES[header.dtype])
        if place.expert is None:
            value = read(self._adapter, tensor, None)
        else:
            value = read(self._adapter, tensor, range(place.expert, place.expert + 1))[0]
        value = (value.mT if place.transposed else value)[place.first_row : place.first_row + header.shape[0]]
        value = value if part is None else value[part.start : part.stop]
        return value.to(TORCH_DTYPES[header.dtype], copy=True).contiguous()

    def _add(
        self, matrix: Tensor, rows: range, place: Place, change: LowRank, read: ReadPart, lengths: Tensor | None = None
    ) -> None:
        """Updates these rows of a stored matrix in place. `lengths` are DoRA's norms, if they run down its columns."""
        for chunk, own, update in self._updates(matrix, rows, place, change, read):
            if not change.magnitude:
                chunk += update.to(chunk.dtype) if change.rounds_first else update
                continue
            update += chunk
            magnitude = self._factor(change.magnitude, read)
            if lengths is None:
                chunk.copy_((magnitude[own] / torch.linalg.norm(update, dim=1))[:, None] * update)
            else:
                chunk.copy_(magnitude / lengths * update)

    def _updates(
        self, matrix: Tensor, rows: range, place: Place, change: LowRank, read: ReadPart
    ) -> Iterator[tuple[Tensor, slice, Tensor]]:
        """Each chunk of the rows, with its place in the parameter and its update in float32."""
        a, b, expert = self._factor(change.a, read), self._factor(change.b, read), place.expert or 0
        # A has the experts' factors one below the other, and B has their columns interleaved.
        a, b = a.unflatten(0, (change.experts, -1))[expert], b[:, expert :: change.experts]
        left, right = (a.T, b.T) if change.transposed != place.transposed else (b, a)
        start = place.first_row + rows.start
        for chunk in matrix.split(max(1, _CHUNK_VALUES // matrix.shape[1])):
            own, start = slice(start, start + len(chunk)), start + len(chunk)
            yield chunk, own, (left[own] @ right).mul_(change.scale)

    def _column_lengths(self, name: str, index: int, value: Tensor, part: range | None, read: ReadPart) -> Tensor:
        """The norms of a matrix's columns with its update added, which take all its rows to find."""
        if (name, index) not in self._lengths:
            edit, whole = self._edits[name][index], value if part is None else self.read(name, None, read, index)
            assert isinstance(edit.change, LowRank)
            updates = self._updates(whole, range(len(whole)), edit.place, edit.change, read)
            lengths = [torch.linalg.norm(update + chunk, dim=0) for chunk, _, update in updates]
            self._lengths[name, index] = torch.linalg.norm(torch.stack(lengths), dim=0)
        return self._lengths[name, index]

    def _factor(self, tensor: str, read: ReadPart) -> Tensor:
        """One of the adapter's small tensors, in float32 as PEFT loads it."""
        if (found := self._factors.get(tensor)) is None:
            found = read(self._adapter, tensor, None).float()  # not under the lock, since reading takes its own
            with self._keeping:
                self._factors[tensor] = found
                if len(self._factors) > _FACTORS_KEPT:
                    del self._factors[next(iter(self._factors))]
        return found
