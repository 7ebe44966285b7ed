"""Searches each group's scale, as AWQ's clipping does (Lin et al. 2023, arXiv:2306.00978).

A smaller scale clips a group's largest weights, and rounds the others more finely. Each candidate is scored by its
squared error, with each column weighted by the Hessian's diagonal.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats.quantize import (
    ModuleTensors,
    as_multiplied,
    asymmetric_scales,
    in_groups,
    joined_rows,
    nearest,
    rows_at_a_time,
    steps,
    storable,
    weight_scales,
)
from ..formats.spec import Element, QuantScheme, QuantSpec

# These multiply the scale that clips nothing. FP4's grid is finest near zero, so there a larger one can be better.
_SCALE_FACTORS: dict[Element, tuple[float, ...]] = {
    "int4": (0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6),
    "fp4": (0.8, 0.9, 1.1, 1.2, 1.35, 1.5, 1.65),
}
_POWER_OF_TWO_FACTORS = (0.5,)
_FINE_FACTORS = tuple(0.74 + 0.02 * step for step in range(17))  # of the INT4 scale that also uses the code -8
# With zero points, these multiply the lowest and the highest weight of a group.
_END_FACTORS = (
    (0.95, 0.95),
    (1, 0.88),
    (0.88, 1),
    (0.9, 0.9),
    (0.95, 0.78),
    (0.78, 0.95),
    (0.84, 0.84),
    (0.75, 0.75),
    (0.9, 0.65),
    (0.65, 0.9),
)
_FP4_GLOBAL_HEADROOM = 1.5  # so that those larger scales still fit into FP8


def search_scales(
    scheme: QuantScheme, weight: Tensor, hessian_diag: Tensor, amax: Tensor, *, is_fine: bool
) -> ModuleTensors:
    """The best scales [out, groups] for a weight [out, in]. `amax` sets a scale that covers the whole tensor.

    A batch of experts has one more axis in front of all three, and its `amax` is [experts, 1, 1].
    """
    rows = rows_at_a_time(weight)
    if weight.ndim == 2:
        return joined_rows([_searched(scheme, piece, hessian_diag, amax, is_fine) for piece in weight.split(rows)])
    experts, parts = max(1, rows // weight.shape[1]), []
    for some, diagonals, amaxes in zip(
        *(tensor.split(experts) for tensor in (weight, hessian_diag, amax)), strict=True
    ):
        found = [_searched(scheme, piece, diagonals[:, None], amaxes, is_fine) for piece in some.split(rows, 1)]
        parts.append(
            {
                name: value if name == "global_scale" else torch.cat([one[name] for one in found], 1)
                for name, value in found[0].items()
            }
        )
    return joined_rows(parts)


def _searched(scheme: QuantScheme, weight: Tensor, hessian_diag: Tensor, amax: Tensor, is_fine: bool) -> ModuleTensors:
    spec = scheme.weights
    unclipped = weight_scales(scheme, weight, amax * (_FP4_GLOBAL_HEADROOM if spec.element == "fp4" else 1))
    if spec.element not in _SCALE_FACTORS:
        return unclipped
    groups, importance = in_groups(weight, spec.group), in_groups(hessian_diag, spec.group)
    global_scale = unclipped.get("global_scale")

    def error(scales: ModuleTensors) -> Tensor:
        step = steps(spec, scales["scale"], global_scale)[..., None]
        if "zero_point" in scales:
            zero = scales["zero_point"][..., None]
            rounded = nearest(spec.element, (groups / step).add_(zero)).sub_(zero).mul_(step)
        else:
            rounded = as_multiplied(
                scheme,
                nearest(spec.element, groups / step).mul_(step),
                None if global_scale is None else global_scale[..., None],
            )
        return rounded.sub_(groups).square_().mul_(importance).sum(-1)

    best, least = unclipped, error(unclipped)
    for candidate in _candidates(spec, groups, unclipped["scale"], is_fine):
        found = error(candidate)
        best = best | {name: torch.where(found < least, value, best[name]) for name, value in candidate.items()}
        least = torch.minimum(found, least)
    return best


def _candidates(spec: QuantSpec, groups: Tensor, unclipped: Tensor, is_fine: bool) -> Iterator[ModuleTensors]:
    if is_fine and spec.symmetric and spec.element == "int4":
        low, high = groups.aminmax(dim=-1)
        widest = torch.maximum(-low / 8, high / 7)
        return ({"scale": storable(spec, widest * factor)} for factor in _FINE_FACTORS)
    if spec.symmetric:
        factors = _POWER_OF_TWO_FACTORS if spec.scale_type == "e8m0" else _SCALE_FACTORS[spec.element]
        return ({"scale": storable(spec, unclipped * factor)} for factor in factors)
    low, high = groups.aminmax(dim=-1)
    return (asymmetric_scales(spec, low * below, high * above) for below, above in _END_FACTORS)
