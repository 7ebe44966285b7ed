"""Gathers what an EAGLE-3 draft reads, by passing tokens through its base model a layer at a time."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..compute.activations import ActivationCache
from ..compute.placement import Placement
from ..compute.transfer import upload
from ..models.runners import runner_for
from ..models.speculative.eagle import DraftArchitecture
from ..sources.model import Model
from .stream import Layer, Step


def base_steps(model: Model) -> list[Step]:
    """The steps through the base model that come before a draft's own. Any other model has none."""
    if not (model.base and isinstance(model.architecture, DraftArchitecture)):
        return []
    base = model.base.architecture
    blocks = (base.embedding_block, *map(base.layer_block, range(max(model.architecture.taps))))
    return Step.of_blocks(model.base, (replace(block, name=f"the base's {block.name}") for block in blocks))


class BasePass:
    """Between layers, its states hold side by side: the draft's embedding, the tapped states so far, and the newest."""

    def __init__(self, model: Model, placement: Placement) -> None:
        assert model.base and isinstance(model.architecture, DraftArchitecture)
        self._draft, self._placement, self._width = model.architecture, placement, model.base.architecture.hidden
        self._runner = runner_for(model.base.architecture, placement.device, placement.dtype)

    def through(
        self, layer: Layer, tokens: Tensor, states: ActivationCache | None, batch_size: int
    ) -> Iterator[Tensor]:
        """The states after one of `base_steps`. After the last of them, they are the draft's input."""
        block, base, device = layer.step.block, layer.source.base, self._placement.device
        assert base
        if block.layer is None:
            look_up = (layer.source if self._draft.embeddings else base).embedding_parts(device)[1]["embedding"]
            for window, hidden in zip(tokens, self._runner.embed(*base.embedding_parts(device), tokens), strict=True):
                yield self._before(0, upload(look_up(window[None]), device).float(), hidden)
            return
        assert states
        loaded = self._runner.load(block, base.read(block, self._placement))
        for batch in states.batches(batch_size):
            kept, hidden = upload(batch, device).split([batch.shape[-1] - self._width, self._width], dim=-1)
            yield self._before(block.layer + 1, kept, loaded(hidden.contiguous()))

    def _before(self, layer: int, kept: Tensor, hidden: Tensor) -> Tensor:
        taps = self._draft.taps
        if layer < max(taps):
            return torch.cat((kept, *[hidden] * (1 + (layer in taps))), dim=-1)
        distinct = sorted(set(taps))
        sizes = [self._draft.hidden, *[self._width] * len(distinct)]
        embedded, *tapped = torch.cat((kept, hidden), dim=-1).split(sizes, dim=-1)
        # As in training and serving, each position's states meet the token that follows it.
        return torch.cat((embedded[:, 1:], *(tapped[distinct.index(tap)][:, :-1] for tap in taps)), dim=-1)
