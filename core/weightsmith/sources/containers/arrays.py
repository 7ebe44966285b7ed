"""Tensors that have not been read yet. Cutting and joining them reads nothing, and a read takes only what it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import prod
from typing import IO, TYPE_CHECKING

from ...dtypes import DTYPE_BYTES
from ...errors import Refused
from ..pickle.index import PickledTensor, PickleIndex
from .place import Place

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[range, ...]
# Given the open file, says at which byte a tensor starts, and its strides.
Locate = Callable[[IO[bytes]], tuple[int, Shape]]
SAME_MODEL = "Check that the config and the weight files come from the same model, and are complete."


@dataclass(frozen=True)
class Array:
    name: str  # as it is stored
    file: str
    dtype: str
    shape: Shape
    fetch: Callable[[Box], "Tensor"]

    def read(self) -> "Tensor":
        return self.fetch(tuple(map(range, self.shape)))

    def expect(self, *sizes: int | None) -> "Array":
        """Refuses an array that does not have this shape, in which None stands for any size but zero."""
        pairs = zip(self.shape, sizes, strict=False)
        if len(sizes) != len(self.shape) or not all(size and wanted in (size, None) for size, wanted in pairs):
            wanted = ", ".join(str(size or "any") for size in sizes)
            raise Refused(f"{self.name} in {self.file} has the shape {list(self.shape)}, not [{wanted}].", SAME_MODEL)
        return self

    def rows(self, start: int, count: int) -> "Array":
        def fetch(box: Box) -> "Tensor":
            return self.fetch((range(start + box[0].start, start + box[0].stop), *box[1:]))

        return replace(self, shape=(count, *self.shape[1:]), fetch=fetch)

    def split(self, count: int) -> list["Array"]:
        """Splits the rows into `count` equal parts."""
        if not self.shape or self.shape[0] % count or self.shape[0] < count:
            cause = f"{self.name} in {self.file} has the shape {list(self.shape)}, which is not {count} equal parts."
            raise Refused(cause, SAME_MODEL)
        height = self.shape[0] // count
        return [self.rows(part * height, height) for part in range(count)]

    def at(self, index: int) -> "Array":
        return replace(self, shape=self.shape[1:], fetch=lambda box: self.fetch((range(index, index + 1), *box))[0])

    def changed(self, change: Callable[["Tensor"], "Tensor"], shape: Shape, dtype: str | None = None) -> "Array":
        return Array(self.name, self.file, dtype or self.dtype, shape, lambda box: change(self.read())[slices(box)])

    def zeros(self, shape: Shape) -> "Array":
        return self.rows(0, 1).changed(lambda row: row.new_zeros(shape), shape)

    def transposed(self) -> "Array":
        return self.changed(lambda tensor: tensor.T, self.expect(None, None).shape[::-1])


def slices(box: Box, origin: Shape | None = None) -> tuple[slice, ...]:
    return tuple(slice(r.start - o, r.stop - o) for r, o in zip(box, origin or (0,) * len(box), strict=True))


def assembled(shape: Shape, pieces: Sequence[tuple[Shape, Array]]) -> Array:
    """Builds an array from pieces that fill it. Each comes with the position of its first element."""

    def fetch(box: Box) -> "Tensor":
        whole = None
        for corner, piece in pieces:
            sides = zip(box, corner, piece.shape, strict=True)
            shared = tuple(range(max(r.start, at), min(r.stop, at + size)) for r, at, size in sides)
            if all(shared):
                part = piece.fetch(tuple(range(cut.start, cut.stop) for cut in slices(shared, corner)))
                if shared == box:
                    return part
                whole = part.new_zeros(tuple(map(len, box))) if whole is None else whole
                whole[slices(shared, tuple(r.start for r in box))] = part
        if whole is None:
            raise ValueError("its pieces leave a gap")
        return whole

    return replace(pieces[0][1], shape=shape, fetch=fetch)


def joined(arrays: Sequence[Array], axis: int = 0) -> Array:
    first = arrays[0]
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    starts = [0, *accumulate(array.expect(*before, None, *after).shape[axis] for array in arrays)]
    if other := next((array for array in arrays if array.dtype != first.dtype), None):
        cause = f"{first.name} in {first.file} is {first.dtype}, but {other.name} in {other.file} is {other.dtype}."
        raise Refused(cause, SAME_MODEL)
    corners = [(*(0 for _ in before), start, *(0 for _ in after)) for start in starts]
    return assembled((*before, starts[-1], *after), list(zip(corners, arrays, strict=False)))


def in_file(place: Place, file: str, name: str, dtype: str, shape: Shape, locate: Locate) -> Array:
    def fetch(box: Box) -> "Tensor":
        from ..pickle.tensors import read_strided

        with place.stream(file) as stream:
            start, strides = locate(stream)
            stream.seek(start + DTYPE_BYTES[dtype] * sum(r.start * s for r, s in zip(box, strides, strict=True)))
            return read_strided(stream, dtype, tuple(map(len, box)), strides, place.name(file))

    return Array(name, place.require(file), dtype, shape, fetch)


def row_by_row(start: int, shape: Shape) -> Locate:
    return lambda stream: (start, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))))


def read_index(place: Place, file: str) -> PickleIndex:
    place.refuse_impostor(file)
    with place.stream(file) as stream:
        return PickleIndex(stream, place.name(file))


def pickled_arrays(place: Place, file: str, index: PickleIndex | None = None) -> dict[str, Array]:
    found = index or read_index(place, file)

    def locate(tensor: PickledTensor, stream: IO[bytes]) -> tuple[int, Shape]:
        return found.start(stream, tensor), tensor.strides

    return {name: in_file(place, file, name, t.dtype, t.shape, partial(locate, t)) for name, t in found.tensors.items()}
