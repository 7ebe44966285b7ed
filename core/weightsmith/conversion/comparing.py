"""Measures several formats in one pass over the weights. They share the statistics, and nothing is written."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path

import torch
from torch import Tensor

from ..calibration.measuring import Measurements
from ..calibration.quantizer import BlockQuantizer
from ..calibration.samples import Packer
from ..events import Listener, Progress
from ..formats.rounding import BlockTensors
from ..planning.plan import Plan
from ..planning.workload import default_batch_size
from ..report import Quality
from ..running.runner import Runner
from ..sources.access import HubAccess
from ..sources.downloads import Downloads
from ..sources.tensors import SourceWeights
from ..targets.codec import encode
from ..targets.layout import BlockLayout
from .arithmetic import fastest_products
from .calibrator import Calibrator
from .checkpoint import as_multiplied
from .device import choose_device, room_for_states, working_on
from .failures import explained_failures
from .inputs import files_of_steps
from .reading import check_block, padded
from .sampling import draw_samples, verification_samples
from .sides import Side, scores
from .teamwork import own_device


@dataclass
class _Candidate:
    """One format's side of the comparison."""

    quantizers: list[BlockQuantizer]
    runner: Runner
    held: dict[str, BlockTensors] = field(default_factory=dict)  # the newest block of each kind

    def __post_init__(self) -> None:
        held = self.held
        self.side = Side(self.runner, lambda layout: held[layout.block.kind])

    def convert(self, step: int, tensors: BlockTensors, measured: Measurements) -> BlockLayout:
        """Quantizes a padded block, and decodes it from the files' own bytes as verification would."""
        quantizer = self.quantizers[step]
        layout = quantizer.layout
        with fastest_products(quantizer.device):
            quantized = quantizer.quantize(tensors, measured)
        stored = dict(encode(layout, quantized.tensors))
        self.held[layout.block.kind] = as_multiplied(layout, lambda tensor: stored.pop(tensor), quantizer.device)
        return layout


class _Cohort:
    """The candidates whose layers are padded alike, and which therefore share one calibration.

    Padding changes the order of sums, and so their last bits. That is enough to tip roundings, so statistics from
    another width would not give the figures that a conversion reports.
    """

    def __init__(self, candidates: list[_Candidate], new_calibrator: Callable[[], Calibrator]) -> None:
        self._candidates = candidates
        steps = zip(*(candidate.quantizers for candidate in candidates), strict=True)
        self._wanted = [reduce(or_, (quantizer.wanted for quantizer in step)) for step in steps]
        self._last_measured = max((step for step, wishes in enumerate(self._wanted) if wishes), default=-1)
        self._calibrator = new_calibrator() if any(self._wanted) else None

    def take(self, step: int, weights: SourceWeights, tensors: BlockTensors, held_out: Tensor) -> None:
        """Measures a block, converts it to each format, and takes the held-out tokens through each result."""
        first, measured = self._candidates[0].quantizers[step], Measurements()
        tensors, block = padded(tensors, first.layout), first.layout.block
        if self._calibrator and step <= self._last_measured:
            with fastest_products(first.device):
                measured = self._calibrator.measure(
                    step, block, weights, tensors, self._wanted[step], goes_on=step < self._last_measured
                )
        for candidate in self._candidates:
            layout = candidate.convert(step, tensors, measured)
            if block.kind == "embeddings":
                candidate.side.hidden = candidate.side.embedder(layout)(held_out)
            elif block.kind == "layer":
                candidate.side.advance(layout, default_batch_size(held_out.shape[1]))
                del candidate.held["layer"]


def compare_plans(plans: list[Plan], text: Path | None, access: HubAccess, listen: Listener) -> list[Quality]:
    """Each plan's quality, as its conversion would report it."""
    model, recipe = plans[0].model, plans[0].recipe
    device, blocks = choose_device(own_device(recipe.device), listen), list(model.architecture.blocks())
    blocks = blocks[: model.architecture.layers + 2]
    with (
        torch.no_grad(),
        explained_failures(),
        working_on(device, recipe.max_memory),
    ):
        held_out = torch.tensor(verification_samples(Packer(model, access), model, text, access).windows)
        runner = Runner(model.architecture, device)
        candidates = [_Candidate(_quantizers(plan, device)[: len(blocks)], runner) for plan in plans]
        cohorts = _cohorts(plans, candidates, device, access, listen)
        listen(Progress("prepare", 1, 1))

        needs, batch_size = files_of_steps(model, blocks, 0), default_batch_size(held_out.shape[1])
        with Downloads(dict(enumerate(needs)), listen, discard=recipe.discard_shards) as downloads:
            weights = SourceWeights(model, downloads)
            source = Side.of_source(runner, weights)
            for step, block in enumerate(blocks):
                listen(Progress("compare", step, len(blocks), block.name))
                tensors = weights.read(block, device)
                check_block(block, tensors, recipe.dtype)
                for cohort in cohorts:
                    cohort.take(step, weights, tensors, held_out)
                if block.kind == "embeddings":
                    source.hidden = source.embedder(candidates[0].quantizers[step].layout)(held_out)
                elif block.kind == "layer":
                    source.hidden = runner.load(block, tensors).run(source.hidden, batch_size)
                downloads.finish(step)

        vocabulary, found = model.architecture.vocabulary, []
        for side, quantizers in ((candidate.side, candidate.quantizers) for candidate in candidates):
            head = side.load(quantizers[-1].layout, side.head_tensors(quantizers[-1].layout, quantizers[0].layout))
            found.append(side.logits(head, vocabulary, drop_last=True))
        expected = source.logits(runner.load(blocks[-1], tensors), vocabulary, drop_last=True)
        qualities = scores(expected, found, held_out[:, 1:].flatten().to(device), str(text or "builtin"))
    listen(Progress("compare", len(blocks), len(blocks)))
    return qualities


def _cohorts(
    plans: list[Plan], candidates: list[_Candidate], device: torch.device, access: HubAccess, listen: Listener
) -> list[_Cohort]:
    calibrated = next((replace(plan, recipe=plan.recipe.changed(verify=False)) for plan in plans if plan.data), None)
    samples = draw_samples(calibrated, access, listen)[0] if calibrated else None

    def new_calibrator() -> Calibrator:
        assert calibrated and samples
        return Calibrator(calibrated, torch.tensor(samples.windows), device, room_for_states(device, None), listen)

    by_shapes: dict[object, list[_Candidate]] = {}
    for candidate in candidates:
        shapes = tuple(module.shape for quantizer in candidate.quantizers for module in quantizer.layout.block.modules)
        by_shapes.setdefault(shapes, []).append(candidate)
    return [_Cohort(alike, new_calibrator) for alike in by_shapes.values()]


def _quantizers(plan: Plan, device: torch.device) -> list[BlockQuantizer]:
    assert plan.layout
    assert plan.request
    return [BlockQuantizer(layout, plan.request, device, given=plan.scales) for layout in plan.layout.blocks]
