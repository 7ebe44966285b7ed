"""Turns bytes into tensors. This is the one place where the readers of pickles and other containers need torch."""

import errno
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from ...compute.tensor_io import TORCH_DTYPES
from .index import PickleIndex, span


def read_strided(stream: IO[bytes], dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], file: str) -> Tensor:
    """The tensor that starts at the stream's position."""
    raw = torch.empty(span(dtype, shape, strides), dtype=torch.uint8)
    if stream.readinto(raw.numpy().data) != len(raw):  # type: ignore[attr-defined]
        raise OSError(errno.EIO, "it ends within a tensor", file)
    return raw.view(TORCH_DTYPES[dtype]).as_strided(shape, strides).contiguous()


def from_bytes(content: memoryview, dtype: str, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(content, dtype=TORCH_DTYPES[dtype]).view(shape)


class PickleFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as stream:
            self._index = PickleIndex(stream, str(path))

    def get_tensor(self, name: str) -> Tensor:
        tensor = self._index.tensors[name]
        with self._path.open("rb") as stream:
            stream.seek(self._index.start(stream, tensor))
            return read_strided(stream, tensor.dtype, tensor.shape, tensor.strides, str(self._path))
