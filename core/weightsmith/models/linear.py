"""A linear that leaves its weight as it is stored, and casts it a piece at a time."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ..compute.transfer import upload
from ..formats.quantize import ModuleTensors
from .meta_model import put

_PIECE = {"cpu": 2**24, "cuda": 2**27}  # weights


class Linear(nn.Module):
    """Also for a Conv1D, and whatever its padded size. It takes and gives float32, and multiplies in `dtype`."""

    def __init__(self, tensors: ModuleTensors, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self._stored, self._device, self._dtype = tensors["weight"], device, dtype
        self.bias = upload(tensors["bias"], device).float() if "bias" in tensors else None
        self.out_features, self.in_features = self._stored.shape

    @property
    def weight(self) -> Tensor:
        """For the few models that ask."""
        return upload(self._stored, self._device).float()

    def replace_weight(self, weight: Tensor) -> None:
        self._stored = weight.to(self._dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_grad_enabled() and inputs.requires_grad:
            output: Tensor = _Product.apply(inputs, self)  # type: ignore[no-untyped-call]
            return output
        return self.multiply(inputs)

    def multiply_back(self, gradient: Tensor) -> Tensor:
        """The gradient at the input [..., in], from that at the output [..., out]."""
        rows = max(1, _PIECE[self._device.type] // self.in_features)
        pieces = zip(gradient.to(self._dtype).split(rows, -1), self._stored.split(rows), strict=True)
        parts = ((part @ upload(piece, part.device).to(self._dtype)).float() for part, piece in pieces)
        total: Tensor = reduce(Tensor.add_, parts)
        return total

    def multiply(self, inputs: Tensor) -> Tensor:
        is_ready = self._stored.dtype == self._dtype and self._stored.device == inputs.device
        rows = self.out_features if is_ready else max(1, _PIECE[self._device.type] // self.in_features)
        inputs = inputs.to(self._dtype)
        biases = self.bias.to(self._dtype).split(rows) if self.bias is not None else [None] * self.out_features
        parts = [
            nn.functional.linear(inputs, upload(piece, self._device).to(self._dtype), bias)
            for piece, bias in zip(self._stored.split(rows), biases, strict=False)
        ]
        return (torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]).float()


class _Product(torch.autograd.Function):
    """A linear's product under autograd, which would otherwise keep every cast or uploaded piece of the weight."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, linear: Linear) -> Tensor:
        context.linear = linear
        return linear.multiply(inputs).clone()  # some layers change a linear's output in place, which a view forbids

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.linear.multiply_back(gradients[0]), None


def torch_linear(tensors: ModuleTensors, device: torch.device) -> nn.Linear:
    """For a library that knows only torch's own class, and may change its weight."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = tensors["weight"].shape
    for name, value in tensors.items():
        if name in ("weight", "bias"):
            put(linear, name, upload(value, device).to(torch.float32, copy=True))
    return linear
