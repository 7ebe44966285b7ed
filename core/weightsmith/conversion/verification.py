"""Compare the files as written with the source, a layer at a time, quantizing activations as the runtime would."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import isfinite
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..calibration.runner import LoadedBlock, Runner, default_batch_size
from ..calibration.samples import Samples
from ..events import Listener, Progress
from ..files import read_json_object
from ..formats.rounding import ModuleTensors, round_activations
from ..formats.scheme import Numbers, Scheme
from ..report import BROKEN_KL, Quality
from ..sources.model import Model
from ..sources.tensors import SourceWeights
from ..targets.codec import BlockTensors
from ..targets.layout import BlockLayout, Layout
from .checkpoint import CheckpointReader

_LOGITS_AT_ONCE = 2**23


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
        written = read_json_object(folder / "config.json")
        # Rank files have a config of their own kind, which transformers cannot build from.
        self._config = written if "model_type" in written else model.runnable_config

    def quality(self, samples: Samples, text: str, listen: Listener) -> Quality:
        tokens = torch.tensor(samples.windows)
        targets = tokens[:, 1:].flatten()
        sums, done = torch.zeros(4, dtype=torch.float64, device=self._device), 0
        for expected, found in self.logits(tokens, listen, drop_last=True):
            sums += _scores(expected, found, targets[done : done + len(expected)].to(self._device))
            done += len(expected)
        kl, source_loss, loss, agreed = sums / done
        listen(Progress("verify", len(self._layout.blocks), len(self._layout.blocks)))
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
        embeddings, *layers, head = self._layout.blocks
        steps, batch_size = len(self._layout.blocks), default_batch_size(length)

        def start(config: dict[str, Any], tables: BlockTensors) -> Stream:
            runner = Runner(config, architecture, device, length)
            return Stream(runner, runner.embed(tables, tokens))

        listen(Progress("verify", 0, steps, embeddings.block.name))
        source = start(self._model.runnable_config, self._source.read(embeddings.block, device))
        written = start(self._config, self._reader.read(embeddings, device))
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

    def _from_source(self, stream: Stream, layout: BlockLayout) -> LoadedBlock:
        return stream.runner.load(layout.block, self._source.read(layout.block, self._device))

    def _from_files(self, stream: Stream, layout: BlockLayout) -> LoadedBlock:
        tensors = self._reader.read(layout, self._device)
        if layout is self._layout.blocks[-1] and "head" not in tensors:
            tensors["head"] = self._reader.read(self._layout.blocks[0], self._device)["embedding"]
        loaded = stream.runner.load(layout.block, tensors)
        for role, scheme in layout.schemes.items():
            loaded.linears[role].register_forward_pre_hook(partial(_as_served, scheme, tensors[role]))
        if layout.cache:
            loaded.cache_hook = partial(_as_cached, layout.cache, tensors["cache"])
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
