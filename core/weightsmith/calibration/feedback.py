"""Error feedback (GPTQ): round the columns in turn, and let each make up for the errors of those before it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK = 64


@dataclass(frozen=True)
class Factored:
    """A Gram matrix, with its channels in rounding order, as (I + U) D (I + U)^T with a diagonal D."""

    order: Tensor
    carry: Tensor  # U^T: row k says how much of each earlier column's error column k takes on

    @classmethod
    def of(cls, gram: Tensor, order: Tensor) -> "Factored":
        backwards = order.flip(0)
        upper = torch.linalg.cholesky(gram[backwards][:, backwards]).flip(0, 1)
        return cls(order, (upper / upper.diagonal()).T.contiguous())


def round_with_feedback(
    weight: Tensor, steps: Tensor, factored: Factored, nearest: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    """The codes of `weight`, for steps [out, groups] that are already fixed, so the files need no permutation.

    `nearest(values, step)` gives the codes of one column, and the real values that they stand for.
    """
    width, carry = weight.shape[1], factored.carry
    groups = (factored.order // (width // steps.shape[1])).tolist()
    columns, steps = weight.T[factored.order], steps.T.contiguous()
    errors, codes = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        wanted = torch.addmm(columns[start:stop], carry[start:stop, :start], errors[:start])
        for k in range(start, stop):
            codes[k], real = nearest(wanted[k - start].addmv_(errors[start:k].T, carry[k, start:k]), steps[groups[k]])
            torch.sub(columns[k], real, out=errors[k])
    return codes[factored.order.argsort()].T
