"""GPTQ that is weighted by the Fisher information, and that corrects each linear for the errors before it.

It goes through a layer's linears in the order in which they run. For each group of them it:

1. forms the Hessian from the inputs of the model as it is quantized so far, with each token weighted by its effect on
   the loss (GuidedQuant: Kim et al. 2025, arXiv:2505.07004);
2. moves the weights, by least squares, towards what would give the float model's outputs from those inputs (GPTAQ: Li
   et al. 2025, arXiv:2504.02692; Qronos: Zhang et al. 2025, arXiv:2505.11695);
3. runs GPTQ along the columns, with the rows in chunks that make up for each other's errors (`output_hessian`).
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ..architecture import InputGroup, Key
from ..compute.transfer import upload
from ..formats.quantize import ModuleTensors, dequantize, fake_quantize
from ..formats.spec import BITS, QuantSpec
from ..models.linear import Linear
from .calibration_pass import LayerStats, StatsRequest
from .expert_batches import ExpertInputs
from .folding import Smoother
from .gptq import GPTQ
from .hessian import DampedHessian
from .observers import InputObserver, RoutingObserver
from .output_hessian import quantize_in_chunks
from .rtn import GroupJob, RoundToNearest
from .sensitivity import EXPERTS, Sensitivity
from .smoothing import balancing_scale
from .streams import Reached, Streams, TwoStreams

# The share of the least-squares correction that is applied, since all of it would overfit the samples; and the share
# of the residual stream's error that a linear which adds to that stream is asked to repair.
CORRECTION, STREAM_SHARE = 0.5, 0.5


class Fisher(GPTQ):
    @cached_property
    def needs(self) -> StatsRequest:
        """A head is quantized by plain GPTQ. In a layer the float pass gives only amaxes, and no Hessian."""
        return replace(super().needs, routing=False, streams=True) if self._is_layer else super().needs

    @property
    def _is_layer(self) -> bool:
        return self.layout.block.layer is not None

    def needs_hessian(self, group: InputGroup) -> bool:
        return not self._is_layer and super().needs_hessian(group)

    def applies_to(self, group: InputGroup) -> bool:
        return "gptq" in self.format_of(group).methods

    def pre_quant_scale(self, job: GroupJob, smoother: Smoother) -> Tensor | None:
        streams = job.stats.streams
        if streams and BITS[job.scheme.weights.element] == 4 and not self.is_one_experts(job.group):
            energy = streams.sensitivity.energy(self._watched(job))
            if energy is not None:
                return self.job.processes.broadcast(balancing_scale(job.weights, job.keys, energy))
        return super().pre_quant_scale(job, smoother)

    def quantize_groups(self, jobs: list[GroupJob], stats: LayerStats) -> None:
        if not stats.streams:
            super().quantize_groups(jobs, stats)
            return
        both, (dense, routed) = TwoStreams(stats.streams), self.split_off_experts(jobs)
        waiting = {self._watched(job)[0]: job for job in dense if not self.is_routed(job.keys[0])}
        for key in both.order:
            if job := waiting.pop(key, None):
                self.store(
                    job,
                    self._corrected(job, both, stats.streams)
                    if self.applies_to(job.group)
                    else RoundToNearest.round(self, job),
                )
                self._install(job, both)
            elif key == EXPERTS:
                plain = [job for job in dense if self.is_routed(job.keys[0])]
                for job in plain:
                    self.store(job, RoundToNearest.round(self, job))
                if routed:
                    self.quantize_experts(routed, self._expert_inputs(routed, both, stats.streams))
                for job in (*plain, *routed):
                    self._install(job, both)
        for job in waiting.values():  # those that the layer never calls
            self.store(job, RoundToNearest.round(self, job))
        both.finish()

    def _watched(self, job: GroupJob) -> list[Key]:
        """The keys under which the backward pass and the streams know a group's linears."""
        return [EXPERTS if self.is_routed(key) else key for key in job.keys]

    def _corrected(self, job: GroupJob, both: TwoStreams, streams: Streams) -> Iterator[ModuleTensors]:
        sensitivity, weights, processes = streams.sensitivity, job.weights, self.job.processes
        inputs, width = self._observer(job, streams), len(job.pre_quant_scale)
        # The cross term is [out, in] for a linear that may add to the residual stream, and otherwise [in, in].
        only = (
            weights.rows(job.keys[0])
            if len(job.keys) == 1 and weights.height(job.keys[0]) <= max(width, streams.floats.shape[-1])
            else None
        )
        cross = torch.zeros(width if only is None else len(only), width, device=self.device)
        for reached, served, roots in self._weighted(job, both, sensitivity):
            inputs.add(weighted := served * roots)
            missing = reached.exact * job.pre_quant_scale - served
            if only is not None:
                missing = missing @ only.T
                if reached.drift is not None:
                    missing.add_(reached.drift, alpha=STREAM_SHARE)
            cross.addmm_(missing.mul_(roots).T, weighted)
        inputs.merge(processes)
        processes.all_reduce(cross)
        hessian = DampedHessian.observed(job.scheme, inputs, torch.ones_like(job.pre_quant_scale), processes)
        change = hessian.solve(cross.mul_(CORRECTION / inputs.tokens))
        del inputs, cross
        for keys in job.fused:
            targets = (
                [only + change]
                if only is not None
                else [(rows := weights.rows(key)).addmm(rows, change) for key in keys]
            )
            blocks = [sensitivity.output_blocks(key, weights.row_factors.get(key)) for key in keys]
            yield from quantize_in_chunks(hessian, targets, self.weight_amax(job, keys), blocks)

    def _expert_inputs(self, jobs: list[GroupJob], both: TwoStreams, streams: Streams) -> ExpertInputs:
        job, sensitivity = next(job for job in jobs if not self.is_one_experts(job.group)), streams.sensitivity
        assert both.quantized.experts
        tokens, inputs = streams.floats.shape[0] * streams.floats.shape[1], self._observer(job, streams)
        routing, exact = (RoutingObserver(both.quantized.experts.activation, tokens, streams.offload) for _ in range(2))
        for reached, served, roots in self._weighted(job, both, sensitivity):
            inputs.add(served * roots)
            routing.add(reached.served, *reached.choices)
            exact.add(reached.exact, *reached.choices)
        inputs.merge(self.job.processes)
        shared = inputs.hessian(torch.arange(len(job.pre_quant_scale), device=self.device))
        weights, blocks = sensitivity.token_weights([EXPERTS]), sensitivity.output_blocks(EXPERTS)
        return ExpertInputs(routing, shared, exact.inputs, CORRECTION, weights, blocks)

    def _observer(self, job: GroupJob, streams: Streams) -> InputObserver:
        (expected,) = self.job.processes.total([streams.floats.shape[0] * streams.floats.shape[1]])
        return InputObserver(len(job.pre_quant_scale), self.device, expected, with_hessian=True)

    def _weighted(
        self, job: GroupJob, both: TwoStreams, sensitivity: Sensitivity
    ) -> Iterator[tuple[Reached, Tensor, Tensor]]:
        """For each batch: the inputs, those that the kernel would multiply, and the roots of the tokens' weights."""
        keys, scale = self._watched(job), self.static_input_scale(job)
        weights = sensitivity.token_weights(keys)
        for reached in both.inputs_of(keys[0]):
            served = _as_served(job.scheme.inputs, job.pre_quant_scale, scale, reached.served)
            yield (
                reached,
                served,
                torch.ones_like(served[:, :1]) if weights is None else weights[reached.tokens, None].sqrt(),
            )

    def _install(self, job: GroupJob, both: TwoStreams) -> None:
        """Gives the quantized layer this group's new weights, in the source's own scale."""
        spec, weights, scale = job.scheme.inputs, job.weights, self.static_input_scale(job)
        for key in () if job.scheme.at_load else job.keys:
            tensors, linear = weights.tensors[key], both.quantized.linears[key]
            real = dequantize(job.scheme, {name: upload(value, self.device) for name, value in tensors.items()})
            if key in weights.row_factors:
                real /= weights.row_factors[key][:, None]
            assert isinstance(linear, Linear)
            linear.replace_weight(real.to(tensors["weight"].device))
            linear.register_forward_pre_hook(partial(_before_linear, spec, job.pre_quant_scale, scale))


def _as_served(spec: QuantSpec | None, pre_quant_scale: Tensor, scale: Tensor | None, inputs: Tensor) -> Tensor:
    return fake_quantize(spec, inputs * pre_quant_scale, scale) if spec else inputs * pre_quant_scale


def _before_linear(
    spec: QuantSpec | None, pre_quant_scale: Tensor, scale: Tensor | None, linear: nn.Module, arguments: tuple[Tensor]
) -> Tensor:
    return _as_served(spec, pre_quant_scale, scale, arguments[0])
