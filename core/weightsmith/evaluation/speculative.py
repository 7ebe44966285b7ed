"""What verification does differently for an EAGLE-3 draft, and for Medusa heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..architecture import Architecture
from ..compute.activations import OffloadPolicy
from ..compute.placement import Placement
from ..errors import Failed
from ..pipeline.speculative import BasePass, base_steps
from ..pipeline.stream import Step, stream_layers
from ..sources.model import Model
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout
from .model_stream import ModelStream


def states_of_base(
    model: Model,
    source: SourceWeights,
    tokens: Tensor,
    placement: Placement,
    batch_size: int,
    announce: Callable[[Step], None],
) -> Tensor:
    """A draft's input for these tokens, which both its float and its quantized form get."""
    passing, states = BasePass(model, placement), None
    for layer in stream_layers(source, base_steps(model), lambda step: {}, announce):
        states = OffloadPolicy().keep(passing.through(layer, tokens, states, batch_size), len(tokens))
    assert states
    return states.whole()


def guessed_tokens(draft: Architecture, source: SourceWeights, tokens: Tensor) -> Tensor:
    """The tokens that a draft should guess: each is the one after next, by its place in the draft's vocabulary."""
    if "d2t" not in draft.tail.by_key:
        return tokens[:, 2:].flatten()
    offsets = source.tensor("d2t").long()
    own = torch.arange(len(offsets))
    if not ((own + offsets >= 0) & (own + offsets < draft.vocabulary)).all():
        raise Failed("The draft's d2t points outside the vocabulary.", "Get the draft again.")
    places = torch.full((draft.vocabulary,), -1).index_put_((own + offsets,), own)
    return places[tokens[:, 2:].flatten()]


def heads_agreement(
    source: ModelStream, written: ModelStream, head: BlockLayout, extra_heads: Sequence[BlockLayout]
) -> float:
    """The share of guesses on which the written Medusa heads agree with the source's. Both have passed all layers."""
    streams, vocabulary, agreed = (source, written), source.runner.architecture.vocabulary, []
    for stream in streams:
        stream.hidden = stream.runner.head_input(head.block, stream.read(head)).run(stream.hidden, 1)
    for layout in extra_heads:
        logits = (one.logits(one.load(layout, one.read(layout)), vocabulary, drop_last=False) for one in streams)
        agreed += [one.argmax(-1) == other.argmax(-1) for one, other in zip(*logits, strict=True)]
    return float(torch.cat(agreed).float().mean())
