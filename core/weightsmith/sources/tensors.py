"""Reads tensors one at a time. Nothing is memory-mapped, so what has been read and freed costs no memory."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from ..architecture import Block, Key, Module, WeightRef
from ..compute.placement import Placement
from ..compute.tensor_io import TORCH_DTYPES, read_at
from ..dtypes import DTYPE_BYTES
from ..events import ignore
from ..formats.quantize import BlockTensors
from ..models.meta_model import Lookup
from .hub.downloads import Downloads
from .model import Model
from .pickle.index import ENDINGS
from .pickle.tensors import PickleFile
from .safetensors_header import read_safetensors_header
from .source import ReadTensor, Source, StoredFile


class _SafetensorsFile:
    """Reads tensors from one file. The library's reader would hold the interpreter's lock, and read no part alone."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as stream:
            self._entries = read_safetensors_header(stream, path.stat().st_size, str(path))
            self._start = stream.tell()

    def get_tensor(self, name: str) -> Tensor:
        return self._read(name, self._entries[name].shape, 0)

    def get_slice(self, name: str, part: range) -> Tensor:
        """A stretch of a tensor's first axis."""
        entry = self._entries[name]
        skipped = part.start * prod(entry.shape[1:]) * DTYPE_BYTES[entry.dtype]
        return self._read(name, (len(part), *entry.shape[1:]), skipped)

    def _read(self, name: str, shape: tuple[int, ...], skipped: int) -> Tensor:
        entry = self._entries[name]
        with self._path.open("rb", buffering=0) as stream:
            try:
                offset = self._start + entry.data_offsets[0] + skipped
                return read_at(stream.fileno(), shape, TORCH_DTYPES[entry.dtype], offset)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(self._path)) from error


def _open(path: Path) -> PickleFile | _SafetensorsFile:
    return PickleFile(path) if path.suffix in ENDINGS else _SafetensorsFile(path)


def _read(file: PickleFile | _SafetensorsFile, name: str, part: range | None) -> Tensor:
    if part is None:
        return file.get_tensor(name)
    if isinstance(file, PickleFile):
        return file.get_tensor(name)[part.start : part.stop].clone()
    return file.get_slice(name, part)


class TensorFiles:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._files = {name: _open(path) for name, path in paths.items()}

    def read(self, file: str, name: str, part: range | None = None) -> Tensor:
        return _read(self._files[file], name, part)


@dataclass(frozen=True)
class Matrix:
    """A stored weight, of which only the rows that are asked for are read, if its file allows that."""

    name: str
    height: int
    rows: Callable[[range], Tensor]

    def look_up(self, ids: Tensor) -> Tensor:
        distinct, places = ids.unique(return_inverse=True)
        return torch.cat([self.rows(range(row, row + 1)) for row in distinct.tolist()])[places]


def referenced_rows(ref: WeightRef, stored: Tensor) -> Tensor:
    """The weight [out, in] or the bias that a reference means, from its stored tensor or its expert's part of that."""
    tensor = stored.T if ref.transposed else stored
    if ref.rows is not None:
        return tensor[ref.rows.start : ref.rows.stop : ref.rows.step].clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


class SourceWeights:
    """Reads a model's tensors by module, in their stored type, with every linear as [out, in]."""

    def __init__(self, model: Model, downloads: Downloads | None = None) -> None:
        self._model, self.downloads = model, downloads or Downloads({}, ignore)
        self._files: dict[StoredFile, PickleFile | _SafetensorsFile] = {}
        self._containers: dict[int, ReadTensor] = {}
        self._reading = threading.RLock()  # the next block is read by another thread
        self.base = SourceWeights(model.base, self.downloads) if model.base else None

    def read(
        self,
        block: Block,
        placement: Placement,
        modules: Iterable[Module] | None = None,
        dtype: torch.dtype | None = None,
    ) -> BlockTensors:
        """Reads a block's modules, or only these. A model that normalises its own weights would do so in `dtype`."""
        tensors: BlockTensors = {}
        for module in block.modules if modules is None else modules:
            first, *bias = (placement.place(module, self._referenced(ref)) for ref in block.weight_refs(module))
            if module.unit_rows:
                first = torch.nn.functional.normalize(first.to(dtype or torch.float32), eps=1e-7)
            tensors[module.key] = {"tensor" if module.kind == "tensor" else "weight": first}
            if bias:
                tensors[module.key]["bias"] = bias[0]
        return tensors

    def matrix(self, block: Block, module: Module) -> Matrix:
        """A module's weight, for reading a few rows at a time."""
        ref = block.weight_refs(module)[0]
        if ref == WeightRef(ref.tensor, ref.shape) and (read := self._slicer(ref.tensor)):
            source, name = self._model.stored_as(ref.tensor)
            return Matrix(ref.tensor, source.headers[name].shape[0], read)
        whole = self._referenced(ref)
        return Matrix(ref.tensor, len(whole), lambda rows: whole[rows.start : rows.stop])

    def embedding_parts(self, device: torch.device) -> tuple[BlockTensors, dict[Key, Lookup]]:
        """The arguments of `Runner.embed`: the embedding block's small tensors, and a lookup for each table."""
        block = self._model.architecture.embedding_block
        tables: dict[Key, Lookup] = {m.key: self.matrix(block, m).look_up for m in block.modules if m.kind == "table"}
        others = (module for module in block.modules if module.kind != "table")
        return self.read(block, Placement(device), others), tables

    def _referenced(self, ref: WeightRef) -> Tensor:
        """The weight [out, in] or the bias that a reference points to. Of stacked experts, only its own is read."""
        if ref.expert is None:
            tensor = self.tensor(ref.tensor)
        elif read := self._slicer(ref.tensor):
            tensor = read(range(ref.expert, ref.expert + 1))[0]
        else:
            tensor = self.tensor(ref.tensor)[ref.expert].clone()
        return referenced_rows(ref, tensor)

    def _slicer(self, usual_name: str) -> Callable[[range], Tensor] | None:
        """A function that reads a stretch of a tensor's first axis, if the tensor's file allows that."""
        source, name = self._model.stored_as(usual_name)
        return partial(self._part, source, name) if source.reads_parts(name) else None

    def tensor(self, usual_name: str) -> Tensor:
        with self._reading:
            return self._part(*self._model.stored_as(usual_name), None)

    def _part(self, source: Source, name: str, part: range | None) -> Tensor:
        """A stretch of a tensor's first axis, or with None all of it. It waits only for the files that it needs."""
        if part is not None and not source.reads_parts(name):
            return self._part(source, name, None)[part.start : part.stop].clone()
        if source.derivation:
            return source.derivation.read(name, part, self._part)
        if source.open is None:
            return _read(self._file(source, name), source.headers[name].stored_name or name, part)
        with self._reading:
            if id(source) not in self._containers:
                for file in source.stored_files:
                    self.downloads.path(file)
                self._containers[id(source)] = source.open()
            return self._containers[id(source)](name)

    def _file(self, source: Source, name: str) -> PickleFile | _SafetensorsFile:
        (file,) = source.files_of(name)
        path = self.downloads.path(file)
        with self._reading:
            if file not in self._files:
                self._files[file] = _open(path)
            return self._files[file]
