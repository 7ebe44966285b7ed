"""GPTQ (Frantar et al. 2022, arXiv:2210.17323), after AWQ-style scaling and clipping.

Linears that read one input share one Hessian [in, in]. The columns are quantized in act-order, but with static groups,
so the checkpoint needs no `g_idx`. Each layer is calibrated on the float model's activations.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..architecture import InputGroup, Key
from ..compute.process_group import ProcessGroup
from ..dtypes import ceil_div
from ..formats.methods import GPTQ_WEIGHTS_AT_ONCE
from ..formats.quantize import CODE_TYPE, ModuleTensors, joined_rows, steps
from ..formats.spec import QuantScheme
from .clipping import search_scales
from .folding import Smoother
from .gptq_solver import gptq_solve, ldl_factor
from .observers import InputObserver
from .rtn import GroupJob, RoundToNearest, stored_beside
from .smoothing import search_pre_quant_scale

# Damping: H_ii becomes 1.2 H_ii + min(1, 3 in_features / tokens) median(diag H). GPTQ's usual damping is 1% of the
# mean. This is stronger, so that a small calibration set is not overfitted: the first term shrinks the correlations
# between channels, and the second stands for the text that the samples lack.
RELATIVE_DAMPING, PRIOR_TOKENS_PER_CHANNEL = 0.2, 3


class GPTQ(RoundToNearest):
    def needs_hessian(self, group: InputGroup) -> bool:
        return self.applies_to(group)

    def pre_quant_scale(self, job: GroupJob, smoother: Smoother) -> Tensor | None:
        if not (job.inputs and self.applies_to(job.group)):
            return None
        found = search_pre_quant_scale(
            job.scheme, job.weights, job.keys, job.inputs, smoother.feasible, self.recipe.alpha
        )
        if self.least_input_scale(job.scheme):  # only the factors' ratios matter, so lift the input above that floor
            found = found / (job.inputs.amax * found).amax().clamp(1e-2, 1)
        return self.job.processes.broadcast(found)

    def round(self, job: GroupJob, pre_quant_scale: Tensor) -> Iterable[ModuleTensors]:
        if not (job.inputs and self.applies_to(job.group)):
            yield from super().round(job, pre_quant_scale)
            return
        hessian = DampedHessian(job.scheme, job.inputs, pre_quant_scale, self.job.processes)
        for keys in job.fused:
            yield from list(self._solved(hessian, job, keys))

    def _solved(self, hessian: "DampedHessian", job: GroupJob, keys: tuple[Key, ...]) -> Iterator[ModuleTensors]:
        """Small linears are solved together, since each column takes time however few its rows. Large ones are cut."""
        weights, amaxes = [job.weights.tensors[key]["weight"] for key in keys], self.weight_amax(job, keys)
        most = GPTQ_WEIGHTS_AT_ONCE[self.device.type]
        if sum(weight.numel() for weight in weights) <= most:
            yield from hessian.quantize([job.weights.rows(key) for key in keys], amaxes)
            return
        for key, weight, amax in zip(keys, weights, amaxes, strict=True):
            pieces = job.weights.pieces(key, ceil_div(len(weight), ceil_div(weight.numel(), most)))
            yield joined_rows([stored_beside(weight, hessian.quantize([rows], [amax])[0]) for rows in pieces])


class DampedHessian:
    """The Hessian of one smoothed input, damped and factored once for all the linears that read that input."""

    def __init__(
        self, scheme: QuantScheme, inputs: InputObserver, pre_quant_scale: Tensor, processes: ProcessGroup
    ) -> None:
        diagonal = inputs.hessian_diag * pre_quant_scale.square()
        prior = min(1, PRIOR_TOKENS_PER_CHANNEL * len(diagonal) / inputs.tokens) * diagonal.median()
        self._scheme, self._processes = scheme, processes
        self._diagonal = (1 + RELATIVE_DAMPING) * diagonal + prior + 1e-12
        # Act-order: the solver starts at the end of `perm`, with the column whose input is largest.
        self._perm = perm = self._diagonal.argsort(descending=True, stable=True).flip(0)
        hessian = inputs.hessian(perm).mul_(pre_quant_scale[perm]).mul_(pre_quant_scale[perm, None])
        hessian.diagonal().copy_(self._diagonal[perm])
        self._factor = ldl_factor(hessian)

    def quantize(self, weights: list[Tensor], amaxes: list[Tensor]) -> list[ModuleTensors]:
        """The codes and scales of each weight [out, in]. Rows are independent, so the processes divide them."""
        scheme, processes = self._scheme, self._processes
        own = [weight[processes.share(len(weight))] for weight in weights]
        scales = [search_scales(scheme, weight, self._diagonal, amax) for weight, amax in zip(own, amaxes, strict=True)]
        global_scale = scales[0].get("global_scale")
        all_steps = torch.cat([steps(scheme.weights, found["scale"], global_scale) for found in scales])
        stacked = torch.cat(own) if len(own) > 1 else own[0]
        zero_points = None if scheme.weights.symmetric else torch.cat([found["zero_point"] for found in scales])
        codes = gptq_solve(scheme, stacked, all_steps, global_scale, self._perm, self._factor, zero_points)
        codes = codes.to(CODE_TYPE).contiguous()
        for found, part, weight in zip(scales, codes.split(list(map(len, own))), weights, strict=True):
            counts = [len(weight[processes.share(len(weight), rank)]) for rank in range(processes.size)]
            found["weight"] = processes.all_gather(part, counts)
            found |= {
                name: processes.all_gather(found[name], counts) for name in ("scale", "zero_point") if name in found
            }
        return scales
