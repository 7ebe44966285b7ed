"""What the layer loop asks of an algorithm, and what it gives one."""

from dataclasses import dataclass
from importlib import import_module
from typing import Protocol

from torch import Tensor

from ..architecture import Key
from ..compute.placement import Placement
from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..formats.methods import METHODS
from ..formats.quantize import BlockTensors
from ..targets.layout import BlockLayout, Request
from .calibration_pass import LayerStats, StatsRequest


@dataclass(frozen=True)
class LayerJob:
    """One block to quantize: the schemes that its layout asks for, the settings, and where to compute."""

    layout: BlockLayout
    request: Request
    placement: Placement
    processes: ProcessGroup = SINGLE_PROCESS


@dataclass(frozen=True)
class QuantizedLayer:
    """A block with codes and scales in place of its weights."""

    layout: BlockLayout
    tensors: BlockTensors
    error: float | None  # as in a `LayerError` event; None if nothing was quantized
    # What smoothing did to each weight before it was quantized.
    row_factors: dict[Key, Tensor]
    column_divisors: dict[Key, Tensor]


class Algorithm(Protocol):
    """Quantizes one block. The class that a row of `METHODS` names is built with a `LayerJob` for each block."""

    @property
    def needs(self) -> StatsRequest:
        """The statistics that the calibration samples have to give."""

    def quantize(self, tensors: BlockTensors, stats: LayerStats) -> QuantizedLayer:
        """Quantizes the block's float tensors. It changes neither argument, so several algorithms can share them."""


def algorithm_for(job: LayerJob) -> Algorithm:
    """The algorithm of the recipe's method, or round-to-nearest for a recipe that needs none."""
    method = job.request.recipe.method
    file, _, name = (METHODS[method].algorithm if method else "rtn.RoundToNearest").rpartition(".")
    algorithm: Algorithm = getattr(import_module(f"{__package__}.{file}"), name)(job)
    return algorithm
