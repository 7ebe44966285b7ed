"""Reads and writes files of hidden states: one line of JSON, and then each set of states, a window at a time."""

import json
from collections.abc import Iterator, Mapping
from itertools import accumulate
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..files import sync
from .activations import ActivationCache, OffloadPolicy
from .tensor_io import read_at, write_at
from .transfer import download

FLOAT_MODEL = ""  # the name of the calibration samples' states in the float model
_FLOAT32 = 4


def write_states(path: Path, facts: Mapping[str, object], states: Mapping[str, ActivationCache]) -> None:
    """Replaces the file once the new one is whole and on the disk."""
    first, more = states.get(FLOAT_MODEL), {name: own for name, own in states.items() if name != FLOAT_MODEL}
    shapes = {"shape": first.shape if first else [0], "more_shapes": {name: own.shape for name, own in more.items()}}
    draft = path.with_suffix(".draft")
    offset = draft.write_bytes(json.dumps({**facts, **shapes}).encode() + b"\n")
    with draft.open("r+b") as stream:
        for window in (window for own in (first, *more.values()) if own for window in own.batches(1)):
            write_at(stream.fileno(), download(window)(), offset)
            offset += window.nbytes
    sync(draft)
    draft.replace(path)
    sync(path.parent)


class StateFile:
    """An existing file of hidden states. It raises `ValueError` if the file is not whole."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            self.facts: dict[str, Any] = json.loads(stream.readline())
            start = stream.tell()
        self._path, self._shapes = path, {FLOAT_MODEL: self.facts["shape"], **self.facts.get("more_shapes", {})}
        self._offsets = list(accumulate((prod(shape) * _FLOAT32 for shape in self._shapes.values()), initial=start))
        if path.stat().st_size != self._offsets[-1]:
            raise ValueError(f"{path} is not whole")

    def states(self, offload: OffloadPolicy) -> dict[str, ActivationCache]:
        with self._path.open("rb") as stream:
            return {
                name: offload.keep(_windows(stream.fileno(), shape, offset), shape[0])
                for (name, shape), offset in zip(self._shapes.items(), self._offsets, strict=False)
                if shape[0]
            }


def _windows(descriptor: int, shape: list[int], start: int) -> Iterator[Tensor]:
    count, *window = shape
    return (read_at(descriptor, (1, *window), torch.float32, start + n * prod(window) * _FLOAT32) for n in range(count))
