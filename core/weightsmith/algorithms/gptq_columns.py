"""The innermost step of the GPTQ solver, in plain torch: it quantizes a few columns one after the other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..formats.quantize import as_multiplied, nearest
from ..formats.spec import QuantScheme


@dataclass(frozen=True)
class Columns:
    """A weight while GPTQ quantizes it. It is transposed to [in, out]. Its columns go from the last to the first.

    For a batch of experts, each tensor has one more axis in front.
    """

    scheme: QuantScheme
    values: Tensor  # [in, out]: a column's weights, and their errors once it is quantized
    targets: Tensor  # [in, out]: its weights with the corrections so far, and its codes once it is quantized
    ldl_factor: Tensor  # [in, in]: [k, j] says how much of column j's error column k makes up for
    steps: Tensor  # [groups, out]
    groups: Tensor  # [in]: the group of each column
    global_scale: Tensor | None  # [], or [experts, 1, 1]
    zero_points: Tensor | None = None  # [groups, out]


def pick_rows(matrices: Tensor, index: Tensor) -> Tensor:
    """The rows `index` [..., count] of matrices [..., rows, columns]. It is several times as fast as `gather`."""
    if matrices.ndim == 2:
        return matrices.index_select(0, index)
    starts = torch.arange(len(index), device=index.device)[:, None] * matrices.shape[1]
    return matrices.flatten(0, 1).index_select(0, (index + starts).flatten()).view(*index.shape, -1)


def round_one_by_one(columns: Columns, start: int, stop: int) -> None:
    """Quantizes the columns from `stop - 1` down to `start`. Those after `stop` have been corrected for already."""
    scheme, groups, errors = columns.scheme, columns.groups[..., start:stop], columns.values[..., start:stop, :]
    zeros = None if columns.zero_points is None else pick_rows(columns.zero_points, groups).unbind(-2)
    scale = (
        columns.global_scale[:, 0] if columns.global_scale is not None and errors.ndim == 3 else columns.global_scale
    )
    matrices = (
        columns.targets[..., start:stop, :],
        errors,
        pick_rows(columns.steps, groups),
        columns.ldl_factor[..., start:stop, start:stop],
    )
    rows = zip(*(matrix.unbind(-2) for matrix in matrices), strict=True)
    for after, (target, error, step, shares) in reversed(list(enumerate(rows, start=1))):
        if errors.ndim == 2:
            exact = target.addmv_(errors[after:].T, shares[after:]).div_(step)
        else:
            exact = torch.baddbmm(target[:, None], shares[:, None, after:], errors[:, after:])[:, 0].div_(step)
        target.copy_(nearest(scheme.weights.element, exact.add_(zeros[after - 1]) if zeros else exact))
        error -= as_multiplied(scheme, step.mul_(target - zeros[after - 1] if zeros else target), scale)
