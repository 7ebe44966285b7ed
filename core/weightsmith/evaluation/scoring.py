"""Scores models that have passed all their layers against the source, by what they output."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import Refused
from ..formats.quantize import BlockTensors
from ..report import Quality
from ..sources.model import Model
from ..sources.repository import read_document
from ..targets.layout import BlockLayout
from .metrics import scores
from .model_stream import ModelStream

_PASSAGES_IN_A_WINDOW, _RETRIEVAL_TEMPERATURE = 32, 0.05


class AtHead(NamedTuple):
    """A model whose hidden states have come through all layers, with what follows those."""

    stream: ModelStream
    head: BlockLayout
    tensors: BlockTensors

    def logits(self, count: int, *, drop_last: bool) -> Iterator[Tensor]:
        return self.stream.logits(self.stream.load(self.head, self.tensors), count, drop_last=drop_last)


def qualities(model: Model, source: AtHead, others: Sequence[AtHead], targets: Tensor, text: str) -> list[Quality]:
    """The quality of each of the `others`. `targets` are the tokens that a model of text should predict."""
    architecture, device = model.architecture, source.stream.runner.device
    count = architecture.head_block.module("head").shape[0]
    if architecture.output == "embedding":
        expected, *found = (_embeddings(one, takes_mean=_pools_by_mean(model)) for one in (source, *others))
        cosines = [{"cosine": float((expected * one).sum(-1).mean())} for one in found]
        return _of_choices(_similarities(expected), list(map(_similarities, found)), cosines, text)
    if architecture.output == "scores":
        expected, *found = (torch.cat(list(one.logits(count, drop_last=False))) for one in (source, *others))
        errors = [{"score_error": float((one - expected).square().mean().sqrt() / expected.std())} for one in found]
        return _of_choices(_as_classes(expected), list(map(_as_classes, found)), errors, text)
    logits = [one.logits(count, drop_last=True) for one in others]
    return scores(source.logits(count, drop_last=True), logits, targets.to(device), text)


def _of_choices(expected: Tensor, found: list[Tensor], figures: list[dict[str, float]], text: str) -> list[Quality]:
    """KL and top-1 agreement of logits [cases, choices] that are not those of tokens."""
    no_targets = torch.full((len(expected),), -1, device=expected.device)
    measured = scores(iter([expected]), [iter([one]) for one in found], no_targets, text)
    no_perplexity = {"perplexity": None, "source_perplexity": None}
    return [one.model_copy(update=no_perplexity | more) for one, more in zip(measured, figures, strict=True)]


def _embeddings(one: AtHead, *, takes_mean: bool) -> Tensor:
    """Unit vectors [windows, passages, hidden]. Attention is causal, so each start of a window is a passage."""
    states = one.stream.runner.head_input(one.head.block, one.tensors).run(one.stream.hidden, 1)
    states = states.cumsum(1) if takes_mean else states
    step = max(1, states.shape[1] // _PASSAGES_IN_A_WINDOW)
    return nn.functional.normalize(states[:, step - 1 :: step], dim=-1)


def _similarities(embeddings: Tensor) -> Tensor:
    """The logits [passages, candidates] with which each passage would retrieve those of the other windows."""
    windows = torch.arange(len(embeddings), device=embeddings.device).repeat_interleave(embeddings.shape[1])
    rows = embeddings.flatten(0, 1)
    is_other = (
        windows[:, None] != windows
        if len(embeddings) > 1
        else ~torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    )
    return (rows @ rows.T)[is_other].view(len(rows), -1) / _RETRIEVAL_TEMPERATURE


def _as_classes(values: Tensor) -> Tensor:
    """A single score is the logit of "relevant" against "not relevant"."""
    return nn.functional.pad(values, (0, 1)) if values.shape[1] == 1 else values


def _pools_by_mean(model: Model) -> bool:
    for folder in (folder for folder in model.repository.folders if folder.endswith("Pooling")):
        with suppress(Refused):
            settings = read_document(model.repository.inside(folder), "config.json")
            return bool(settings.get("pooling_mode_mean_tokens") or settings.get("pooling_mode") == "mean")
    return False
