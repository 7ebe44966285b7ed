"""Smoothing: a linear's input channels are multiplied by a pre-scale, and its weight's columns divided by it.

Where the files cannot hold the pre-scale, the module that produces the input absorbs it. Either way the block
computes what it did before.
"""

from dataclasses import dataclass

from torch import Tensor

from ..architecture import Block, Feed
from ..formats.scheme import Scheme
from ..targets.codec import BlockTensors

# Keeps pre-scales, and what absorbs them, well inside float16.
_PRE_SCALE_RANGE = (1e-4, 1e4)


@dataclass(frozen=True)
class Smoother:
    block: Block
    feed: Feed
    scheme: Scheme
    head_size: int

    @property
    def possible(self) -> bool:
        return self.scheme.smoothed and (self.scheme.keeps_pre_scale or self.feed.producer is not None)

    @property
    def folds_into_values(self) -> bool:
        producer = self.feed.producer
        return not self.scheme.keeps_pre_scale and bool(producer) and self._produced_span_kind == "kv_heads"

    @property
    def _produced_span_kind(self) -> str:
        assert self.feed.producer
        return self.block.module(self.feed.producer).rows[-1].kind

    def feasible(self, pre_scale: Tensor) -> Tensor:
        """Query heads that read one value head have to share their factors."""
        pre_scale = pre_scale.clamp(*_PRE_SCALE_RANGE)
        if not self.folds_into_values:
            return pre_scale
        by_head = self._by_value_head(pre_scale)
        return by_head.log().mean(1, keepdim=True).exp().expand_as(by_head).flatten()

    def produced(self, pre_scale: Tensor) -> Tensor:
        """The factor for each of the producer's channels."""
        return self._by_value_head(pre_scale)[:, 0].flatten() if self.folds_into_values else pre_scale

    def apply(self, tensors: BlockTensors, pre_scale: Tensor) -> None:
        for role in self.feed.linears:
            tensors[role]["weight"] = tensors[role]["weight"].float() / pre_scale
            if self.scheme.keeps_pre_scale:
                tensors[role]["pre_scale"] = pre_scale
        if self.scheme.keeps_pre_scale:
            return
        assert self.feed.producer
        producer, factors = tensors[self.feed.producer], self.produced(pre_scale)
        for content, value in producer.items():
            value = producer[content] = value.float().clone()
            value[-len(factors) :] *= factors[:, None] if value.ndim == 2 else factors

    def _by_value_head(self, pre_scale: Tensor) -> Tensor:
        assert self.feed.producer
        value_heads = self.block.module(self.feed.producer).rows[-1].size // self.head_size
        return pre_scale.view(value_heads, -1, self.head_size)
