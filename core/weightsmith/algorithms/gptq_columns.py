"""The innermost step of the GPTQ solver, in plain torch: it quantizes a few columns one after the other."""

from dataclasses import dataclass

from torch import Tensor

from ..formats.quantize import as_multiplied, nearest
from ..formats.spec import QuantScheme


@dataclass(frozen=True)
class Columns:
    """A weight while GPTQ quantizes it. It is transposed to [in, out]. Its columns go from the last to the first."""

    scheme: QuantScheme
    values: Tensor  # [in, out]: a column's weights, and their errors once it is quantized
    targets: Tensor  # [in, out]: its weights with the corrections so far, and its codes once it is quantized
    ldl_factor: Tensor  # [in, in]: [k, j] says how much of column j's error column k makes up for
    steps: Tensor  # [groups, out]
    groups: Tensor  # [in]: the group of each column
    global_scale: Tensor | None
    zero_points: Tensor | None = None  # [groups, out]


def round_one_by_one(columns: Columns, start: int, stop: int) -> None:
    """Quantizes the columns from `stop - 1` down to `start`. Those after `stop` have been corrected for already."""
    scheme, errors, steps = columns.scheme, columns.values[start:stop], columns.steps[columns.groups[start:stop]]
    zeros = None if columns.zero_points is None else columns.zero_points[columns.groups[start:stop]]
    rows = zip(columns.targets[start:stop], errors, steps, columns.ldl_factor[start:stop, start:stop], strict=True)
    for after, (target, error, step, shares) in reversed(list(enumerate(rows, start=1))):
        exact = target.addmv_(errors[after:].T, shares[after:]).div_(step)
        if zeros is None:
            target.copy_(nearest(scheme.weights.element, exact))
        else:
            target.copy_(nearest(scheme.weights.element, exact.add_(zeros[after - 1])))
        error -= as_multiplied(
            scheme, step.mul_(target if zeros is None else target - zeros[after - 1]), columns.global_scale
        )
