"""Holds the samples' hidden states between two layers: on the GPU, or else in host memory, or else in a file."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from .tensor_io import read_at, write_at
from .transfer import HOST, download, upload

_FLOAT32 = 4


@dataclass(frozen=True)
class OffloadPolicy:
    """Says how large a set of hidden states may be on the GPU and in host memory, and where a larger one goes."""

    memory: float = float("inf")  # in bytes
    folder: Path | None = None
    device: torch.device = HOST
    on_device: float = 0

    def keep(self, batches: Iterable[Tensor], count: int) -> "ActivationCache":
        """Stores batches that hold `count` samples in all. One leaves the GPU while the next is computed."""
        states, waiting = ActivationCache(self, count), None
        for batch in batches:
            if count * batch[0].numel() * _FLOAT32 <= self.on_device:
                states.append(upload(batch, self.device))
                continue
            arrived, waiting = waiting, download(batch)
            del batch
            if arrived:
                states.append(arrived())
        if waiting:
            states.append(waiting())
        return states


class ActivationCache:
    """Hidden states [samples, positions, hidden] in float32, which are appended and read a batch at a time."""

    def __init__(self, policy: OffloadPolicy, count: int) -> None:
        self._policy, self._filled = policy, 0
        self.shape: tuple[int, ...] = (count,)
        self._whole: Tensor | None = None
        self._descriptor: int | None = None

    def append(self, batch: Tensor) -> None:
        if not self._filled:
            self._allocate((self.shape[0], *batch.shape[1:]))
        if self._whole is not None:
            self._whole[self._filled : self._filled + len(batch)].copy_(batch)
        else:
            assert self._descriptor is not None
            write_at(self._descriptor, batch.float(), self._offset(self._filled))
        self._filled += len(batch)

    def batches(self, size: int) -> Iterator[Tensor]:
        for start in range(0, self.shape[0], size):
            stop = min(start + size, self.shape[0])
            if self._whole is not None:
                yield self._whole[start:stop]
            else:
                assert self._descriptor is not None
                yield read_at(self._descriptor, (stop - start, *self.shape[1:]), torch.float32, self._offset(start))

    def whole(self) -> Tensor:
        return next(self.batches(self.shape[0]))

    def _allocate(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        if prod(shape) * _FLOAT32 <= self._policy.on_device:
            self._whole = torch.empty(shape, device=self._policy.device)
        elif prod(shape) * _FLOAT32 <= self._policy.memory:
            self._whole = torch.empty(shape, pin_memory=self._policy.device.type == "cuda")
        else:
            file = tempfile.TemporaryFile(dir=self._policy.folder)  # noqa: SIM115 - it lives as long as the states
            weakref.finalize(self, file.close)
            self._descriptor = file.fileno()

    def _offset(self, sample: int) -> int:
        return sample * prod(self.shape[1:]) * _FLOAT32
