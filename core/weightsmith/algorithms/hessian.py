"""The damped Hessian of a linear's input, which quantizes weights with the GPTQ solver."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from ..compute.process_group import ProcessGroup
from ..formats.quantize import CODE_TYPE, ModuleTensors, steps
from ..formats.spec import QuantScheme
from .clipping import search_scales
from .gptq_columns import pick_rows
from .gptq_solver import gptq_solve, ldl_factor
from .observers import InputObserver

# Damping: H_ii becomes 1.2 H_ii + min(1, 3 in_features / tokens) median(diag H). GPTQ's usual damping is 1% of the
# mean. This is stronger, so that a small calibration set is not overfitted: the first term shrinks the correlations
# between channels, and the second stands for the text that the samples lack.
RELATIVE_DAMPING, PRIOR_TOKENS_PER_CHANNEL = 0.2, 3


class DampedHessian:
    """A Hessian [in, in], damped and factored once for all the linears that read that input.

    For a batch of experts it is [experts, in, in], and every other tensor has that axis in front too.
    """

    def __init__(
        self,
        scheme: QuantScheme,
        diagonal: Tensor,
        tokens: int | Tensor,
        in_order: Callable[[Tensor], Tensor],
        processes: ProcessGroup,
    ) -> None:
        """`in_order` gives a copy of the undamped Hessian with its channels in some order."""
        share = PRIOR_TOKENS_PER_CHANNEL * diagonal.shape[-1] / tokens
        prior = (share.clamp(max=1) if isinstance(share, Tensor) else min(1, share)) * _median(diagonal)
        self.scheme, self.processes = scheme, processes
        self._diagonal = (1 + RELATIVE_DAMPING) * diagonal + prior + 1e-12
        # Act-order: the solver starts at the end of `perm`, with the column whose input is largest.
        self._perm = perm = self._diagonal.argsort(dim=-1, descending=True, stable=True).flip(-1)
        hessian = in_order(perm)
        hessian.diagonal(0, -2, -1).copy_(self._diagonal.gather(-1, perm))
        self._factor, self._pivots = ldl_factor(hessian)

    @classmethod
    def observed(
        cls, scheme: QuantScheme, inputs: InputObserver, pre_quant_scale: Tensor, processes: ProcessGroup
    ) -> Self:
        """That of an observed input, once it is multiplied by the pre-quant scale."""

        def in_order(perm: Tensor) -> Tensor:
            return inputs.hessian(perm).mul_(pre_quant_scale[perm]).mul_(pre_quant_scale[perm, None])

        return cls(scheme, inputs.hessian_diag * pre_quant_scale.square(), inputs.tokens, in_order, processes)

    @classmethod
    def of_experts(cls, scheme: QuantScheme, hessians: Tensor, tokens: Tensor, processes: ProcessGroup) -> Self:
        """`tokens` [experts, 1] says how many tokens each Hessian is formed from."""

        def in_order(perm: Tensor) -> Tensor:
            return pick_rows(hessians, perm).gather(-1, perm[:, None].expand_as(hessians))

        return cls(scheme, hessians.diagonal(0, -2, -1), tokens, in_order, processes)

    def solve(self, rows: Tensor) -> Tensor:
        """The product of rows [count, in] and the inverse of the damped Hessian. A row that overflows is zero."""
        found = pick_rows(rows.mT.contiguous(), self._perm)
        found = torch.linalg.solve_triangular(self._factor.mT, found, upper=False, unitriangular=True)
        found = torch.linalg.solve_triangular(
            self._factor, found / self._pivots[..., None], upper=True, unitriangular=True
        )
        found = torch.where(found.isfinite().all(-2, keepdim=True), found, 0)
        return pick_rows(found.contiguous(), self._perm.argsort()).mT

    def quantize(self, weights: list[Tensor], amaxes: list[Tensor], *, is_fine: bool = False) -> list[ModuleTensors]:
        """The codes and scales of each weight [out, in]. Rows are independent, so the processes divide them.

        `is_fine` tries about twice as many scales for each group. It also weighs a column's error by what it costs once
        the later columns have made up for it, which is the pivot of the Hessian's factor and not its diagonal.
        """
        scheme, processes = self.scheme, self.processes
        if min(weight.shape[-2] for weight in weights) < processes.size:
            processes = ProcessGroup()
        importance = self._pivots.gather(-1, self._perm.argsort()) if is_fine else self._diagonal
        own = [weight[..., processes.share(weight.shape[-2]), :] for weight in weights]
        scales = [
            search_scales(scheme, weight, importance, amax, is_fine=is_fine)
            for weight, amax in zip(own, amaxes, strict=True)
        ]
        all_steps = torch.cat(
            [steps(scheme.weights, found["scale"], found.get("global_scale")) for found in scales], -2
        )
        zero_points = None if scheme.weights.symmetric else torch.cat([found["zero_point"] for found in scales], -2)
        stacked, global_scale = torch.cat(own, -2) if len(own) > 1 else own[0], scales[0].get("global_scale")
        codes = gptq_solve(scheme, stacked, all_steps, global_scale, self._perm, self._factor, zero_points)
        codes = codes.to(CODE_TYPE).contiguous()
        for found, part, weight in zip(scales, codes.split([one.shape[-2] for one in own], -2), weights, strict=True):
            rows = range(weight.shape[-2])
            counts = [len(rows[processes.share(len(rows), rank)]) for rank in range(processes.size)]
            found["weight"] = part
            for name in (name for name in found if name != "global_scale"):
                found[name] = processes.all_gather(found[name].movedim(-2, 0), counts).movedim(0, -2)
        return scales


def _median(values: Tensor) -> Tensor:
    """The lower median along the last axis. On a GPU, `median` with an axis has no deterministic kernel."""
    return values.sort(-1).values[..., (values.shape[-1] - 1) // 2, None]
