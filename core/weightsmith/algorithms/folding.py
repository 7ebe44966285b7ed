"""Applies a pre-quant scale: a linear's input channels are multiplied by it, and its weight's columns are divided.

Where the files cannot hold the scale, it is folded into the module that produces the input, which is a norm,
`v_proj` or `up_proj`. Either way the block computes what it did before.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..architecture import InputGroup, Module
from ..formats.quantize import BlockTensors
from ..formats.spec import QuantScheme
from ..targets.layout import BlockLayout
from .scaled_weights import ScaledWeights

# Keeps pre-quant scales, and what absorbs them, well inside float16.
_PRE_SCALE_RANGE = (1e-4, 1e4)


@dataclass(frozen=True)
class Smoother:
    """Knows which pre-quant scales one input group can take, and where they go."""

    layout: BlockLayout
    input_group: InputGroup
    scheme: QuantScheme
    head_size: int

    @property
    def is_possible(self) -> bool:
        return self.scheme.smoothed and (self.scheme.stores_pre_quant_scale or self.input_group.prev_op is not None)

    @property
    def folds_into_values(self) -> bool:
        return (
            not self.scheme.stores_pre_quant_scale
            and bool(self.input_group.prev_op)
            and self._prev_op.rows[-1].kind == "kv_heads"
        )

    @property
    def _prev_op(self) -> Module:
        assert self.input_group.prev_op
        return self.layout.block.module(self.input_group.prev_op)

    def feasible(self, pre_quant_scale: Tensor) -> Tensor:
        """The nearest scale that can be folded. Query heads that read one value head have to share their factors."""
        pre_quant_scale = pre_quant_scale.clamp(*_PRE_SCALE_RANGE)
        if not self.folds_into_values:
            return pre_quant_scale
        by_head = self._by_value_head(pre_quant_scale)
        return by_head.log().mean(1, keepdim=True).exp().expand_as(by_head).flatten()

    def as_stored(self, tensors: BlockTensors, pre_quant_scale: Tensor) -> Tensor:
        """The scale as the files will really hold it, which is what the weights have to undo."""
        dtype = getattr(torch, self.layout.dtype)
        if self.scheme.stores_pre_quant_scale:
            return pre_quant_scale.to(dtype).float()
        if not (offset := self._prev_op.offset):
            return pre_quant_scale
        # A small gain is stored as nearly -1, where 16 bits are coarse.
        gain = tensors[self._prev_op.key]["weight"].float() + offset
        actual = ((gain * pre_quant_scale - offset).to(dtype).float() + offset) / gain
        return torch.where(actual.isfinite() & (actual > 0), actual, 1.0)

    def for_prev_op(self, pre_quant_scale: Tensor) -> Tensor:
        """The factor for each output channel of the module that absorbs the scale."""
        return self._by_value_head(pre_quant_scale)[:, 0].flatten() if self.folds_into_values else pre_quant_scale

    def apply(self, weights: ScaledWeights, pre_quant_scale: Tensor) -> None:
        # Once the module before is rescaled, the readers that stay in floats have to undo that too.
        quantized = [key for key in self.input_group.linears if key in self.layout.schemes]
        for key in quantized if self.scheme.stores_pre_quant_scale else self.input_group.linears:
            weights.column_divisors[key] = pre_quant_scale
            if self.scheme.stores_pre_quant_scale:
                weights.tensors[key]["pre_quant_scale"] = pre_quant_scale
        if self.scheme.stores_pre_quant_scale:
            return
        prev_ops = [
            self._prev_op,
            *([self.layout.block.module(self.input_group.beside)] if self.input_group.beside else []),
        ]
        for module, factors in zip(prev_ops, self.for_prev_op(pre_quant_scale).chunk(len(prev_ops)), strict=True):
            _rescale(weights, module, factors)

    def _by_value_head(self, pre_quant_scale: Tensor) -> Tensor:
        head_size = self.input_group.head_size or self.head_size
        return pre_quant_scale.view(self._prev_op.rows[-1].size // head_size, -1, head_size)


def _rescale(weights: ScaledWeights, module: Module, last_span: Tensor) -> None:
    factors, tensors = last_span, weights.tensors[module.key]
    if len(module.rows) > 1:
        factors = last_span.new_ones(module.shape[0])
        factors[[row for stretch in module.stored_rows(len(module.rows) - 1) for row in stretch]] = last_span
    for content, value in tensors.items():
        if value.ndim == 2:
            weights.row_factors[module.key] = factors
        else:
            offset = module.offset if content == "weight" else 0
            tensors[content] = (value.to(factors.device).float() + offset) * factors - offset
