"""The GPTQ solver: it quantizes a weight's columns in turn, and each makes up for the errors of those before it.

It gives the codes of the paper's update (Frantar et al. 2022, arXiv:2210.17323) in the LDL form of QuIP (Chee et al.
2023, arXiv:2307.13304), which takes one Cholesky factorization of the Hessian and no inverse.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ..dtypes import ceil_div
from ..errors import first_line
from ..formats.catalogue import FORMATS
from ..formats.spec import QuantScheme
from .gptq_columns import Columns, round_one_by_one

_COLUMNS_AT_A_TIME = {"cpu": 16, "cuda": 32}
RoundFew = Callable[[Columns, int, int], None]


def ldl_factor(hessian: Tensor) -> Tensor:
    """Overwrites a Hessian [in, in] with U, where H = U^T D U, D is diagonal and U is unit upper triangular."""
    lower = hessian.mT  # the same symmetric matrix, in the order in which LAPACK works without a copy
    torch.linalg.cholesky_ex(lower, out=(lower, failure := torch.empty((), dtype=torch.int32, device=hessian.device)))
    # Asking whether it failed would make the host wait. NaN codes tell that later.
    return hessian.div_(torch.where(failure == 0, hessian.diagonal(), torch.nan)[:, None])


def gptq_solve(
    scheme: QuantScheme,
    weight: Tensor,
    steps: Tensor,
    global_scale: Tensor | None,
    perm: Tensor,
    factor: Tensor,
    zero_points: Tensor | None = None,
) -> Tensor:
    """The codes of a weight [out, in], for steps [out, groups] that are already fixed.

    `factor` is the `ldl_factor` of the Hessian with its channels in the order `perm`, whose last is quantized first.
    """
    turned, groups = weight.T.clone(memory_format=torch.contiguous_format), perm // (weight.shape[1] // steps.shape[1])
    values = turned.index_select(0, perm)  # several times as fast as picking from the transposed view
    zeros = None if zero_points is None else zero_points.T.contiguous()
    columns = Columns(scheme, values, turned.copy_(values), factor, steps.T.contiguous(), groups, global_scale, zeros)
    few = _COLUMNS_AT_A_TIME[values.device.type]
    round_few = _kernel(values.device)[0] if values.device.type == "cuda" else round_one_by_one
    _round_stretch(columns, 0, len(values), few, round_few)
    return torch.index_select(columns.targets, 0, perm.argsort(), out=values).T


def _round_stretch(columns: Columns, start: int, stop: int, few: int, round_few: RoundFew) -> None:
    """Quantizes the later half of some columns, and then the earlier. That puts most arithmetic into large products."""
    if stop - start <= few:
        round_few(columns, start, stop)
        return
    middle = start + ceil_div(stop - start, 2 * few) * few
    _round_stretch(columns, middle, stop, few, round_few)
    columns.targets[start:middle].addmm_(columns.ldl_factor[start:middle, middle:stop], columns.values[middle:stop])
    _round_stretch(columns, start, middle, few, round_few)


def why_no_kernel(device: torch.device) -> str | None:
    return _kernel(device)[1]


@cache
def _kernel(device: torch.device) -> tuple[RoundFew, str | None]:
    """The Triton kernel if it compiles here and agrees with torch; otherwise the plain step, and the reason."""
    try:
        from .gptq_kernel import round_fused as fused

        schemes = [format.scheme for format in FORMATS.values() if format.scheme and "gptq" in format.methods]
        expected, found = (torch.cat([_trial(way, s, device) for s in schemes]) for way in (round_one_by_one, fused))
        if (expected == found).float().mean() > 0.99:
            return fused, None
        return round_one_by_one, "it gave other codes than torch"
    except Exception as error:  # compilers and drivers fail in their own ways
        return round_one_by_one, first_line(error)


def _trial(round_few: RoundFew, scheme: QuantScheme, device: torch.device) -> Tensor:
    count = _COLUMNS_AT_A_TIME["cuda"]
    values = torch.arange(count * 100.0, device=device).view(count, -1).square().sin()
    factor, groups = values[:, :count].triu(1) / 5, torch.zeros(count, dtype=torch.long, device=device)
    steps = torch.full_like(values[:1], 1 / 7)
    round_few(columns := Columns(scheme, values, values.clone(), factor, steps, groups, steps[0, 0] / 64), 0, count)
    return columns.targets
