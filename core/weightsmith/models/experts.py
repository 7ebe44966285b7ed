"""Runs a layer's routed experts as separate linears, so that calibration can observe each of them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Key

_EXPERT_ROLES = ("gate_proj", "up_proj", "gate_up_proj", "down_proj")
FEWEST_EXPERT_TOKENS = 64
_SPARE_TOKENS = 512
# It is called with the experts' input [tokens, hidden], and each token's experts and their weights [tokens, k].
RoutingHook = Callable[[Tensor, Tensor, Tensor], None]


def activation_of(stacked: Any) -> Callable[[Tensor], Tensor]:
    """The function between an expert's first linears [tokens, gate and up] and its last, from transformers' module."""
    if not hasattr(stacked, "gate_up_proj"):
        plain: Callable[[Tensor], Tensor] = stacked.act_fn
        return plain

    def gated(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return torch.mul(stacked.act_fn(gate), up)

    return getattr(stacked, "_apply_gate", gated)


def count_choices(ordered: Tensor, experts: int) -> list[int]:
    """How often each expert occurs among sorted choices. `bincount` would make the host wait for a GPU twice."""
    return torch.searchsorted(ordered, torch.arange(experts + 1, device=ordered.device)).diff().tolist()


class RoutedExperts(nn.Module):
    """Takes the place of transformers' module of stacked experts, and keeps that module's activation function."""

    def __init__(self, linears: Mapping[Key, nn.Module], count: int, stacked: Any) -> None:
        super().__init__()
        roles = [role for role in _EXPERT_ROLES if f"{role}.0" in linears]
        self._experts = [[linears[f"{role}.{expert}"] for role in roles] for expert in range(count)]
        self.activation = activation_of(stacked)
        self.routing_hook: RoutingHook | None = None
        self.keys = {f"{role}.{expert}" for role in roles for expert in range(count)}
        self.count, self._visits = count, [0] * count
        self.tokens: list[int] = []  # how many chose each expert in the last pass
        self._spare: Tensor | None = None

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """Without the router's choices, the input is Llama 4's: a copy for each expert, zero where it is not chosen."""
        if top_k_index is None or top_k_weights is None:
            return self._on_copies(hidden_states.view(self.count, -1, hidden_states.shape[-1])).flatten(0, 1)
        if self.routing_hook:
            self.routing_hook(hidden_states, top_k_index, top_k_weights)
        self._keep_spare(hidden_states)
        output = torch.zeros_like(hidden_states)
        # Sorted by expert, so that the host has to wait for the GPU only once.
        choices, places = top_k_index.flatten().sort(stable=True)
        counts, shares = count_choices(choices, self.count), top_k_weights.flatten()
        for expert, chosen in enumerate(places.split(counts)):
            tokens = chosen // top_k_index.shape[-1]
            self._visits[expert] += len(tokens)
            if len(tokens):
                output.index_add_(0, tokens, self._run(expert, hidden_states[tokens]) * shares[chosen, None])
        return output

    def feed_the_starved(self, total: Callable[[list[int]], list[int]], processes: int) -> list[int]:
        """Runs the experts that too few tokens have chosen since the last call on tokens that did not choose them.

        `total` adds up the counts of the `processes` that share the samples.
        """
        self.tokens = total(self._visits)
        starved = [expert for expert, visits in enumerate(self.tokens) if visits < FEWEST_EXPERT_TOKENS]
        for expert in starved:
            assert self._spare is not None
            self._run(expert, self._spare[::processes])
        self._visits = [0] * len(self._visits)
        return starved

    def _on_copies(self, copies: Tensor) -> Tensor:
        is_chosen, output = (copies != 0).any(-1), torch.zeros_like(copies)
        if self.routing_hook:  # these models send each token to one expert
            chosen = copies.abs().amax(-1).argmax(0)
            rows = copies[chosen, torch.arange(len(chosen), device=copies.device)]
            self.routing_hook(rows, chosen[:, None], torch.ones_like(rows[:, :1]))
        self._keep_spare(copies[is_chosen])
        for expert, tokens in enumerate(is_chosen.nonzero()[:, 1].split(is_chosen.sum(1).tolist())):
            self._visits[expert] += len(tokens)
            if len(tokens):
                output[expert, tokens] = self._run(expert, copies[expert, tokens])
        return output

    def _keep_spare(self, rows: Tensor) -> None:
        if self._spare is None:
            self._spare = rows[:: max(1, len(rows) // _SPARE_TOKENS)].detach().clone()

    def _run(self, expert: int, inputs: Tensor) -> Tensor:
        *branches, out = self._experts[expert]
        output: Tensor = out(self.activation(torch.cat([branch(inputs) for branch in branches], dim=-1)))
        return output
