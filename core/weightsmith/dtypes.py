"""The names and sizes of the types in safetensors files."""

from typing import Literal

DtypeName = Literal["float16", "bfloat16", "float32"]
DTYPE_CODES: dict[DtypeName, str] = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
DTYPE_BYTES = {"I64": 8, "F64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2}
DTYPE_BYTES |= dict.fromkeys(("F8_E4M3", "F8_E8M0", "I8", "U8", "BOOL"), 1)


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` it takes to hold `count`."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
