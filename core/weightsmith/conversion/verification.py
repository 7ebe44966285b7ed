"""Compare the files as written with the source, a layer at a time, quantizing activations as the runtime would."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path

import torch
from torch import Tensor, nn

from ..architecture import CACHE, Architecture
from ..calibration.samples import Samples
from ..errors import Failed
from ..events import Listener, Progress
from ..files import read_json_object
from ..formats.rounding import BlockTensors, ModuleTensors, round_activations
from ..formats.scheme import Numbers, Scheme
from ..report import BROKEN_KL, Quality
from ..running.runner import LoadedBlock, Runner, default_batch_size
from ..sources.model import Model
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout, Layout
from .checkpoint import CheckpointReader

_LOGITS_AT_ONCE = 2**22


def is_broken(quality: Quality) -> bool:
    return not isfinite(quality.kl) or quality.kl > BROKEN_KL


@dataclass
class Stream:
    """The same tokens on their way through one of the two models."""

    runner: Runner
    hidden: Tensor


class Comparison:
    def __init__(self, model: Model, source: SourceWeights, layout: Layout, folder: Path, device: torch.device) -> None:
        self._model, self._source, self._layout, self._device = model, source, layout, device
        self._reader = CheckpointReader(folder, layout)
        config = read_json_object(folder / layout.folder / "config.json")
        # Rank files have a config of their own kind, which nothing here can build a model from.
        self._written = model.described_by(config) if layout.is_whole_model else model.architecture
        self._blocks = [block for block in layout.blocks if block.block.kind != "carried"]

    def quality(self, samples: Samples, text: str, listen: Listener) -> Quality:
        self._check_carried()
        tokens = torch.tensor(samples.windows)
        targets = tokens[:, 1:].flatten()
        sums, done = torch.zeros(4, dtype=torch.float64, device=self._device), 0
        for expected, found in self.logits(tokens, listen, drop_last=True):
            sums += _scores(expected, found, targets[done : done + len(expected)].to(self._device))
            done += len(expected)
        kl, source_loss, loss, agreed = sums / done
        listen(Progress("verify", len(self._blocks), len(self._blocks)))
        return Quality(
            kl=float(kl.clamp(min=0)),
            perplexity=float(loss.exp()),
            source_perplexity=float(source_loss.exp()),
            top1=float(agreed),
            tokens=done,
            text=text,
        )

    def logits(self, tokens: Tensor, listen: Listener, *, drop_last: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
        """The source's logits and the checkpoint's, a few positions at a time."""
        architecture, device, length = self._model.architecture, self._device, tokens.shape[1]
        embeddings, *layers, head = self._blocks
        steps, batch_size = len(self._blocks), default_batch_size(length)

        def start(described: Architecture, tables: BlockTensors) -> Stream:
            runner = Runner(described, device)
            return Stream(runner, runner.embed(embeddings.block, tables, tokens))

        listen(Progress("verify", 0, steps, embeddings.block.name))
        source = start(architecture, self._source.read(embeddings.block, device))
        written = start(self._written, self._reader.read(embeddings, device))
        for done, layer in enumerate(layers, start=1):
            listen(Progress("verify", done, steps, layer.block.name))
            source.hidden = self._from_source(source, layer).run(source.hidden, batch_size)
            written.hidden = self._from_files(written, layer).run(written.hidden, batch_size)

        listen(Progress("verify", steps - 1, steps, head.block.name))
        at_once, vocabulary = max(64, _LOGITS_AT_ONCE // architecture.vocabulary), architecture.vocabulary
        expected, found = (
            loaded.batches(stream.hidden[:, : length - drop_last].flatten(0, 1), at_once)
            for loaded, stream in (
                (self._from_source(source, head), source),
                (self._from_files(written, head), written),
            )
        )
        yield from zip(expected, (logits[:, :vocabulary] for logits in found), strict=True)

    def _check_carried(self) -> None:
        for layout in self._layout.blocks[len(self._blocks) :]:
            source, written = self._source.read(layout.block, self._device), self._reader.read(layout, self._device)
            for name, tensors in written.items():
                if not torch.equal(tensors["tensor"], source[name]["tensor"]):
                    raise Failed(f"{name} is not the source's.", "The checkpoint is damaged: convert it again.")

    def _from_source(self, stream: Stream, layout: BlockLayout) -> LoadedBlock:
        return stream.runner.load(layout.block, self._source.read(layout.block, self._device))

    def _from_files(self, stream: Stream, layout: BlockLayout) -> LoadedBlock:
        tensors = self._reader.read(layout, self._device)
        if layout.block.kind == "head" and "head" not in tensors:
            tensors["head"] = self._reader.read(self._layout.blocks[0], self._device)["embedding"]
        loaded = stream.runner.load(layout.block, tensors)
        for key, scheme in layout.schemes.items():
            loaded.linears[key].register_forward_pre_hook(partial(_as_served, scheme, tensors[key]))
        if layout.cache:
            loaded.cache_hook = partial(_as_cached, layout.cache, tensors[CACHE])
        return loaded


def _as_served(scheme: Scheme, tensors: ModuleTensors, linear: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    inputs = arguments[0] * tensors["pre_scale"] if "pre_scale" in tensors else arguments[0]
    return round_activations(scheme.inputs, inputs, tensors.get("input_scale")) if scheme.inputs else inputs


def _as_cached(numbers: Numbers, scales: ModuleTensors, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    shared = scales.get("cache_scale")
    return (
        round_activations(numbers, keys, scales.get("key_scale", shared)),
        round_activations(numbers, values, scales.get("value_scale", shared)),
    )


def _scores(expected: Tensor, found: Tensor, targets: Tensor) -> Tensor:
    """Summed over positions: KL, each model's loss on the true next token, and agreement on the likeliest one."""
    expected, found = expected.log_softmax(-1), found.log_softmax(-1)
    losses = [-log_odds.gather(1, targets[:, None]).sum() for log_odds in (expected, found)]
    agreed = (expected.argmax(-1) == found.argmax(-1)).sum()
    return torch.stack([(expected.exp() * (expected - found)).sum(), *losses, agreed.float()])
