"""Finds the stacks of experts that are stored quantized: gpt-oss's MXFP4, and FP8 with a grid of scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...dtypes import ceil_div
from ..repository import TensorHeader
from .marks import MX_GROUP, Marks, Unreadable

_EXPONENT_TYPES = ("U8", "F8_E8M0")
_SCALE_TYPES = (*_EXPONENT_TYPES, "F32", "BF16", "F16")


@dataclass(frozen=True)
class StoredStack:
    """A quantized stack of experts' matrices, by the names of its two tensors."""

    codes: str
    scales: str
    shape: tuple[int, ...]  # of the floats, as transformers holds them
    block: tuple[int, int]  # the rows and columns of an expert's codes that one scale covers
    is_mxfp4: bool = False  # then the codes are [experts, out, groups, 16 bytes], and the floats [experts, in, out]


def is_mxfp4_stack(name: str, header: TensorHeader) -> bool:
    return name.endswith("_blocks") and header.dtype == "U8" and len(header.shape) == 4


def find_stacks(stored: Mapping[str, TensorHeader], marks: Marks) -> Iterator[tuple[str, StoredStack]]:
    """Each stack, with the name of its floats. Raises `Unreadable`."""
    for name, header in stored.items():
        if is_mxfp4_stack(name, header):
            yield name.removesuffix("_blocks"), _mxfp4_stack(name, stored)
        elif header.dtype == "F8_E4M3" and len(header.shape) == 3 and f"{name}_scale_inv" in stored:
            yield name, _fp8_stack(name, stored, marks.weight_block)


def _mxfp4_stack(codes: str, stored: Mapping[str, TensorHeader]) -> StoredStack:
    scales = f"{codes.removesuffix('_blocks')}_scales"
    experts, rows, groups, group_bytes = stored[codes].shape
    if 2 * group_bytes != MX_GROUP:
        raise Unreadable(f"{codes} in groups of {2 * group_bytes}, and MXFP4's are of {MX_GROUP}")
    if scales not in stored:
        raise Unreadable(f"no scales for {codes}")
    if stored[scales].shape != (experts, rows, groups) or stored[scales].dtype not in _EXPONENT_TYPES:
        raise _misfit(scales, stored[scales])
    return StoredStack(codes, scales, (experts, groups * MX_GROUP, rows), (1, MX_GROUP), is_mxfp4=True)


def _fp8_stack(codes: str, stored: Mapping[str, TensorHeader], declared: tuple[int, int] | None) -> StoredStack:
    scales = f"{codes}_scale_inv"
    (experts, rows, columns), header = stored[codes].shape, stored[scales]
    grid = (*header.shape, 1, 1) if len(header.shape) == 1 else header.shape
    for height, width in filter(None, (declared, (rows, columns), (1, columns), (rows, 1))):
        fits = height and width and grid == (experts, ceil_div(rows, height), ceil_div(columns, width))
        if fits and header.dtype in _SCALE_TYPES:
            return StoredStack(codes, scales, (experts, rows, columns), (height, width))
    raise _misfit(scales, header)


def _misfit(name: str, header: TensorHeader) -> Unreadable:
    return Unreadable(f"{name} as {header.dtype} {list(header.shape)}, which does not fit")
