"""Holds a block's tensors while they are quantized, with the factors that smoothing puts on their rows and columns."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..architecture import Key
from ..compute.transfer import upload
from ..formats.quantize import BlockTensors, ModuleTensors, rows_at_a_time


class ScaledWeights:
    """The factors are applied only to the rows that are asked for, so the given tensors never change."""

    def __init__(self, tensors: BlockTensors, device: torch.device) -> None:
        self.tensors = {key: dict(module) for key, module in tensors.items()}
        self.device = device
        self.row_factors: dict[Key, Tensor] = {}
        self.column_divisors: dict[Key, Tensor] = {}
        self._applied: set[Key] = set()

    def height(self, key: Key) -> int:
        return len(self.tensors[key]["weight"])

    def rows(self, key: Key, rows: slice = slice(None)) -> Tensor:
        """Some smoothed rows of a weight, in float32 and on the device. They must not be changed in place."""
        weight = upload(self.tensors[key]["weight"][rows], self.device).float()
        if key in self.row_factors:
            weight = weight * self.row_factors[key][rows, None]
        return weight / self.column_divisors[key] if key in self.column_divisors else weight

    def pieces(self, key: Key, height: int | None = None, *, block_rows: int = 1) -> Iterator[Tensor]:
        """All smoothed rows of a weight, in pieces that cut no 2-D block of that height."""
        height = height or rows_at_a_time(self.tensors[key]["weight"], self.device, block_rows)
        return (self.rows(key, slice(start, start + height)) for start in range(0, self.height(key), height))

    def column_amax(self, key: Key) -> Tensor:
        return torch.stack([rows.abs().amax(0) for rows in self.pieces(key)]).amax(0)

    def amax(self, key: Key) -> Tensor:
        return torch.stack([extreme for rows in self.pieces(key) for extreme in rows.aminmax()]).abs().amax()

    def replace(self, key: Key, quantized: ModuleTensors) -> None:
        """Puts the codes and scales of a smoothed weight in its place."""
        self.tensors[key] |= quantized
        self._applied.add(key)

    def finished(self) -> BlockTensors:
        """The tensors, with the factors also applied to the weights that stay in floats."""
        for key in {*self.row_factors, *self.column_divisors} - self._applied:
            self.tensors[key]["weight"] = self.rows(key).to(self.tensors[key]["weight"].device)
        return self.tensors
