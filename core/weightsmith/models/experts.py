"""Runs a layer's routed experts as separate linears, so that calibration can observe each of them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Key

_EXPERT_ROLES = ("gate_proj", "up_proj", "down_proj")
FEWEST_EXPERT_TOKENS = 64
_SPARE_TOKENS = 512


class RoutedExperts(nn.Module):
    """Takes the place of transformers' module of stacked experts, and keeps that module's activation function."""

    def __init__(self, linears: Mapping[Key, nn.Module], count: int, stacked: Any) -> None:
        super().__init__()
        roles = [role for role in _EXPERT_ROLES if f"{role}.0" in linears]
        self._experts = [[linears[f"{role}.{expert}"] for role in roles] for expert in range(count)]
        self._gate: Callable[[Tensor], Tensor] = stacked._apply_gate if "up_proj" in roles else stacked.act_fn
        self.count, self._visits = count, [0] * count
        self.tokens: list[int] = []  # that chose each, in the last pass
        self._spare: Tensor | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._spare is None:
            self._spare = hidden_states[:: max(1, len(hidden_states) // _SPARE_TOKENS)].detach().clone()
        output = torch.zeros_like(hidden_states)
        # Sorted by expert, so that the host has to wait for the GPU only once.
        choices, places = top_k_index.flatten().sort(stable=True)
        counts, shares = torch.bincount(choices, minlength=self.count).tolist(), top_k_weights.flatten()
        for expert, chosen in enumerate(places.split(counts)):
            tokens = chosen // top_k_index.shape[-1]
            self._visits[expert] += len(tokens)
            if len(tokens):
                output[tokens] += self._run(expert, hidden_states[tokens]) * shares[chosen, None]
        return output

    def feed_the_starved(self, total: Callable[[list[int]], list[int]], processes: int) -> list[int]:
        """Run the experts that too few tokens have chosen since the last call on tokens that did not choose them.

        `total` adds up the counts of the `processes` that share the samples.
        """
        self.tokens = total(self._visits)
        starved = [expert for expert, visits in enumerate(self.tokens) if visits < FEWEST_EXPERT_TOKENS]
        for expert in starved:
            assert self._spare is not None
            self._run(expert, self._spare[::processes])
        self._visits = [0] * len(self._visits)
        return starved

    def _run(self, expert: int, inputs: Tensor) -> Tensor:
        *branches, out = self._experts[expert]
        output: Tensor = out(self._gate(torch.cat([branch(inputs) for branch in branches], dim=-1)))
        return output
