"""Measures several formats in one pass over the weights. They share the statistics, and nothing is written."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ..algorithms.calibration_pass import LayerStats
from ..algorithms.interface import QuantizedLayer
from ..compute.placement import Placement
from ..compute.snapshots import temporary_snapshots
from ..data.samples import Packer
from ..events import Listener, Progress
from ..formats.quantize import BlockTensors
from ..models.runner import Runner
from ..models.runners import runner_for
from ..pipeline.algorithms import algorithms_of
from ..pipeline.calibrator import Calibrator
from ..pipeline.device import computing_on, plan_placement
from ..pipeline.gradients import Gradients
from ..pipeline.reading import check_block
from ..pipeline.sampling import calibration_samples, verification_samples
from ..pipeline.sequential import Branch, Sink, quantize_layers
from ..pipeline.stream import Layer, Step, open_weights, stream_layers
from ..planning.estimates.workload import default_batch_size
from ..planning.plan import Calibrate, Work
from ..recipe import Recipe
from ..report import Quality
from ..sources.hub.access import HubAccess
from ..targets.codec import encode
from ..targets.layout import BlockLayout
from .model_stream import ModelStream
from .reader import as_multiplied
from .scoring import AtHead, qualities


class _Candidate:
    """One format's model, whose blocks are decoded from the bytes that its files would have."""

    def __init__(self, layouts: Sequence[BlockLayout], runner: Runner) -> None:
        held: dict[str, BlockTensors] = {}  # the newest block of each kind
        self.layouts, self.held = layouts, held
        self.stream = ModelStream(runner, lambda layout: held[layout.block.kind])


class _Scorer(Sink):
    """Takes the held-out tokens through each quantized block, and through the source's."""

    def __init__(self, works: Sequence[Work], held_out: Tensor, text: str, placement: Placement) -> None:
        self._runner = runner_for(works[0].model.architecture, placement.device)
        self._candidates = {work.recipe.format: _Candidate(work.layout.blocks, self._runner) for work in works}
        self._first = next(iter(self._candidates.values())).layouts[0]
        self._tokens, self._text, self._placement = held_out, text, placement
        self._batch_size, self._hidden = default_batch_size(held_out.shape[1]), torch.empty(0)
        self.qualities: list[Quality] = []

    def accept(self, layer: Layer, name: str, result: QuantizedLayer, stats: LayerStats) -> None:
        candidate, layout = self._candidates[name], result.layout
        stored = dict(encode(layout, result.tensors))
        candidate.held[layout.block.kind] = as_multiplied(layout, stored.pop, self._placement)
        if layout.block.kind == "embeddings":
            candidate.stream.hidden = candidate.stream.embedder(layout)(self._tokens)
        elif layout.block.kind == "layer":
            candidate.stream.advance(layout, self._batch_size)
            del candidate.held["layer"]

    def finish(self, layer: Layer) -> None:
        block, source = layer.step.block, ModelStream.of_source(self._runner, layer.source, self._placement)
        if block.kind == "embeddings":
            self._hidden = source.embedder(self._first)(self._tokens)
        elif block.kind == "layer":
            self._hidden = self._runner.load(block, layer.tensors).run(self._hidden, self._batch_size)
        else:
            source.hidden, found = self._hidden, []
            for candidate in self._candidates.values():
                stream, layout = candidate.stream, candidate.layouts[layer.step.number]
                found.append(AtHead(stream, layout, stream.head_tensors(layout, candidate.layouts[0])))
            expected, targets = AtHead(source, found[0].head, layer.tensors), self._tokens[:, 1:].flatten()
            self.qualities = qualities(layer.step.owner, expected, found, targets, self._text)


def compare_formats(works: Sequence[Work], text: Path | None, access: HubAccess, listen: Listener) -> list[Quality]:
    """The quality of each of these conversions of one model, as the conversion itself would report it."""
    model, recipe = works[0].model, works[0].recipe
    steps = Step.of_blocks(model, model.architecture.blocks())[: model.architecture.layers + 2]
    with computing_on(recipe.device, recipe.max_memory, listen) as device:
        placement, packer = plan_placement(recipe, model, device, None), Packer(model, access)
        held_out = torch.tensor(verification_samples(packer, model, text, access, recipe, listen).windows)
        scorer = _Scorer(works, held_out, str(text or "builtin"), placement)
        branches = _branches(works, steps, placement, packer, access, listen)
        listen(Progress("prepare", 1, 1))
        with open_weights(model, steps, listen, discard=recipe.discard_shards) as source, ExitStack() as stack:

            def with_gradients(branch: Branch) -> Branch:
                if not (branch.needs_gradients and branch.calibrator):
                    return branch
                calibrator, snapshots = branch.calibrator, stack.enter_context(temporary_snapshots())
                gradients = Gradients(calibrator.recipe, calibrator.tokens, placement, snapshots)
                gradients.measure(Step.of_blocks(model, branch.blocks.values()), source, listen)
                return replace(branch, sensitivity=gradients.sensitivity)

            def read(step: Step) -> BlockTensors:
                check_block(step.block, tensors := source.read(step.block, placement), recipe.dtype)
                return tensors

            def announce(step: Step) -> None:
                listen(Progress("compare", step.number, len(steps), step.block.name))

            quantize_layers(stream_layers(source, steps, read, announce), list(map(with_gradients, branches)), scorer)
    listen(Progress("compare", len(steps), len(steps)))
    return scorer.qualities


def _branches(
    works: Sequence[Work], steps: list[Step], placement: Placement, packer: Packer, access: HubAccess, listen: Listener
) -> list[Branch]:
    """One branch for each way in which the formats pad the layers.

    Padding changes the order of sums, and so their last bits. That is enough to tip roundings, so statistics from
    another width would not give the figures that a conversion reports.
    """

    @cache
    def drawn() -> tuple[Recipe, Tensor]:
        recipe, task = next((work.recipe, work.task) for work in works if isinstance(work.task, Calibrate))
        samples, settings = calibration_samples(packer, task.data, access, listen)
        return recipe.changed(calibration=settings), torch.tensor(samples.windows)

    def branch(alike: list[Work]) -> Branch:
        own = {work.recipe.format: algorithms_of(work, placement) for work in alike}
        blocks = {step.number: alike[0].layout.blocks[step.number].block for step in steps}
        algorithms = {number: {name: own[name][number] for name in own} for number in blocks}
        return Branch.of(placement, lambda: Calibrator(alike[0].model, *drawn(), placement, listen), blocks, algorithms)

    by_shapes: dict[object, list[Work]] = {}
    for work in works:
        layouts = work.layout.blocks[: len(steps)]
        by_shapes.setdefault(tuple(m.shape for layout in layouts for m in layout.block.modules), []).append(work)
    return list(map(branch, by_shapes.values()))
