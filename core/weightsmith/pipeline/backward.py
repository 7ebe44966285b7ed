"""Takes samples forward through all layers, and a gradient back through them, with one layer in memory at a time.

Every layer's input waits on disk meanwhile. Each step is saved, so a job that was killed goes on where it stopped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..algorithms.calibration_pass import StatsRequest
from ..compute.placement import ON_HOST, Placement
from ..compute.precision import fastest_products
from ..compute.snapshots import Snapshots
from ..events import ignore
from ..formats.quantize import BlockTensors
from ..recipe import Recipe
from ..sources.tensors import SourceWeights
from .calibrator import Calibrator
from .reading import check_block, pad, place
from .stream import Layer, Step

# Each gets the calibrator, whose states are the block's inputs. The first gives the gradient at the head's input. The
# second is also given the gradient at a layer's output, and gives that at its input, with what it has found.
StartBack = Callable[[Layer, Calibrator], Tensor]
StepBack = Callable[[Layer, Calibrator, Tensor], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class BackwardSweep:
    """`steps` are the embeddings, the layers and the head. `announce` is told each step and its direction."""

    recipe: Recipe
    steps: Sequence[Step]
    source: SourceWeights
    placement: Placement
    snapshots: Snapshots
    announce: Callable[[Step, bool], None]

    def run(self, name: str, tokens: Tensor, start_back: StartBack, step_back: StepBack) -> None:
        """Leaves each layer's findings in the snapshot `name-N`, where N is its step."""
        snapshots, (*_, head) = self.snapshots, self.steps
        # One window at a time needs the least memory, so there is no smaller batch that a recipe would have to record.
        one_by_one = self.recipe.changed(calibration=self.recipe.calibration.model_copy(update={"batch_size": 1}))
        calibrator = Calibrator(head.owner, one_by_one, tokens, self.placement, ignore)
        done = next((step.number for step in self.steps[1:] if f"{name}-{step.number}" in snapshots), None)
        with fastest_products(self.placement.device):
            if done is None:
                self._forward(name, calibrator)
                self.announce(head, False)
                self._save_step(name, done := head.number, start_back(self._layer(head), calibrator), {})
            for step in self.steps[done - 1 : 0 : -1]:
                self.announce(step, True)
                self._load_states(f"{name}-input-{step.number}", calibrator)
                gradient = snapshots.load(f"{name}-gradient-{step.number + 1}")["gradient"]
                self._save_step(name, step.number, *step_back(self._layer(step), calibrator, gradient))
        snapshots.drop(f"{name}-gradient-1")

    def _forward(self, name: str, calibrator: Calibrator) -> None:
        first = max((step.number for step in self.steps if f"{name}-input-{step.number}" in self.snapshots), default=0)
        if first:
            self._load_states(f"{name}-input-{first}", calibrator)
        for step in self.steps[first:-1]:
            self.announce(step, False)
            calibrator.observe(self._layer(step), StatsRequest(), keeps_outputs=True)
            assert calibrator.states
            self.snapshots.save(f"{name}-input-{step.number + 1}", {"states": calibrator.states.whole()})

    def _load_states(self, snapshot: str, calibrator: Calibrator) -> None:
        states = self.snapshots.load(snapshot)["states"]
        calibrator.states = self.placement.activations.keep([states], len(states))

    def _save_step(self, name: str, number: int, gradient: Tensor, findings: dict[str, Tensor]) -> None:
        self.snapshots.save(f"{name}-gradient-{number}", {"gradient": gradient})
        self.snapshots.save(f"{name}-{number}", findings)
        self.snapshots.drop(f"{name}-gradient-{number + 1}")
        self.snapshots.drop(f"{name}-input-{number}")

    def _layer(self, step: Step) -> Layer:
        block, tensors = step.block, BlockTensors()
        if block.kind != "embeddings":
            tensors = self.source.read(block, ON_HOST, None, getattr(torch, self.recipe.dtype or "float32"))
            check_block(block, tensors, self.recipe.dtype)
            place(tensors := pad(tensors, block), block, self.placement)
        return Layer(step, tensors, self.source)
