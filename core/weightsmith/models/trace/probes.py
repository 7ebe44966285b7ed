"""A copy of a layer with cheap stand-ins for its large parts, so that experiments can run it at its real size."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..meta_model import ones_without_memory, put
from ..runner import copy_layer

_RANK = 8  # enough that a norm after the probe does not hide a change before it
_CHUNK = 8  # tokens


class Reader(nn.Module):
    """A stand-in that notes its input, and divides it by `undone` as smoothed weights would."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.in_features = width
        self.undone: Tensor | float = 1.0
        self.inputs: Tensor | None = None


class Probe(Reader):
    """A linear of low rank. Its output is multiplied by `gain`."""

    def __init__(self, original: nn.Module, height: int, width: int) -> None:
        super().__init__(width)
        self.weight = ones_without_memory(original.get_parameter("weight"), torch.device("cpu"))
        self.bias = None if original.bias is None else torch.ones(height)
        self.out_features = height
        self._reading, self._writing = torch.randn(width, _RANK) / width**0.5, torch.randn(_RANK, height) / _RANK**0.5
        self.gain: Tensor | float = 1.0

    def forward(self, inputs: Tensor) -> Tensor:
        self.inputs = inputs
        return torch.matmul((inputs / self.undone) @ self._reading, self._writing) * self.gain


class ExpertsProbe(Reader):
    """Its output depends on both its input and the router's weights, so that a change to either shows."""

    def forward(self, hidden: Tensor, *positional: Any, **named: Any) -> Tensor:
        self.inputs = hidden
        weights = (v for v in (*positional, *named.values()) if isinstance(v, Tensor) and v.is_floating_point())
        return hidden / self.undone * (1 + sum(weight.square().mean() for weight in weights))


class RouterProbe(Reader):
    """A router whose class multiplies by a `weight` of its own. It runs as it is."""

    def __init__(self, router: nn.Module) -> None:
        super().__init__(router.get_parameter("weight").shape[1])
        self.router = router

    def forward(self, hidden: Tensor, *positional: Any, **named: Any) -> Any:
        self.inputs = hidden
        return self.router(hidden / self.undone, *positional, **named)

    def __getattr__(self, name: str) -> Any:
        """Layers ask their routers for biases and sizes."""
        router = self.__dict__["_modules"].get("router")
        return router if name == "router" else getattr(router, name)


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """The [out, in] of a plain linear, or None for any other module."""
    if isinstance(module, Conv1D):
        width, height = module.get_parameter("weight").shape
        return height, width
    return (
        (module.out_features, module.in_features)
        if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
        else None
    )


def shorten_chunks(model: nn.Module) -> None:
    """Makes recurrent layers quick on a few tokens. They pad those to a chunk, whose cost grows with its square."""
    for part in model.modules():
        if hasattr(part, "A_log") and hasattr(part, "chunk_size"):  # Mamba-2
            part.chunk_size = _CHUNK  # type: ignore[assignment]
        elif type(part).__name__.endswith("DeltaAttention"):  # Kimi's, which hands its keywords on
            part.register_forward_pre_hook(
                lambda _, given, named: (given, named | {"chunk_size": _CHUNK}), with_kwargs=True
            )


def probed(layer: nn.Module, experts: Collection[str], routers: Collection[str]) -> tuple[nn.Module, dict[str, Reader]]:
    """A runnable copy of a layer without weights, and its stand-ins by their paths."""
    copy, readers = copy_layer(layer), dict[str, Reader]()
    for path, part in list(copy.named_modules()):
        if shape := linear_shape(part):
            put(copy, path, readers.setdefault(path, Probe(part, *shape)))
        elif path in experts:
            put(copy, path, readers.setdefault(path, ExpertsProbe(0)))
    for name, parameter in list(copy.named_parameters()):
        put(copy, name, 0.5 + torch.rand(parameter.shape) if parameter.ndim < 2 else _random(parameter.shape))
    for path in routers:
        put(copy, path, readers.setdefault(path, RouterProbe(copy.get_submodule(path))))
    return copy, readers


@lru_cache(maxsize=8)
def _random(shape: torch.Size) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 20


def wide_factors(count: int) -> Tensor:
    """Random factors from a thousandth to a thousand, so that a clamp on their way does not go unnoticed."""
    return torch.empty(count).uniform_(-7, 7).exp()
