"""Quantizes a weight's rows in several chunks, of which each makes up for the errors of those before it.

GPTQ treats a linear's outputs as equally important and independent. The loss does not: a change D to the weights costs
about trace(G D H D^T), where G is the Gram matrix of the loss's gradients at the outputs, as in YAQA (Tseng et al.
2025, arXiv:2505.22988). G is kept in blocks along its diagonal, so that its size grows with the rows, not their square.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..compute.process_group import ProcessGroup
from ..dtypes import ceil_div
from ..formats.methods import ROW_CHUNKS
from ..formats.quantize import ModuleTensors, dequantize
from .hessian import DampedHessian

# G comes from one random probe for each token, so it is damped far more than H: by this many times its own diagonal,
# and by this share of the mean cost of a row.
RELATIVE_DAMPING, FLOOR = 2.0, 0.1


def quantize_in_chunks(
    hessian: DampedHessian, weights: list[Tensor], amaxes: list[Tensor], blocks: Sequence[Sequence[Tensor]]
) -> list[ModuleTensors]:
    """The codes and scales of weights [..., out, in], each with the blocks of its G. The weights are overwritten."""
    if not all(blocks) or min(len(block) for own in blocks for block in own) < ROW_CHUNKS:
        return hessian.quantize(weights, amaxes, is_fine=True)
    matrices = [_Rows(weight, own, hessian.processes) for weight, own in zip(weights, blocks, strict=True)]
    for chunk in range(ROW_CHUNKS):
        results = hessian.quantize([matrix.targets(chunk) for matrix in matrices], amaxes, is_fine=True)
        for matrix, result in zip(matrices, results, strict=True):
            matrix.record(chunk, result, dequantize(hessian.scheme, result))
    return [matrix.result() for matrix in matrices]


class _Rows:
    """One weight, whose quantized rows hold their errors. The costliest rows of each block go first."""

    def __init__(self, weight: Tensor, blocks: Sequence[Tensor], processes: ProcessGroup) -> None:
        self._weight, self._results = weight, list[ModuleTensors]()
        power = weight.square().mean(-1).reshape(-1, weight.shape[-2]).mean(0) + 1e-20
        self._blocks: list[tuple[Tensor, Tensor, list[slice]]] = []  # the rows in order, their shares, and the chunks
        start = 0
        for block in blocks:
            own = power[start : start + len(block)]
            cost = block.diagonal() * own
            order = processes.broadcast(cost.argsort(descending=True, stable=True))  # since they divide these rows
            damped = block + torch.diag(RELATIVE_DAMPING * block.diagonal() + (FLOOR * cost.mean() + 1e-30) / own)
            chunks = [
                slice(*ends) for ends in pairwise(ceil_div(len(block) * n, ROW_CHUNKS) for n in range(ROW_CHUNKS + 1))
            ]
            self._blocks.append((order + start, _shares(damped[order][:, order], chunks), chunks))
            start += len(block)

    def targets(self, chunk: int) -> Tensor:
        parts = []
        for order, shares, chunks in self._blocks:
            own, done = chunks[chunk], slice(chunks[chunk].start)
            parts.append(self._weight[..., order[own], :] + shares[own, done] @ self._weight[..., order[done], :])
        return torch.cat(parts, -2)

    def record(self, chunk: int, result: ModuleTensors, real: Tensor) -> None:
        self._weight[..., self._rows(chunk), :] -= real
        self._results.append(result)

    def result(self) -> ModuleTensors:
        back = torch.cat(list(map(self._rows, range(ROW_CHUNKS)))).argsort()
        return {
            name: value if name == "global_scale" else torch.cat([one[name] for one in self._results], -2)[..., back, :]
            for name, value in self._results[0].items()
        }

    def _rows(self, chunk: int) -> Tensor:
        return torch.cat([order[chunks[chunk]] for order, _, chunks in self._blocks])


def _shares(gram: Tensor, chunks: list[slice]) -> Tensor:
    """[j, k] is the share of row k's error that the later row j takes, from the block LDL form of G."""
    scale = gram.diagonal().rsqrt()  # the gradients of some rows are many orders smaller than those of others
    lower: Tensor = torch.linalg.cholesky_ex((gram * scale * scale[:, None]).flip(0, 1))[0].flip(0, 1).T
    for chunk in chunks:
        lower[chunk] = torch.linalg.solve_triangular(lower[chunk, chunk].clone(), lower[chunk], upper=False)
    return (lower * scale[:, None] / scale).nan_to_num(0, 0, 0)
