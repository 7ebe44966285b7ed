"""Megatron's distributed checkpoints, in which each tensor has its whole shape and is stored in pieces."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from math import prod
from typing import IO, Any

from ....dtypes import DTYPE_BYTES, ceil_div
from ....errors import Refused
from ...pickle.index import PickleIndex, parsing, type_code
from ...pickle.unpickling import LARGEST_PICKLE, Call, entries, text, unpickle, whole_numbers
from ...streams import window
from ..arrays import Array, Shape, assembled, in_file, row_by_row
from ..place import Place
from ..settings import read_settings

_ZARR_TYPES = {"bfloat16": "BF16", "<V2": "BF16", "|V2": "BF16", "<f2": "F16", "<f4": "F32", "<f8": "F64"}
_INDEX = ".metadata"
Wanted = Callable[[str], bool]


def distributed_arrays(place: Place, wanted: Wanted) -> tuple[str, dict[str, Array]]:
    """Returns the backend's name and the `wanted` tensors. The other tensors are not examined."""
    usual = "torch_dist" if _INDEX in place.files else "zarr"
    stated = "metadata.json" in place.files
    backend = read_settings(place, "metadata.json").text("sharded_backend", usual) if stated else usual
    if backend == "torch_dist":
        with parsing(place.name(_INDEX), "index of a distributed checkpoint"):
            return backend, dict(_torch_arrays(place, wanted))
    if backend == "zarr":
        return backend, {name: _zarr_array(place.inside(name), name) for name in place.folders if wanted(name)}
    cause = f"{place.name('metadata.json')} has sharded_backend = {backend!r}."
    raise Refused(cause, "Save the checkpoint as torch_dist or zarr.")


def _zarr_array(place: Place, name: str) -> Array:
    facts = read_settings(place, ".zarray")
    facts.require("Megatron's Zarr", compressor=None, filters=None, order="C", dimension_separator=".")
    with parsing(place.name(), "Zarr array"):
        shape, chunk = whole_numbers(facts.items("shape")), whole_numbers(facts.items("chunks"))
        if (dtype := _ZARR_TYPES.get(facts.text("dtype", ""))) is None:
            raise ValueError(f"its type {facts.text('dtype', '')} is not a float")
        counts = [ceil_div(size, step) for size, step in zip(shape, chunk, strict=True)]
        if not 0 < prod(counts) < len(place.files):
            raise ValueError(f"it needs {prod(counts)} chunks")
        pieces = []
        for index in product(*map(range, counts)):
            file = ".".join(map(str, index)) or "0"
            if place.size(file) != prod(chunk) * DTYPE_BYTES[dtype]:
                raise ValueError(f"its chunk {file} has the wrong length")
            corner = tuple(number * step for number, step in zip(index, chunk, strict=True))
            pieces.append((corner, in_file(place, file, name, dtype, chunk, row_by_row(0, chunk))))
        return assembled(shape, pieces)


def _torch_arrays(place: Place, wanted: Wanted) -> Iterator[tuple[str, Array]]:
    index = unpickle(io.BytesIO(place.read(_INDEX, LARGEST_PICKLE))).state
    stored = {
        (text(key.state["fqn"]), whole_numbers(key.state.get("offset") or ())): where.state
        for key, where in entries(index["storage_data"]).items()
    }
    for name, record in entries(index["state_dict_metadata"]).items():
        if wanted(text(name)) and text(record.name).endswith("TensorStorageMetadata"):
            yield name, _torch_array(place, name, record.state, stored)


def _torch_array(place: Place, name: str, facts: dict[str, Any], stored: dict[tuple[str, Shape], Any]) -> Array:
    properties: Call = facts["properties"]
    dtype = type_code(properties.state["dtype"] if isinstance(properties.state, dict) else properties.state[0])
    shape, pieces = whole_numbers(facts["size"]), {}
    for chunk in facts["chunks"]:
        corner, sizes = whole_numbers(chunk.state["offsets"]), whole_numbers(chunk.state["sizes"])
        if any(at + size > whole for at, size, whole in zip(corner, sizes, shape, strict=True)):
            raise ValueError(f"a piece of {name} lies outside it")
        if not prod(sizes):
            continue
        where = stored[name, corner]
        file, (start, length) = text(where["relative_path"]), whole_numbers([where["offset"], where["length"]])
        if where.get("transform_descriptors"):
            raise Refused(f"{place.name(file)} is compressed.", "Save the checkpoint without compression.")
        with parsing(place.name(file), "part of a distributed checkpoint"):
            if start + length > place.size(file) or length < prod(sizes):
                raise ValueError(f"it ends within {name}")
        locate = partial(_locate, place, file, start, length, dtype, sizes)
        pieces[corner] = in_file(place, file, name, dtype, sizes, locate)
    if not pieces or sum(prod(piece.shape) for piece in pieces.values()) != prod(shape):
        raise ValueError(f"the pieces of {name} do not fill it")
    return assembled(shape, list(pieces.items()))


def _locate(
    place: Place, file: str, start: int, length: int, dtype: str, shape: Shape, _: IO[bytes]
) -> tuple[int, Shape]:
    """Finds the byte at which a piece's data starts, and its strides.

    Each piece is a whole `torch.save` of one tensor, perhaps without the axes that it is stacked along.
    """
    with window(place.stream(file), start, length) as stream:
        index = PickleIndex(stream, place.name(file))
        tensor = index.tensors[""]
        stacked = len(shape) - len(tensor.shape)
        if (tensor.dtype, (1,) * stacked + tensor.shape) != (dtype, shape):
            raise ValueError(f"a piece in {file} is not the one that the index describes")
        return start + index.start(stream, tensor), (0,) * stacked + tensor.strides
