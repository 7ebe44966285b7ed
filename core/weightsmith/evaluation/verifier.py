"""Runs the source and a checkpoint side by side, a layer at a time, and scores the checkpoint's logits."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, Self

import torch
from torch import Tensor

from ..architecture import Architecture
from ..compute.placement import ON_HOST, Placement
from ..compute.snapshots import Snapshots
from ..compute.transfer import HOST
from ..data.samples import Samples
from ..errors import Failed
from ..events import Listener, Notice, Progress
from ..files import read_json_object
from ..formats.quantize import BlockTensors
from ..models.runners import runner_for
from ..pipeline.speculative import base_steps
from ..pipeline.stream import Step, stream_layers
from ..planning.estimates.workload import default_batch_size
from ..report import Quality
from ..sources.model import Model
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout, Layout
from . import speculative
from .model_stream import ModelStream
from .reader import CheckpointReader
from .scoring import AtHead, qualities


class Reader(Protocol):
    def read(self, block: BlockLayout, placement: Placement) -> BlockTensors:
        """The block with real numbers for weights."""


class Verifier:
    def __init__(
        self,
        model: Model,
        source: SourceWeights,
        layout: Layout,
        reader: Reader,
        written: Architecture,
        device: torch.device,
    ) -> None:
        """`written` is the model as the checkpoint's own config describes it."""
        self._model, self._weights, self._placement = model, source, Placement(device)
        self.blocks = [block for block in layout.blocks if block.block.kind in ("embeddings", "layer", "head")]
        self._further = layout.blocks[len(self.blocks) :]
        self._steps = Step.of_blocks(model, (layout.block for layout in self.blocks), len(base_steps(model)))
        self.source = ModelStream.of_source(runner_for(model.architecture, device), source, self._placement)
        self.written = ModelStream(runner_for(written, device), partial(reader.read, placement=self._placement))
        self.largest_batch = 2**31
        self.source_states: Tensor | None = None  # after the source's last layer, where the conversion has found them
        self.snapshots: Snapshots | None = None  # where to save how far it has come

    @classmethod
    def of_folder(cls, model: Model, source: SourceWeights, layout: Layout, folder: Path, device: torch.device) -> Self:
        reader, config = CheckpointReader(folder, layout), read_json_object(folder / layout.folder / "config.json")
        # Files that are not a whole model have a config of their own kind, which transformers cannot build from.
        written = model.described_by(config) if layout.is_whole_model else model.architecture
        return cls(model, source, layout, reader, written, device)

    def quality(self, samples: Samples, text: str, listen: Listener) -> Quality:
        tokens, streams, architecture = torch.tensor(samples.windows), [self.written], self._model.architecture
        if any(block.cache for block in self.blocks):
            streams.append(replace(self.written, rounds_cache=False))
        source, *written = self._at_head(streams, tokens, listen)
        targets = tokens[:, 1:].flatten()
        if not architecture.stands_alone:
            targets = speculative.guessed_tokens(architecture, self._weights, tokens)
        quality, *without_cache = qualities(self._model, source, written, targets, text)
        del source, written
        quality.kl_without_cache = without_cache[0].kl if without_cache else None
        if extra_heads := [block for block in self._further if block.block.kind == "extra_head"]:
            quality.draft_top1 = speculative.heads_agreement(self.source, self.written, self.blocks[-1], extra_heads)
        elif not architecture.stands_alone:
            quality.draft_top1 = quality.top1
        self._check_passthrough()
        listen(Progress("verify", total := self._steps[-1].number + 1, total))
        return quality

    def logits(self, tokens: Tensor, listen: Listener) -> Iterator[tuple[Tensor, ...]]:
        """The source's logits and the checkpoint's, a few positions at a time."""
        count = self._model.architecture.head_block.module("head").shape[0]
        return zip(
            *(one.logits(count, drop_last=False) for one in self._at_head([self.written], tokens, listen)), strict=True
        )

    def _at_head(self, written: list[ModelStream], tokens: Tensor, listen: Listener) -> list[AtHead]:
        """Takes the tokens through all layers of the source, which comes first, and of the written models."""

        def announce(step: Step) -> None:
            listen(Progress("verify", step.number, self._steps[-1].number + 1, step.block.name))

        streams, (embeddings, *_, head) = [self.source, *written], self.blocks
        batch_size, given = min(default_batch_size(tokens.shape[1]), self.largest_batch), None
        running, steps, name = streams, self._steps[:-1], f"verification-{Samples(tokens.tolist()).sha256}"
        if self.source_states is not None:
            self.source.hidden, running = self.source_states, written
        saved = self.snapshots.load(name) if self.snapshots and name in self.snapshots else {}
        if len(saved) == len(running) + 1:
            steps = steps[int(saved["done"]) :]
            listen(Notice(f"Resuming the verification after {self._steps[int(saved['done']) - 1].block.name}."))
            for number, stream in enumerate(running):
                stream.hidden = saved[str(number)]
        elif self._model.base:
            given = speculative.states_of_base(
                self._model, self._weights, tokens, self._placement, batch_size, announce
            )
        # Each stream reads its own tensors, so that only one of them holds a layer at a time.
        for layer in stream_layers(self._weights, steps, lambda step: {}, announce):
            layout = self.blocks[index := layer.step.number - self._steps[0].number]
            for stream in running:
                if layout is embeddings:
                    stream.hidden = stream.embedder(layout)(tokens) if given is None else given
                else:
                    stream.advance(layout, batch_size)
            if self.snapshots and self.snapshots.is_rested:
                states = {str(number): stream.hidden for number, stream in enumerate(running)}
                self.snapshots.save(name, states | {"done": torch.tensor(index + 1)})
        announce(self._steps[-1])
        heads = [self.source.read(head), *[self.written.head_tensors(head, embeddings)] * len(written)]
        return [AtHead(stream, head, tensors) for stream, tensors in zip(streams, heads, strict=True)]

    def _check_passthrough(self) -> None:
        """Fails unless the tensors that text does not pass through were copied bit for bit."""
        for layout in (layout for layout in self._further if layout.block.kind == "passthrough"):
            source = self._weights.read(layout.block, ON_HOST)
            for name, tensors in self.written.read(layout).items():
                pair = (tensors["tensor"].to(HOST), source[name]["tensor"])
                if not torch.equal(*(tensor.reshape(-1).view(torch.uint8) for tensor in pair)):
                    raise Failed(f"{name} is not the source's.", "The checkpoint is damaged: convert it again.")
