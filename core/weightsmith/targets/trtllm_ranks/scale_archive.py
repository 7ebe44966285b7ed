"""FP8 scales that an earlier calibration left in a NumPy archive, under TensorRT-LLM's names."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from pathlib import Path

from ...architecture import Architecture, Block, Key, Module
from ...errors import Problem, Refused, first_line
from ...files import unreadable
from ...formats.spec import Content
from ...models.declared.rank_form import rank_form
from ...wording import listed
from ..layout import Layout
from .names import QKV, rank_name

_SUFFIXES: dict[Content, str] = {"input_scale": "activation_scaling_factor", "scale": "weights_scaling_factor"}
_CACHE = "attention:kv_cache_scaling_factor"
_PARTS = {"query": "q", "key": "k", "value": "v", "key_value": "kv", "qkv": "qkv"}
_LARGEST_MEMBER = 1024  # bytes; such an archive may hold whole weights too


@dataclass(frozen=True)
class GivenScales:
    path: Path
    values: dict[str, float]
    architecture: Architecture

    @classmethod
    def read(cls, path: Path, architecture: Architecture) -> "GivenScales":
        import numpy

        try:
            with zipfile.ZipFile(path) as archive:
                small = (member for member in archive.infolist() if member.file_size <= _LARGEST_MEMBER)
                arrays = {
                    member.filename.removesuffix(".npy"): numpy.lib.format.read_array(archive.open(member))
                    for member in small
                    if member.filename.endswith("_scaling_factor.npy")
                }
            return cls(path, {name: float(a.item()) for name, a in arrays.items() if a.size == 1}, architecture)
        except OSError as error:
            raise unreadable(path, error) from error
        except Exception as error:  # a damaged archive can fail in any way
            raise Refused(f"{path} is not a NumPy archive ({first_line(error)}).", "Give the .npz file.") from error

    def of(self, block: Block, key: Key, content: Content) -> float:
        return max(self.values[name] for name in self._names(block, block.module(key), content))

    def of_cache(self, block: Block) -> float:
        return self.values.get(f"_np:layers:{block.layer}:{_CACHE}", 1.0)

    @property
    def has_cache(self) -> bool:
        return all(f"_np:layers:{index}:{_CACHE}" in self.values for index in range(self.architecture.layers))

    def problems(self, layout: Layout) -> Iterator[Problem]:
        needed = [
            name
            for stored in layout.blocks
            for key, scheme in stored.schemes.items()
            for content in (_SUFFIXES if scheme.static_inputs else ())
            for name in self._names(stored.block, stored.block.module(key), content)
        ]
        fix = "Give the scales that were made for this model, or drop --scales to calibrate."
        if absent := [name for name in needed if name not in self.values]:
            yield Problem(f"{self.path} lacks {listed(absent, 'and', most=2)}.", fix)
        elif any(name.startswith(f"_np:layers:{self.architecture.layers}:") for name in self.values):
            yield Problem(f"{self.path} has scales for more than the model's {self.architecture.layers} layers.", fix)
        if wrong := [name for name, value in self.values.items() if not 0 < value < inf]:
            yield Problem(f"In {self.path}, {listed(wrong, 'and', most=2)} is not a number above zero.", fix)

    def _names(self, block: Block, module: Module, content: Content) -> list[str]:
        name = rank_name(rank_form(self.architecture), module)
        start = f"_np:layers:{block.layer}:{name.replace('.', ':')}"
        if name != QKV or f"{start}:{_SUFFIXES[content]}" in self.values:
            return [f"{start}:{_SUFFIXES[content]}"]
        return [f"{start}:{part}:{_SUFFIXES[content]}" for part in _PARTS[module.role]]
