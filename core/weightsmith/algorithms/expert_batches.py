"""Runs GPTQ on a layer's routed experts, a batch of them at a time.

Each expert's tokens are gathered into one padded tensor [experts, tokens, in], so that one batched product forms all
their Hessians. A token counts by the square of its router weight, since that multiplies the expert's error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..compute.transfer import upload
from ..dtypes import ceil_div
from ..formats.methods import GPTQ_WEIGHTS_AT_ONCE
from ..formats.quantize import ModuleTensors, dequantize, fake_quantize
from ..models.experts import FEWEST_EXPERT_TOKENS, count_choices
from .hessian import DampedHessian
from .observers import RoutingObserver, add_lower_half, mirrored
from .output_hessian import quantize_in_chunks
from .rtn import GroupJob, RoundToNearest

_MOST_TOKENS, _SPARE_TOKENS = 8192, 256  # of one expert; and those that one which few tokens choose gets besides
# The Hessian of all tokens is mixed into each expert's own, as if it came from this many tokens for each channel.
_SHARED_TOKENS_PER_CHANNEL = 0.5


@dataclass(frozen=True)
class ExpertInputs:
    """What calibration knows of a layer's experts. Only the Fisher method has more than the first two."""

    routing: RoutingObserver
    shared_hessian: Tensor  # [hidden, hidden], of the smoothed input of all tokens
    float_inputs: Tensor | None = None  # [tokens, hidden] in the float model, if `routing` is the quantized model's
    correction: float = 0  # the share of the difference between the two that the weights make up for
    token_weights: Tensor | None = None  # [tokens]
    output_blocks: Sequence[Tensor] = ()  # of the Gram matrix of the gradients at the experts' summed output


