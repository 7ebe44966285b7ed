"""Cheap stand-ins for a layer's large parts, and the experiments that the general path makes with them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...architecture import Key
from ..adapters import CacheHook
from ..experts import RoutedExperts
from ..meta_model import not_layer_by_layer, ones_without_memory, put
from ..runner import copy_layer

Run = Callable[[CacheHook | None], Tensor]
_RANK = 8  # enough that a norm after the probe does not hide a change before it


class Probe(nn.Module):
    """A linear of low rank, which notes what it is given."""

    def __init__(self, original: nn.Module, height: int, width: int) -> None:
        super().__init__()
        self.weight = ones_without_memory(original.get_parameter("weight"), torch.device("cpu"))
        self.bias = None if original.bias is None else torch.ones(height)
        self.out_features, self.in_features = height, width
        self._reading, self._writing = torch.randn(width, _RANK) / width**0.5, torch.randn(_RANK, height) / _RANK**0.5
        self.undone: Tensor | float = 1.0
        self.inputs: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        self.inputs = inputs
        return torch.matmul((inputs / self.undone) @ self._reading, self._writing)


class NoExperts(nn.Module):
    """Its output depends on both its input and the router's weights, so that a change to either shows."""

    def forward(self, hidden: Tensor, *positional: Any, **named: Any) -> Tensor:
        weights = (v for v in (*positional, *named.values()) if isinstance(v, Tensor) and v.is_floating_point())
        return hidden * (1 + sum(weight.square().mean() for weight in weights))


def absorbing_offset(norm: nn.Module, readers: list[Probe], run: Run, expected: Tensor) -> float | None:
    """Rescale the norm, undo that in its readers, and see which offset of its gain leaves the layer unchanged."""
    saved = {name: parameter.data for name, parameter in norm.named_parameters()}
    if len(saved["weight"]) != readers[0].in_features:
        return None
    factors, found = 1 + torch.rand_like(saved["weight"]), []
    for probe in readers:
        probe.undone = factors
    for offset in (0.0, 1.0):
        for name, value in saved.items():
            shift = offset * (name == "weight")
            put(norm, name, (value + shift) * factors - shift)
        if (run(None) - expected).norm() < 1e-4 * expected.norm():
            found.append(offset)
    for name, value in saved.items():
        put(norm, name, value)
    for probe in readers:
        probe.undone = 1.0
    return found[0] if len(found) == 1 else None  # if both pass, the experiment was blind


def fills_cache(run: Run) -> bool:
    seen = []

    def note(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        seen.append(keys.ndim)
        return keys, values

    try:
        run(note)
    except Exception:  # the layer wants more of its cache than keys and values
        return False
    return seen == [4]


def check_experts(stacked: Any) -> None:
    """Our loop over separate experts has to compute what the class's own does."""
    small, (count, width, _), inner = copy_layer(stacked), stacked.down_proj.shape, 2
    roles = ("gate_proj", "up_proj") if hasattr(stacked, "gate_up_proj") else ("gate_proj",)
    first, down = torch.randn(count, len(roles) * inner, width), torch.randn(count, width, inner)
    put(small, "gate_up_proj" if len(roles) > 1 else "up_proj", first)
    put(small, "down_proj", down)
    linears: dict[Key, Any] = {}
    for n in range(count):
        matrices = zip((*roles, "down_proj"), (*first[n].split(inner), down[n]), strict=True)
        linears |= {f"{role}.{n}": lambda inputs, matrix=matrix: inputs @ matrix.T for role, matrix in matrices}
    inputs = (torch.randn(2, width), torch.tensor([[0], [count - 1]]), torch.rand(2, 1))
    own_forward = getattr(type(small).forward, "__wrapped__", type(small).forward)
    expected = own_forward(small, *inputs)
    if not torch.allclose(RoutedExperts(linears, count, small)(*inputs), expected, rtol=1e-3, atol=1e-2):
        raise not_layer_by_layer("its experts are not plain MLPs")
