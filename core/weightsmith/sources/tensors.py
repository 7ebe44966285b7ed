"""Reads tensors one at a time. Nothing is memory-mapped, so what has been read and freed costs no memory."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..architecture import Block, Module
from ..targets.codec import BlockTensors
from .model import Model


class TensorFiles:
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._files = {name: safe_open(path, framework="pt", backend="pread") for name, path in paths.items()}

    def read(self, file: str, name: str) -> Tensor:
        tensor: Tensor = self._files[file].get_tensor(name)
        return tensor


class SourceWeights:
    """A model's tensors by role, in their stored type, with every linear as [out, in]."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._files = TensorFiles({file: model.repository.fetch(file) for file in model.weight_files})

    def read(self, block: Block, device: torch.device, modules: Iterable[Module] | None = None) -> BlockTensors:
        tensors: BlockTensors = {}
        for module in block.modules if modules is None else modules:
            weight = self._read(self._model.source_name(block, module, "weight")).to(device)
            tensors[module.role] = {"weight": weight.T.contiguous() if module.transposed else weight}
            if module.bias:
                tensors[module.role]["bias"] = self._read(self._model.source_name(block, module, "bias")).to(device)
        return tensors

    def _read(self, name: str | None) -> Tensor:
        assert name, "the plan has found every tensor"
        return self._files.read(self._model.headers[name].file, name)
