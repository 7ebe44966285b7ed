"""Reads and writes a tensor's bytes at an offset in a file, without holding the interpreter's lock."""

import errno
import os

import torch
from torch import Tensor

TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def write_at(descriptor: int, tensor: Tensor, offset: int) -> None:
    content = _bytes_of(tensor.contiguous())
    while content:  # one call takes 2 GiB at most
        written = os.pwrite(descriptor, content, offset)
        content, offset = content[written:], offset + written


def read_at(descriptor: int, shape: tuple[int, ...], dtype: torch.dtype, offset: int) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    space = _bytes_of(tensor)
    while space:
        if not (read := os.preadv(descriptor, [space], offset)):
            raise OSError(errno.EIO, "it ends too early")
        space, offset = space[read:], offset + read
    return tensor
