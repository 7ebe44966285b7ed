"""Small modules that go into a layer, so that each stored matrix is one linear and the KV cache can be observed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Sees, and may replace, the keys and values on their way into the KV cache.
CacheHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class CacheTap:
    """Stands in for the KV cache, which sees keys after their rotation."""

    def __init__(self, hook: CacheHook) -> None:
        self._hook = hook

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._hook(keys, values)

    def get_seq_length(self, *_: Any) -> int:
        return 0


class Joined(nn.ModuleList):
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([part(inputs) for part in self], dim=-1)


class _Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return self._function(inputs)


def split(linear: nn.Module, sizes: list[int]) -> list[nn.Module]:
    """A module for each stretch of the output. Whichever is called first multiplies for all."""
    waiting: dict[int, Tensor] = {}

    def part(index: int) -> nn.Module:
        def take(inputs: Tensor) -> Tensor:
            if not waiting:
                waiting.update(enumerate(linear(inputs).split(sizes, dim=-1)))
            return waiting.pop(index).contiguous()

        return _Call(take)

    return [part(index) for index in range(len(sizes))]
