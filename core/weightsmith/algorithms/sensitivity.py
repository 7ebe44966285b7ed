"""Measures, in a backward pass, how much each token and each output of a linear matters to the model's loss.

The pass carries a random vector whose covariance is the Fisher information of the model's output distribution. The
squared gradients that it leaves are then, on average, the curvature of the KL (Kim et al. 2025, arXiv:2505.07004).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..architecture import Block, Key
from ..compute.transfer import upload
from ..dtypes import ceil_div
from ..formats.methods import GRAM_BLOCK
from ..models.runner import LoadedBlock
from .observers import add_lower_half, mirrored

EXPERTS = "routed experts"  # the key for all of a layer's experts, as one module
_POSITIONS_AT_ONCE = 128
_LEAST_TOKEN_WEIGHT = 1e-3


def fisher_probe(head: LoadedBlock, hidden: Tensor, seed: int, *, gives_logits: bool) -> Tensor:
    """A random gradient at the last layer's output. For a model without logits, every output counts alike."""
    generator, table, parts = torch.Generator().manual_seed(seed), None, list[Tensor]()

    def signs(*shape: int) -> Tensor:
        return upload(torch.randint(2, shape, generator=generator, dtype=torch.int8), head.device) * 2 - 1

    for rows in hidden.flatten(0, 1).split(_POSITIONS_AT_ONCE):
        with torch.enable_grad():
            output = head(rows := upload(rows[None], head.device).clone().requires_grad_())
        values = output.detach().flatten(0, -2)
        # Drawing a sign for every logit of every token would take longer than the head itself.
        table = signs(_POSITIONS_AT_ONCE, values.shape[1]) if table is None else table
        probe = (table[: len(values)] * signs(1, values.shape[1]) * signs(len(values), 1)).float()
        if gives_logits:
            odds = values.softmax(-1)
            probe.mul_(odds.sqrt())
            probe.addcmul_(odds, probe.sum(-1, keepdim=True), value=-1)
        parts += torch.autograd.grad(output, rows, probe.view_as(output))
    return torch.cat(parts, 1).view(hidden.shape)


class SensitivityPass:
    """Carries the gradient back through one layer, and notes what it shows of each linear."""

    def __init__(self, layer: LoadedBlock, block: Block, *, with_gram: bool) -> None:
        self._layer, self._with_gram, self._tokens = layer, with_gram, 0
        self._modules: dict[Key, nn.Module] = {m.key: layer.linears[m.key] for m in block.linears if not m.is_routed}
        self._modules |= {EXPERTS: layer.experts} if layer.experts else {}
        self._loudness: dict[Key, list[Tensor]] = {key: [] for key in self._modules}
        self._sums: dict[str, Tensor] = {}

    def run(self, inputs: Tensor, at_output: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The gradient at the layer's input, and the findings, which `Sensitivity` reads."""
        hooks = [module.register_forward_hook(partial(self._watch, key)) for key, module in self._modules.items()]
        at_input: list[Tensor] = []
        for batch, gradient in zip(inputs.split(1), at_output.split(1), strict=True):
            self._tokens = batch.shape[:2].numel()
            with torch.enable_grad():
                batch = upload(batch, self._layer.device).detach().requires_grad_()
                output = self._layer(batch.clone())
            at_input += torch.autograd.grad(output, batch, upload(gradient, self._layer.device))
        for hook in hooks:
            hook.remove()
        loudness = {key: torch.cat(parts) for key, parts in self._loudness.items() if parts}
        # A linear that sees a token twice, or not at all, gets no token weights.
        by_token = {f"{key}/tokens": own for key, own in loudness.items() if len(own) == inputs.shape[:2].numel()}
        return torch.cat(at_input), self._sums | by_token

    def _watch(self, key: Key, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad and arguments:
            output.register_hook(partial(self._note, key, arguments[0].detach().flatten(0, -2)))

    def _note(self, key: Key, inputs: Tensor, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2)
        loudness = rows.square().sum(-1)
        self._sums[f"{key}/energy"] = self._sums.get(f"{key}/energy", 0) + loudness @ inputs.square()
        if key == EXPERTS and len(rows) > self._tokens:  # each expert has its own copy of the tokens
            loudness, rows = loudness[: self._tokens], rows[: self._tokens]
        self._loudness[key].append(loudness)
        for number, part in enumerate(
            rows.tensor_split(ceil_div(rows.shape[1], GRAM_BLOCK), 1) if self._with_gram else ()
        ):
            if (name := f"{key}/gram/{number}") not in self._sums:
                self._sums[name] = part.new_zeros(part.shape[1], part.shape[1])
            add_lower_half(self._sums[name], part)


def joined_findings(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The findings for all samples, from those for each part of them. Only the first part has Gram matrices."""
    joined = dict(parts[0])
    for name in parts[0]:
        if name.endswith("/tokens"):
            joined[name] = torch.cat([part[name] for part in parts])
        elif name.endswith("/energy"):
            joined[name] = torch.stack([part[name] for part in parts]).sum(0)
    return joined


@dataclass(frozen=True)
class Sensitivity:
    """The findings for one layer. Each method takes the keys of linears that read one input."""

    findings: Mapping[str, Tensor]

    def token_weights(self, keys: list[Key]) -> Tensor | None:
        """How much each of this process's tokens counts [tokens], with a mean of about one."""
        total = self._summed(keys, "tokens")
        return None if total is None else total / (total.mean() + 1e-30) + _LEAST_TOKEN_WEIGHT

    def energy(self, keys: list[Key]) -> Tensor | None:
        """The mean square of each input channel [in], with the tokens weighted, up to a common factor."""
        return self._summed(keys, "energy")

    def output_blocks(self, key: Key, row_factors: Tensor | None = None) -> list[Tensor]:
        """The blocks along the diagonal of the gradients' Gram matrix, once smoothing has rescaled the outputs."""
        blocks = [mirrored(block) for block in self._blocks(key)]
        if row_factors is None or not blocks:
            return blocks
        factors = row_factors.split(list(map(len, blocks)))
        return [block / own / own[:, None] for block, own in zip(blocks, factors, strict=True)]

    def _blocks(self, key: Key) -> Iterator[Tensor]:
        number = 0
        while (name := f"{key}/gram/{number}") in self.findings:
            yield self.findings[name]
            number += 1

    def _summed(self, keys: list[Key], kind: str) -> Tensor | None:
        found = [self.findings[name] for key in dict.fromkeys(keys) if (name := f"{key}/{kind}") in self.findings]
        if not found:
            return None
        total = torch.stack(found).sum(0)
        mass = total.sum()  # huge weights leave no usable gradient
        return torch.where(mass.isfinite() & (mass > 0), total, 1)