class ExpertSolver:
    def __init__(self, algorithm: RoundToNearest, jobs: list[GroupJob], inputs: ExpertInputs) -> None:
        self._algorithm, self._inputs, self._processes = algorithm, inputs, algorithm.job.processes
        self._first: dict[object, GroupJob] = {}  # each expert's gate and up
        self._down: dict[object, GroupJob] = {}
        for job in (replace(whole, fused=(keys,)) for whole in jobs for keys in whole.fused):
            module = algorithm.layout.block.module(job.keys[0])
            (self._down if module.role == "down_proj" else self._first)[module.expert] = job
        chosen, shares = inputs.routing.choices
        self._top_k, (ordered, places) = chosen.shape[1], chosen.flatten().sort(stable=True)
        self._weights = (
            shares.square() * (1 if inputs.token_weights is None else inputs.token_weights[:, None])
        ).flatten()
        counts = count_choices(ordered, len(self._down))
        self._places, self._totals = places.split(counts), self._processes.total(counts)

    def solved(self) -> Iterator[tuple[GroupJob, list[ModuleTensors]]]:
        """Each expert's groups with their codes and scales. Experts with similar numbers of tokens go together."""
        waiting = sorted(range(len(self._down)), key=lambda expert: -self._totals[expert])
        first, hidden = self._first[0], len(self._inputs.shared_hessian)
        width = max(hidden, sum(map(first.weights.height, first.keys)))
        while waiting:
            tokens = min(self._totals[waiting[0]] + _SPARE_TOKENS, _MOST_TOKENS)
            size = max(1, GPTQ_WEIGHTS_AT_ONCE[self._algorithm.device.type] // (2 * width * max(width, tokens)))
            batch, waiting = waiting[:size], waiting[size:]
            yield from self._solve(batch)

    def _solve(self, experts: list[int]) -> Iterator[tuple[GroupJob, list[ModuleTensors]]]:
        inputs, (index, weights) = self._inputs, self._tokens_of(experts)
        firsts, downs = [self._first[e] for e in experts], [self._down[e] for e in experts]
        counts = upload(torch.tensor([[float(self._totals[expert])] for expert in experts]), weights.device)
        served = self._gathered(inputs.routing.inputs, index) * firsts[0].pre_quant_scale
        exact = (
            None
            if inputs.float_inputs is None
            else self._gathered(inputs.float_inputs, index) * firsts[0].pre_quant_scale
        )
        floats = self._stacked(firsts)
        inner = self._inner(served if exact is None else exact, floats, firsts, downs)
        if exact is not None:
            served = self._rounded(served, firsts)
        results = self._quantize(firsts, floats, served, exact, weights, counts)
        if exact is not None:
            real = [dequantize(firsts[0].scheme, result) for result in results]
            served, exact = self._rounded(self._inner(served, real, firsts, downs), downs), inner
        else:
            served = inner
        yield from _by_expert(firsts, results)
        counts = counts.clamp(min=FEWEST_EXPERT_TOKENS)
        yield from _by_expert(
            downs, self._quantize(downs, self._stacked(downs), served, exact, weights, counts, is_down=True)
        )

    def _quantize(
        self,
        jobs: list[GroupJob],
        floats: list[Tensor],
        served: Tensor,
        exact: Tensor | None,
        weights: Tensor,
        counts: Tensor,
        *,
        is_down: bool = False,
    ) -> list[ModuleTensors]:
        """Solves one kind of linear, whose inputs [experts, tokens, in] are `served`, and `exact` in floats."""
        width, inputs = served.shape[-1], self._inputs
        own = torch.ones_like(counts) if is_down else counts / (counts + _SHARED_TOKENS_PER_CHANNEL * width)
        roots = (weights * own).sqrt()[..., None]
        add_lower_half(hessians := served.new_zeros(len(jobs), width, width), weighted := served * roots)
        self._processes.all_reduce(mirrored(hessians))
        if not is_down:
            hessians.addcmul_(inputs.shared_hessian, 1 - own[..., None])
            counts = own * counts + (1 - own) * sum(self._totals) / self._top_k
        hessian = DampedHessian.of_experts(jobs[0].scheme, hessians, counts, self._processes)
        del hessians
        amaxes = zip(*(self._algorithm.weight_amax(job, job.fused[0]) for job in jobs), strict=True)
        stacked_amaxes = [torch.stack(own_amaxes)[:, None, None] for own_amaxes in amaxes]
        if exact is None:
            return hessian.quantize(floats, stacked_amaxes)
        missing = (exact - served).mul_(roots)
        for weight in floats:
            self._processes.all_reduce(cross := (weight @ missing.mT) @ weighted)
            weight.add_(hessian.solve(cross), alpha=inputs.correction)
        return quantize_in_chunks(
            hessian, floats, stacked_amaxes, [inputs.output_blocks if is_down else ()] * len(floats)
        )

    def _tokens_of(self, experts: list[int]) -> tuple[Tensor, Tensor]:
        """Each expert's tokens [experts, tokens], and their weights, which sum to one and are zero for the padding."""
        count, device, tokens, weights = len(self._weights) // self._top_k, self._weights.device, [], []
        for expert in experts:
            places = self._places[expert][:: ceil_div(self._totals[expert], _MOST_TOKENS) or 1]
            own, weight = places // self._top_k, self._weights[places]
            if self._totals[expert] < FEWEST_EXPERT_TOKENS:
                spare = torch.arange(0, count, ceil_div(count, _SPARE_TOKENS), device=device)
                own, weight = torch.cat((own, spare)), torch.cat((weight, self._weights.mean().expand(len(spare))))
            tokens.append(own)
            weights.append(weight + 1e-30)
        index, padded = (torch.nn.utils.rnn.pad_sequence(parts, batch_first=True) for parts in (tokens, weights))
        self._processes.all_reduce(sums := padded.sum(1, keepdim=True))
        return index, padded / sums

    def _gathered(self, rows: Tensor, index: Tensor) -> Tensor:
        return upload(rows[index.to(rows.device)], self._algorithm.device)

    def _stacked(self, jobs: list[GroupJob]) -> list[Tensor]:
        """The smoothed weights [experts, out, in] of each of an expert's fused linears."""
        return [
            torch.stack(list(map(jobs[0].weights.rows, keys))) for keys in zip(*(job.keys for job in jobs), strict=True)
        ]

    def _inner(self, inputs: Tensor, weights: list[Tensor], firsts: list[GroupJob], downs: list[GroupJob]) -> Tensor:
        """The smoothed input of the experts' last linears."""
        outputs, tensors = torch.cat([inputs @ weight.mT for weight in weights], -1), firsts[0].weights.tensors
        if "bias" in tensors[firsts[0].keys[0]]:
            biases = [torch.cat([upload(tensors[key]["bias"], inputs.device) for key in job.keys]) for job in firsts]
            outputs += torch.stack(biases)[:, None]
        inner = self._inputs.routing.activation(outputs.flatten(0, 1)).view(*outputs.shape[:2], -1)
        if downs[0].scheme.stores_pre_quant_scale:  # otherwise the rows of `up_proj` have absorbed it
            return inner * torch.stack([job.pre_quant_scale for job in downs])[:, None]
        return inner

    def _rounded(self, inputs: Tensor, jobs: list[GroupJob]) -> Tensor:
        if not (spec := jobs[0].scheme.inputs):
            return inputs
        scales = [scale for job in jobs if (scale := self._algorithm.static_input_scale(job)) is not None]
        return fake_quantize(spec, inputs, torch.stack(scales).amax() if scales else None)


def _by_expert(jobs: list[GroupJob], results: list[ModuleTensors]) -> Iterator[tuple[GroupJob, list[ModuleTensors]]]:
    for number, job in enumerate(jobs):
        yield (
            job,
            [
                {
                    name: value[number].reshape(()) if name == "global_scale" else value[number]
                    for name, value in result.items()
                }
                for result in results
            ],
        )
