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
from .gptq_columns import Columns, pick_rows, round_one_by_one

_COLUMNS_AT_A_TIME = {"cpu": 16, "cuda": 32}
RoundFew = Callable[[Columns, int, int], None]


def ldl_factor(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites Hessians [..., in, in] with U, and returns U and D's diagonal.

    H = U^T D U, where D is diagonal and U is unit upper triangular.
    """
    lower = hessian.mT  # the same symmetric matrix, in the order in which LAPACK works without a copy
    failure = torch.empty(hessian.shape[:-2], dtype=torch.int32, device=hessian.device)
    torch.linalg.cholesky_ex(lower, out=(lower, failure))
    # Asking whether it failed would make the host wait. NaN codes tell that later.
    roots = torch.where(failure[..., None] == 0, hessian.diagonal(0, -2, -1), torch.nan)
    return hessian.div_(roots[..., None]), roots.square()


def gptq_solve(
    scheme: QuantScheme,
    weight: Tensor,
    steps: Tensor,
    global_scale: Tensor | None,
    perm: Tensor,
    factor: Tensor,
    zero_points: Tensor | None = None,
) -> Tensor:
    """The codes of a weight [out, in], or of a batch [experts, out, in], for steps [..., out, groups] that are fixed.

    `factor` is the `ldl_factor` of the Hessian with its channels in the order `perm`, whose last is quantized first.
    """
    turned, groups = (
        weight.mT.clone(memory_format=torch.contiguous_format),
        perm // (weight.shape[-1] // steps.shape[-1]),
    )
    values, zeros = pick_rows(turned, perm), None if zero_points is None else zero_points.mT.contiguous()
    columns = Columns(scheme, values, turned.copy_(values), factor, steps.mT.contiguous(), groups, global_scale, zeros)
    few = _COLUMNS_AT_A_TIME[values.device.type]
    round_few = _kernel(values.device)[0] if values.device.type == "cuda" else round_one_by_one
    _round_stretch(columns, 0, weight.shape[-1], few, round_few)
    del columns, values
    return pick_rows(turned, perm.argsort()).mT


def _round_stretch(columns: Columns, start: int, stop: int, few: int, round_few: RoundFew) -> None:
    """Quantizes the later half of some columns, and then the earlier. That puts most arithmetic into large products."""
    if stop - start <= few:
        round_few(columns, start, stop)
        return
    middle = start + ceil_div(stop - start, 2 * few) * few
    _round_stretch(columns, middle, stop, few, round_few)
    targets, errors = columns.targets[..., start:middle, :], columns.values[..., middle:stop, :]
    (targets.addmm_ if targets.ndim == 2 else targets.baddbmm_)(
        columns.ldl_factor[..., start:middle, middle:stop], errors
    )
    _round_stretch(columns, start, middle, few, round_few)


def why_no_kernel(device: torch.device) -> str | None:
    return _kernel(device)[1]


@cache
def _kernel(device: torch.device) -> tuple[RoundFew, str | None]:
    """The Triton kernel if it compiles here and agrees with torch; otherwise the plain step, and the reason."""
    try:
        from .gptq_kernel import round_fused as fused

        formats = [format for format in FORMATS.values() if "gptq" in format.methods]
        schemes = {format.with_group(None, zero_point=zeros) for format in formats for zeros in (False, True)}
        expected, found = (torch.cat([_trial(way, s, device) for s in schemes]) for way in (round_one_by_one, fused))
        if (expected == found).float().mean() > 0.99:
            return fused, None
        return round_one_by_one, "it gave other codes than torch"
    except Exception as error:  # compilers and drivers fail in their own ways
        return round_one_by_one, first_line(error)


def _trial(round_few: RoundFew, scheme: QuantScheme, device: torch.device) -> Tensor:
    """The codes of two small experts."""
    count = _COLUMNS_AT_A_TIME["cuda"]
    values = torch.arange(2 * count * 100.0, device=device).view(2, count, -1).square().sin()
    factor, groups = values[..., :count].triu(1) / 5, torch.zeros(2, count, dtype=torch.long, device=device)
    steps = torch.full_like(values[:, :1], 1 / 7)
    zeros = None if scheme.weights.symmetric else (values[:, :1] * 3).round()
    round_few(
        columns := Columns(scheme, values, values.clone(), factor, steps, groups, steps[..., :1] / 64, zeros), 0, count
    )
    return columns.targets
