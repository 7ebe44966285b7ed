"""FP8 with the scales that `--scales` gives, in place of calibration."""

from functools import cached_property

import torch
from torch import Tensor

from ..architecture import Key
from ..formats.quantize import ModuleTensors
from ..formats.spec import LARGEST, QuantSpec
from ..targets.trtllm_ranks.scale_archive import GivenScales
from .calibration_pass import LayerStats, StatsRequest
from .interface import LayerJob
from .rtn import GroupJob, RoundToNearest


class WithGivenScales(RoundToNearest):
    def __init__(self, scales: GivenScales, job: LayerJob) -> None:
        super().__init__(job)
        self._scales = scales

    @cached_property
    def needs(self) -> StatsRequest:
        return StatsRequest()

    def own_weight_amax(self, job: GroupJob, key: Key) -> Tensor:
        return torch.tensor(self._scales.of(self.layout.block, key, "scale") * LARGEST["fp8"], device=self.device)

    def input_scale(self, job: GroupJob, spec: QuantSpec, pre_quant_scale: Tensor) -> Tensor:
        largest = max(self._scales.of(self.layout.block, key, "input_scale") for key in job.keys)
        return torch.tensor(largest, device=self.device)

    def cache_scales(self, spec: QuantSpec, stats: LayerStats, value_factors: Tensor | float) -> ModuleTensors:
        scale = torch.tensor(self._scales.of_cache(self.layout.block), device=self.device)
        return {"key_scale": scale, "value_scale": scale, "cache_scale": scale}
