"""Estimates, from one backward pass, how much KL each format would cost in each linear. `--format auto` ranks by it.

With next tokens drawn from the model itself, the KL that a small change d to a linear's output causes is about half
the mean of (g . d)^2, where g is the gradient of the loss at that output.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from ..architecture import Key
from ..compute.transfer import upload
from ..formats.catalogue import FormatName
from ..formats.quantize import dequantize, fake_quantize
from ..models.runner import LoadedBlock
from .interface import QuantizedLayer

_POSITIONS_AT_ONCE = 256
Candidates = Mapping[FormatName, QuantizedLayer]


def final_gradients(head: LoadedBlock, windows: Iterable[Tensor], seed: int) -> Iterator[Tensor]:
    """The loss's gradient at the last layer's output, for one window at a time."""
    generator = torch.Generator().manual_seed(seed)
    for window in windows:
        parts: list[Tensor] = []
        for rows in window.split(_POSITIONS_AT_ONCE, dim=1):
            with torch.enable_grad():
                logits = head(rows := upload(rows, head.device).clone().requires_grad_())
            odds = logits.detach().softmax(-1)
            chance = upload(torch.rand(len(odds), 1, generator=generator), head.device)
            drawn = (odds.cumsum(-1) < chance).sum(-1, keepdim=True).clamp(max=odds.shape[1] - 1)
            parts += torch.autograd.grad(logits, rows, odds.scatter_add_(1, drawn, -torch.ones_like(chance)))
        yield torch.cat(parts, dim=1)


class BackwardPass:
    def __init__(self, layer: LoadedBlock, candidates: Candidates) -> None:
        self._layer, self._candidates = layer, candidates
        self.losses: dict[tuple[Key, FormatName], Tensor] = {}

    def gradients(self, inputs: Iterable[Tensor], at_output: Iterable[Tensor]) -> Iterator[Tensor]:
        """The loss's gradient at the layer's input, for one batch at a time. The `losses` add up on the way."""
        hooks = [linear.register_forward_hook(partial(self._watch, key)) for key, linear in self._layer.linears.items()]
        for batch, gradient in zip(inputs, at_output, strict=True):
            with torch.enable_grad():
                output = self._layer(batch := upload(batch, self._layer.device).clone().requires_grad_())
            yield torch.autograd.grad(output, batch, upload(gradient, self._layer.device))[0]
        for hook in hooks:
            hook.remove()

    def _watch(self, key: Key, linear: nn.Module, arguments: tuple[Tensor], output: Tensor) -> None:
        with torch.no_grad():
            bias = getattr(linear, "bias", None)
            exact = output.detach() if bias is None else output - bias
            changes = {
                name: _rounded_output(key, quantized, arguments[0].detach()) - exact
                for name, quantized in self._candidates.items()
                if key in quantized.layout.schemes
            }

        def weigh(gradient: Tensor) -> None:
            for name, change in changes.items():
                self.losses[key, name] = self.losses.get((key, name), 0) + (gradient * change).sum(-1).square().sum()

        output.register_hook(weigh)


def _rounded_output(key: Key, quantized: QuantizedLayer, inputs: Tensor) -> Tensor:
    """A quantized linear's output, in the source's own scale whatever smoothing has moved between the modules."""
    scheme = quantized.layout.schemes[key]
    tensors = {content: upload(value, inputs.device) for content, value in quantized.tensors[key].items()}
    inputs = inputs * quantized.column_divisors.get(key, 1)
    if scheme.inputs:
        inputs = fake_quantize(scheme.inputs, inputs, tensors.get("input_scale"))
    return inputs @ dequantize(scheme, tensors).T / quantized.row_factors.get(key, 1)
