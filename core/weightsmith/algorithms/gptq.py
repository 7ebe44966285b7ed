"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), after AWQ-style scaling and clipping.

Linears that read one input share one Hessian [in, in]. The columns are quantized in act-order, but with static groups,
so the checkpoint needs no `g_idx`. Each layer is calibrated on the float model's activations.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..architecture import InputGroup, Key
from ..dtypes import ceil_div
from ..formats.methods import GPTQ_WEIGHTS_AT_ONCE
from ..formats.quantize import ModuleTensors, joined_rows
from .calibration_pass import LayerStats, StatsRequest
from .expert_batches import ExpertInputs, ExpertSolver
from .folding import Smoother
from .hessian import DampedHessian
from .rtn import GroupJob, RoundToNearest, stored_beside
from .smoothing import balancing_scale, search_pre_quant_scale


class GPTQ(RoundToNearest):
    @cached_property
    def needs(self) -> StatsRequest:
        routes = any(self.is_routed(key) and self.applies_to(group) for group in self.schemes for key in group.linears)
        return replace(super().needs, routing=routes)

    def needs_hessian(self, group: InputGroup) -> bool:
        return self.applies_to(group) and not self.is_one_experts(group)

    def is_routed(self, key: Key) -> bool:
        return self.layout.block.module(key).is_routed and key in self.layout.schemes

    def is_one_experts(self, group: InputGroup) -> bool:
        return len(group.linears) == 1 and self.is_routed(group.linears[0])

    def pre_quant_scale(self, job: GroupJob, smoother: Smoother) -> Tensor | None:
        if not (job.inputs and self.applies_to(job.group)):
            return None
        if self.is_one_experts(job.group) and job.scheme.weights.element != "int8":  # too many to search for each
            found = balancing_scale(job.weights, job.keys, job.inputs.hessian_diag)
        else:
            found = search_pre_quant_scale(
                job.scheme, job.weights, job.keys, job.inputs, smoother.feasible, self.recipe.alpha
            )
        if self.least_input_scale(job.scheme):  # only the factors' ratios matter, so lift the input above that floor
            found = found / (job.inputs.amax * found).amax().clamp(1e-2, 1)
        return self.job.processes.broadcast(found)

    def quantize_groups(self, jobs: list[GroupJob], stats: LayerStats) -> None:
        dense, routed = self.split_off_experts(jobs)
        super().quantize_groups(dense, stats)
        if routed:
            first = next(job for job in routed if not self.is_one_experts(job.group))
            assert stats.routing and first.inputs
            shared = first.inputs.hessian(torch.arange(len(first.pre_quant_scale), device=self.device))
            shared = shared.mul_(first.pre_quant_scale).mul_(first.pre_quant_scale[:, None])
            self.quantize_experts(routed, ExpertInputs(stats.routing, shared))

    def split_off_experts(self, jobs: list[GroupJob]) -> tuple[list[GroupJob], list[GroupJob]]:
        """The jobs without the routed experts that this method solves, and the jobs of those."""
        dense, routed = [], []
        for job in jobs:
            own = tuple(keys for keys in job.fused if self.is_routed(keys[0]) and self.applies_to(job.group))
            routed += [replace(job, fused=own)] if own else []
            if len(own) < len(job.fused):
                dense.append(
                    replace(job, fused=tuple(keys for keys in job.fused if not self.is_routed(keys[0]))) if own else job
                )
        return dense, routed

    def quantize_experts(self, jobs: list[GroupJob], inputs: ExpertInputs) -> None:
        for job, results in ExpertSolver(self, jobs, inputs).solved():
            self.store(job, results)

    def round(self, job: GroupJob) -> Iterable[ModuleTensors]:
        if not (job.inputs and self.applies_to(job.group)):
            yield from super().round(job)
            return
        hessian = DampedHessian.observed(job.scheme, job.inputs, job.pre_quant_scale, self.job.processes)
        for keys in job.fused:
            yield from list(self._solved(hessian, job, keys))

    def _solved(self, hessian: DampedHessian, job: GroupJob, keys: tuple[Key, ...]) -> Iterator[ModuleTensors]:
        """Small linears are solved together, since each column takes time however few its rows. Large ones are cut."""
        weights, amaxes = [job.weights.tensors[key]["weight"] for key in keys], self.weight_amax(job, keys)
        most = GPTQ_WEIGHTS_AT_ONCE[self.device.type]
        if sum(weight.numel() for weight in weights) <= most:
            yield from hessian.quantize([job.weights.rows(key) for key in keys], amaxes)
            return
        for key, weight, amax in zip(keys, weights, amaxes, strict=True):
            pieces = job.weights.pieces(key, ceil_div(len(weight), ceil_div(weight.numel(), most)))
            yield joined_rows([stored_beside(weight, hessian.quantize([rows], [amax])[0]) for rows in pieces])
