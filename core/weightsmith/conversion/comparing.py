"""Several formats measured in one pass over the weights. They share the statistics, and nothing is written."""

from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from pathlib import Path

import torch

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
    quantizers: list[BlockQuantizer]
    runner: Runner
    held: dict[str, BlockTensors] = field(default_factory=dict)  # the newest block of each kind

    def __post_init__(self) -> None:
        held = self.held
        self.side = Side(self.runner, lambda layout: held[layout.block.kind])

    def convert(self, step: int, tensors: BlockTensors, measured: Measurements) -> BlockLayout:
        """Through the files' own bytes, so that it is what verification would read."""
        quantizer = self.quantizers[step]
        layout = quantizer.layout
        widths = {feed: layout.block.module(feed.linears[0]).shape[1] for feed in measured.inputs}
        inputs = {feed: found.widened(widths[feed]) for feed, found in measured.inputs.items()}
        with fastest_products(quantizer.device):
            quantized = quantizer.quantize(padded(tensors, layout), replace(measured, inputs=inputs))
        stored = dict(encode(layout, quantized.tensors))
        self.held[layout.block.kind] = as_multiplied(layout, lambda tensor: stored.pop(tensor), quantizer.device)
        return layout


def compare_plans(plans: list[Plan], text: Path | None, access: HubAccess, listen: Listener) -> list[Quality]:
    model, recipe = plans[0].model, plans[0].recipe
    device, blocks = choose_device(own_device(recipe.device), listen), list(model.architecture.blocks())
    blocks = blocks[: model.architecture.layers + 2]
    with (
        torch.no_grad(),
        explained_failures(),
        working_on(device, recipe.max_memory),
    ):
        held_out = torch.tensor(verification_samples(Packer(model, access), model, text, access).windows)
        calibrator, runner = None, Runner(model.architecture, device)
        if calibrated := next(
            (replace(plan, recipe=plan.recipe.changed(verify=False)) for plan in plans if plan.data), None
        ):
            samples, _ = draw_samples(calibrated, access, listen)
            assert samples
            room = room_for_states(device, None)
            calibrator = Calibrator(calibrated, torch.tensor(samples.windows), device, room, listen)
        candidates = [_Candidate(_quantizers(plan, device)[: len(blocks)], runner) for plan in plans]
        wanted = [reduce(or_, (c.quantizers[step].wanted for c in candidates)) for step in range(len(blocks))]
        last_measured = max((step for step, wishes in enumerate(wanted) if wishes), default=-1)
        listen(Progress("prepare", 1, 1))

        needs, batch_size = files_of_steps(model, blocks, 0), default_batch_size(held_out.shape[1])
        with Downloads(dict(enumerate(needs)), listen, discard=recipe.discard_shards) as downloads:
            weights = SourceWeights(model, downloads)
            source = Side.of_source(runner, weights)
            for step, block in enumerate(blocks):
                listen(Progress("compare", step, len(blocks), block.name))
                tensors, measured = weights.read(block, device), Measurements()
                check_block(block, tensors, recipe.dtype)
                if calibrator and step <= last_measured:
                    with fastest_products(device):
                        measured = calibrator.measure(
                            step, block, weights, tensors, wanted[step], goes_on=step < last_measured
                        )
                for candidate in candidates:
                    layout = candidate.convert(step, tensors, measured)
                    if block.kind == "embeddings":
                        candidate.side.hidden = candidate.side.embedder(layout)(held_out)
                    elif block.kind == "layer":
                        candidate.side.advance(layout, batch_size)
                        del candidate.held["layer"]
                if block.kind == "embeddings":
                    source.hidden = source.embedder(layout)(held_out)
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


def _quantizers(plan: Plan, device: torch.device) -> list[BlockQuantizer]:
    assert plan.layout
    assert plan.request
    return [BlockQuantizer(layout, plan.request, device, given=plan.scales) for layout in plan.layout.blocks]
