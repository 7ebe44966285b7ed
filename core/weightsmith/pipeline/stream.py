"""Streams a model's blocks one at a time. It downloads their files, reads ahead, and frees each block after its use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Self

from ..architecture import Block
from ..events import Listener
from ..formats.quantize import BlockTensors
from ..sources.hub.downloads import Downloads
from ..sources.model import Model
from ..sources.source import StoredFile
from ..sources.tensors import SourceWeights


@dataclass(frozen=True)
class Step:
    """One block's turn in a job. A resume file records the number of the first step that is not yet done."""

    number: int
    block: Block
    owner: Model  # whose files hold the block

    @classmethod
    def of_blocks(cls, model: Model, blocks: Iterable[Block], start: int = 0) -> list[Self]:
        return [cls(number, block, model) for number, block in enumerate(blocks, start)]

    @property
    def files(self) -> list[StoredFile]:
        names = (name for module in self.block.modules for name in self.block.stored_shapes(module))
        places = map(self.owner.stored_as, names)
        return list(dict.fromkeys(file for source, name in places for file in source.files_of(name)))


@dataclass(frozen=True)
class Layer:
    """A step with its block's float tensors in memory."""

    step: Step
    tensors: BlockTensors
    source: SourceWeights  # for what is read only in parts, such as embedding tables


@contextmanager
def open_weights(
    model: Model, steps: Sequence[Step], listen: Listener, *, discard: bool = False
) -> Iterator[SourceWeights]:
    """The model's weights, whose files are downloaded in the order in which these steps need them."""
    needs = {step.number: step.files for step in steps}
    own_first = next((step for step in steps if step.owner is model), None)
    if own_first and own_first.block.kind == "embeddings":  # they are looked up in the very first step
        needs[steps[0].number] = list(dict.fromkeys([*steps[0].files, *own_first.files]))
    with Downloads(needs, listen, discard=discard) as downloads:
        yield SourceWeights(model, downloads)


def stream_layers(
    source: SourceWeights,
    steps: Sequence[Step],
    read: Callable[[Step], BlockTensors],
    announce: Callable[[Step], None],
    *,
    reads_ahead: bool = False,
) -> Iterator[Layer]:
    """Yields each step with what `read` gives for it. Its tensors are dropped when the next one is asked for.

    With `reads_ahead`, another thread reads the next block meanwhile, unless that block has experts.
    """
    reader = ThreadPoolExecutor(1)
    ahead: Future[BlockTensors] | None = None
    try:
        for step, following in zip_longest(steps, steps[1:]):
            announce(step)
            layer, ahead = Layer(step, ahead.result() if ahead else read(step), source), None
            if reads_ahead and following and not any(module.is_routed for module in following.block.modules):
                ahead = reader.submit(read, following)
            yield layer
            layer.tensors.clear()
            source.downloads.finish(step.number)
    finally:
        reader.shutdown(wait=False)
