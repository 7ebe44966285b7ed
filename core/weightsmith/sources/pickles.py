"""Where the tensors of a PyTorch pickle lie. Nothing in it is imported or called, and torch is not needed.

`torch.load` would need torch for planning, the whole file for a plan on the Hub, and all of an older file in memory.
"""

import pickle
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import IO, Any

from ..errors import Refused, first_line
from ..targets.layout import DTYPE_BYTES

ENDINGS = (".bin", ".pt", ".pth", ".ckpt")
_STORAGES = {"Float": "F32", "Half": "F16", "BFloat16": "BF16", "Double": "F64", "Long": "I64", "Int": "I32"}
_STORAGES |= {"Char": "I8", "Byte": "U8", "Bool": "BOOL"}
_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")  # under which trainers save the weights
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_NAME_LENGTHS_AT = 26


@dataclass(frozen=True)
class PickledTensor:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage: str
    offset: int  # in elements, from the start of its storage

    @property
    def span(self) -> int:
        """The bytes from its first element to its last."""
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (reach + 1) * DTYPE_BYTES[self.dtype] if prod(self.shape) else 0


class _Inert(dict[Any, Any]):
    """Takes the place of every class and function that a pickle names, other than those that make tensors."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__()

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _Describer(pickle.Unpickler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__(stream, encoding="utf-8")
        self.storages: dict[str, int] = {}  # their sizes in bytes

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return _STORAGES.get(name.removesuffix("Storage"), name)
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return self._tensor
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return _Inert

    def persistent_load(self, description: Any) -> tuple[str, str]:
        _, dtype, key, _, count = description[:5]
        self.storages[str(key)] = count * DTYPE_BYTES.get(str(dtype), 0)
        return str(dtype), str(key)

    @staticmethod
    def _tensor(storage: tuple[str, str], offset: int, shape: Any, strides: Any, *_: Any) -> PickledTensor:
        return PickledTensor(storage[0], tuple(map(int, shape)), tuple(map(int, strides)), storage[1], int(offset))


class PickleIndex:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._starts: dict[str, int] = {}
        try:
            is_zip = stream.read(2) == b"PK"
            stream.seek(0)
            content, sizes = self._read_zip(stream) if is_zip else self._read_old(stream)
            self.tensors = dict(_weights(content))
            for key, tensor in ((key, t) for key, t in self.tensors.items() if t.dtype in DTYPE_BYTES):
                end = tensor.offset * DTYPE_BYTES[tensor.dtype] + tensor.span
                if min((tensor.offset, *tensor.shape, *tensor.strides)) < 0 or end > sizes[tensor.storage]:
                    raise ValueError(f"{key} reaches outside its data")
        except Refused:
            raise
        except Exception as error:  # a damaged pickle can fail in any way
            fix = "Download or copy it again; in a git clone, run 'git lfs pull'."
            raise Refused(f"{name} is not a whole PyTorch checkpoint ({first_line(error)}).", fix) from error
        if not self.tensors:
            raise Refused(f"{name} holds no state dict.", "Save the model's state_dict(), or use save_pretrained.")

    def start(self, stream: IO[bytes], tensor: PickledTensor) -> int:
        """Where in the file its first element is. A zip member's own header has to be read for that."""
        if tensor.storage not in self._starts:
            stream.seek(self._members[tensor.storage].header_offset + _ZIP_NAME_LENGTHS_AT)
            lengths: tuple[int, ...] = struct.unpack("<HH", stream.read(4))
            self._starts[tensor.storage] = stream.tell() + sum(lengths)
        return self._starts[tensor.storage] + tensor.offset * DTYPE_BYTES[tensor.dtype]

    def _read_zip(self, stream: IO[bytes]) -> tuple[object, Mapping[str, int]]:
        archive = zipfile.ZipFile(stream)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        self._members = {name.removeprefix("data/"): member for name, member in members.items()}
        if any(member.compress_type for name, member in members.items() if name.startswith("data/")):
            raise ValueError("its tensors are compressed, as torch.save never does")
        if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
            raise ValueError("it was saved on a big-endian machine")
        with archive.open(members["data.pkl"]) as description:
            return _Describer(description).load(), {key: member.file_size for key, member in self._members.items()}

    def _read_old(self, stream: IO[bytes]) -> tuple[object, Mapping[str, int]]:
        """The form before torch 1.6: five pickles, and then each storage after an 8-byte count."""
        if _Describer(stream).load() != _OLD_MAGIC:
            raise ValueError("it does not start as one")
        _version, _system = _Describer(stream).load(), _Describer(stream).load()
        describer = _Describer(stream)
        content, keys = describer.load(), _Describer(stream).load()
        position = stream.tell()
        for key in keys:
            self._starts[key] = position + 8
            position += 8 + describer.storages[key]
        if position > stream.seek(0, 2):
            raise ValueError("it is cut off")
        return content, describer.storages


def _weights(content: object) -> Iterator[tuple[str, PickledTensor]]:
    if not isinstance(content, dict):
        return
    inner = next((content[key] for key in _WRAPPERS if isinstance(content.get(key), dict)), content)
    yield from ((str(name), value) for name, value in inner.items() if isinstance(value, PickledTensor))
