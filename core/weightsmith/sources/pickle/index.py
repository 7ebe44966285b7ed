"""Where the tensors of a PyTorch pickle lie. Nothing in it is imported or called, and torch is not needed.

`torch.load` would need torch for planning, the whole file for a plan on the Hub, and all of an older file in memory.
"""

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import IO

from ...dtypes import DTYPE_BYTES
from ...errors import Failed, Refused, WeightsmithError, first_line
from ...files import GET_IT_AGAIN
from .unpickling import Call, entries, text, unpickle, whole_numbers

ENDINGS = (".bin", ".pt", ".pth", ".ckpt")
# As torch, NumPy and tensorstore name them.
TYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64", "float8_e4m3fn": "F8_E4M3"}
TYPE_CODES |= {"int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8", "bool": "BOOL"}
_STORAGES = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Double": "F64", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Char": "I8", "Byte": "U8", "Bool": "BOOL", "Untyped": "U8"}
_ELEMENT_BYTES = DTYPE_BYTES | {"Short": 2, "ComplexFloat": 8, "ComplexDouble": 16}
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")  # under which trainers save the weights
_WRAPPED_NAMES = ("module.", "_orig_mod.")  # what DistributedDataParallel and torch.compile put before every name
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_NAME_LENGTHS_AT = 26


@contextmanager
def parsing(name: str, kind: str) -> Iterator[None]:
    """Turns any error in parsing a file into a refusal, since a damaged file can make a parser fail in any way."""
    try:
        yield
    except WeightsmithError:
        raise
    except Exception as error:
        raise Refused(f"{name} is not a whole {kind} ({first_line(error)[:200]}).", GET_IT_AGAIN) from error


@dataclass(frozen=True)
class PickledTensor:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: str
    offset: int  # in elements, from the start of its storage

    @property
    def span(self) -> int:
        return span(self.dtype, self.shape, self.strides)


def span(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The bytes from a tensor's first element to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (reach + 1) * DTYPE_BYTES[dtype] if prod(shape) else 0


class PickleIndex:
    """The tensors of one pickle, and where their bytes lie.

    `content` is all that the file holds, as plain data. A file that is one tensor has it under the empty name.
    """

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._name = name
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._starts: dict[str, int] = {}
        with parsing(name, "PyTorch checkpoint"):
            is_zip = stream.read(2) == b"PK"
            stream.seek(0)
            self.content, sizes = self._read_zip(stream) if is_zip else self._read_old(stream)
            self.tensors = _weights(self.content)
            for key, tensor in ((key, t) for key, t in self.tensors.items() if t.dtype in DTYPE_BYTES):
                if tensor.offset * DTYPE_BYTES[tensor.dtype] + tensor.span > sizes[tensor.storage]:
                    raise ValueError(f"{key} reaches outside its data")
        if not self.tensors:
            raise Refused(f"{name} holds no state dict.", "Save the model's state_dict(), or use save_pretrained.")

    def start(self, stream: IO[bytes], tensor: PickledTensor) -> int:
        """The file offset of a tensor's first element. Finding it takes a read of the ZIP member's own header."""
        if tensor.storage not in self._starts:
            stream.seek(self._members[tensor.storage].header_offset)
            header = stream.read(_ZIP_NAME_LENGTHS_AT + 4)
            if not header.startswith(b"PK\3\4") or len(header) < _ZIP_NAME_LENGTHS_AT + 4:
                raise Failed(f"{self._name} is damaged: a tensor is not where its index says.", GET_IT_AGAIN)
            lengths: tuple[int, ...] = struct.unpack_from("<HH", header, _ZIP_NAME_LENGTHS_AT)
            self._starts[tensor.storage] = stream.tell() + sum(lengths)
        return self._starts[tensor.storage] + tensor.offset * DTYPE_BYTES[tensor.dtype]

    def _read_zip(self, stream: IO[bytes]) -> tuple[object, Mapping[str, int]]:
        archive, length = zipfile.ZipFile(stream), stream.seek(0, io.SEEK_END)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        self._members = {name.removeprefix("data/"): member for name, member in members.items()}
        if any(member.compress_type for name, member in members.items() if name.startswith("data/")):
            raise ValueError("its tensors are compressed, as torch.save never does")
        if any(not 0 <= member.header_offset <= length - member.file_size for member in members.values()):
            raise ValueError("it is cut off")
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        with archive.open(members["data.pkl"]) as description:
            buffered = io.BufferedReader(description)  # type: ignore[type-var]
            content = unpickle(buffered)
            buffered.read(1)  # at its end, the checksum is compared
        return content, {key: member.file_size for key, member in self._members.items()}

    def _read_old(self, stream: IO[bytes]) -> tuple[object, Mapping[str, int]]:
        """Reads the format of torch before 1.6: five pickles, and then each storage after an 8-byte count."""
        if unpickle(stream) != _OLD_MAGIC:
            raise ValueError("it does not start as one")
        _version, _system, content, keys = (unpickle(stream) for _ in range(4))
        sizes = {key: count * _ELEMENT_BYTES[dtype] for dtype, key, count in map(_storage, _storages_in(content))}
        position = stream.tell()
        for key in map(text, keys):
            self._starts[key] = position + 8
            position += 8 + sizes[key]
        if position > stream.seek(0, io.SEEK_END):
            raise ValueError("it is cut off")
        return content, {key: sizes[key] for key in self._starts}


def _storages_in(content: object) -> Iterator[Call]:
    waiting, seen = [content], set()
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Call):
            waiting += (value.arguments, value.state, value.items)
            if value.name is None:
                yield value
        elif isinstance(value, dict | list | tuple):
            waiting += [*value, *entries(value).values()]


def _storage(persistent: Call) -> tuple[str, str, int]:
    """Reads a storage's type, key and number of elements from its persistent id."""
    _, kind, key, _, count = persistent.arguments[:5]
    kind = text(kind).rpartition(".")[2].removesuffix("Storage")
    return _STORAGES.get(kind, kind), text(key), whole_numbers([count])[0]


def type_code(torch_name: object) -> str:
    name = text(torch_name).removeprefix("torch.")
    return TYPE_CODES.get(name, name)


def _tensor(value: object) -> PickledTensor | None:
    if not isinstance(value, Call) or not isinstance(value.name, str):
        return None
    if value.name.startswith("torch._utils._rebuild_parameter"):
        return _tensor(value.arguments[0])
    if value.name.startswith("torch._tensor._rebuild_from_type"):  # one with attributes of its own
        return _tensor(Call(value.arguments[0], value.arguments[2]))
    version = value.name.removeprefix("torch._utils._rebuild_tensor")
    if version not in ("", "_v2", "_v3"):
        return None
    storage, offset, shape, strides = value.arguments[:4]
    dtype, key, _ = _storage(storage)
    dtype = type_code(value.arguments[6]) if version == "_v3" else dtype
    return PickledTensor(dtype, whole_numbers(shape), whole_numbers(strides), key, whole_numbers([offset])[0])


def _weights(content: object) -> dict[str, PickledTensor]:
    if alone := _tensor(content):
        return {"": alone}
    outer = entries(content)
    inner = next(filter(None, (entries(outer.get(key)) for key in _WRAPPERS)), outer)
    found = {name: tensor for name, value in inner.items() if isinstance(name, str) and (tensor := _tensor(value))}
    for start in _WRAPPED_NAMES:
        if all(name.startswith(start) for name in found):
            found = {name.removeprefix(start): tensor for name, tensor in found.items()}
    return found
