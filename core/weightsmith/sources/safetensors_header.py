"""The header of a safetensors file, read from any stream, and checked against the file's size."""

from dataclasses import dataclass
from math import prod
from typing import IO, Annotated

from pydantic import Field, TypeAdapter, ValidationError
from pydantic_core import from_json

from .. import limits
from ..dtypes import DTYPE_BYTES
from ..errors import Problem, Refused
from ..files import GET_IT_AGAIN, impostor
from ..wording import size

_Count = Annotated[int, Field(ge=0, lt=2**63, strict=True)]
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class Stored:
    dtype: str
    shape: Annotated[tuple[_Count, ...], Field(max_length=32)]
    data_offsets: tuple[_Count, _Count]


_ENTRIES = TypeAdapter(dict[str, Stored])


def read_safetensors_header(stream: IO[bytes], file_size: int, name: str) -> dict[str, Stored]:
    start = stream.read(64)

    def refusal(why: str) -> Refused:
        problem = impostor(name, start) or Problem(f"{name} is not a whole safetensors file: {why}.", GET_IT_AGAIN)
        return Refused.because([problem])

    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if start[_LENGTH_BYTES : _LENGTH_BYTES + 1] != b"{":
        raise refusal("it does not start as one")
    if length > limits.HEADER_BYTES:
        raise refusal(f"its header claims {size(length)}, and the limit is {size(limits.HEADER_BYTES)}")
    if _LENGTH_BYTES + length > file_size:
        raise refusal("it is cut off within its header")
    stream.seek(_LENGTH_BYTES)
    try:
        described = from_json(stream.read(length))
        described.pop("__metadata__", None)
        entries = _ENTRIES.validate_python(described)
    except ValidationError as error:
        raise refusal(f"its header does not describe {error.errors()[0]['loc'][0]}") from error
    except ValueError as error:
        raise refusal("its header is not valid JSON") from error

    filled = 0
    for tensor, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        (first, last), width = entry.data_offsets, DTYPE_BYTES.get(entry.dtype)
        if first != filled or last < first or (width and last - first != width * prod(entry.shape)):
            raise refusal(f"the data of {tensor} is not where its header says")
        filled = last
    if (expected := _LENGTH_BYTES + length + filled) != file_size:
        raise refusal(f"it has {file_size:,} bytes, and its header describes {expected:,}")
    return entries
