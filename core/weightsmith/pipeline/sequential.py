"""The layer loop. For each block it observes the calibration samples, quantizes, and hands the result to a sink.

`convert` writes the results, `compare` scores them, and the search of `--format auto` weighs their errors.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from ..algorithms.calibration_pass import LayerStats, StatsRequest
from ..algorithms.interface import Algorithm, QuantizedLayer
from ..algorithms.sensitivity import Sensitivity
from ..algorithms.streams import Streams
from ..architecture import Block
from ..compute.placement import Placement
from ..compute.precision import fastest_products
from .calibrator import Calibrator
from .reading import pad, place
from .stream import Layer


@dataclass(frozen=True)
class Branch:
    """Algorithms that share one pass of the calibration samples, because their blocks are padded alike."""

    placement: Placement
    calibrator: Calibrator | None  # None where nothing is calibrated, and the model is never run
    blocks: Mapping[int, Block]  # by step, with their padded sizes
    algorithms: Mapping[int, Mapping[str, Algorithm]]  # by step, and by a name that the sink knows
    observed: Container[int]  # the steps that the samples go through
    continued: Container[int]  # those whose outputs a later step needs
    sensitivity: Callable[[int], Sensitivity] | None = None  # of each step, for algorithms that ask for streams

    @property
    def needs_gradients(self) -> bool:
        return any(_needs(own).streams for own in self.algorithms.values())

    @classmethod
    def of(
        cls,
        placement: Placement,
        new_calibrator: Callable[[], Calibrator | None],
        blocks: Mapping[int, Block],
        algorithms: Mapping[int, Mapping[str, Algorithm]],
    ) -> "Branch":
        """A branch whose samples go through the model as far as any of its algorithms needs them."""
        last = max((step for step, own in algorithms.items() if _needs(own)), default=-1)
        return cls(placement, new_calibrator() if last >= 0 else None, blocks, algorithms, range(last + 1), range(last))

    def from_step(self, first: int) -> "Branch":
        """The same branch, in which the samples only pass through the blocks before `first`."""
        return replace(self, algorithms={step: own for step, own in self.algorithms.items() if step >= first})


class Sink:
    """Takes the loop's results. This base class discards them, as a process does that only helps to calibrate."""

    def observed(self, layer: Layer) -> None:
        """Sees a block while it still has its float tensors, once for each branch."""

    def accept(self, layer: Layer, name: str, result: QuantizedLayer, stats: LayerStats) -> None:
        """Takes a block as the algorithm of that name has quantized it."""

    def finish(self, layer: Layer) -> None:
        """Ends a step, after all its results."""


def quantize_layers(layers: Iterable[Layer], branches: Sequence[Branch], sink: Sink) -> None:
    for layer in layers:
        for branch in branches:
            _quantize(layer, branch, sink)
        sink.finish(layer)


def _quantize(layer: Layer, branch: Branch, sink: Sink) -> None:
    """Takes one block through one branch. Its Hessians are freed when this returns."""
    number, calibrator = layer.step.number, branch.calibrator
    block, algorithms = branch.blocks.get(number, layer.step.block), branch.algorithms.get(number, {})
    place(layer.tensors, block, branch.placement)
    padded = Layer(replace(layer.step, block=block), pad(layer.tensors, block), layer.source)
    inputs = calibrator.states if calibrator and _needs(algorithms).streams else None
    stats = _observe(padded, branch)
    sensitivity = branch.sensitivity(number) if inputs and branch.sensitivity else None
    sink.observed(layer)
    for name, algorithm in algorithms.items():
        if calibrator and inputs and sensitivity and algorithm.needs.streams:
            while not (
                result := _with_streams(
                    padded, branch, name, stats, calibrator.streams(padded, name, inputs, sensitivity)
                )
            ):
                # The float pass is repeated too, so that a recipe with this batch size gives the same bytes.
                calibrator.shrink(number)
                calibrator.states = inputs
                stats = _observe(padded, branch)
        else:
            with fastest_products(branch.placement.device):
                result = algorithm.quantize(padded.tensors, stats)
        sink.accept(layer, name, result, stats)
        del result


def _observe(layer: Layer, branch: Branch) -> LayerStats:
    number = layer.step.number
    if not (branch.calibrator and number in branch.observed):
        return LayerStats()
    with fastest_products(branch.placement.device):
        return branch.calibrator.observe(
            layer, _needs(branch.algorithms.get(number, {})), keeps_outputs=number in branch.continued
        )


def _with_streams(
    layer: Layer, branch: Branch, name: str, stats: LayerStats, streams: Streams
) -> QuantizedLayer | None:
    """Calls an algorithm that runs the layer itself. The result is None if it should try again with smaller batches."""
    calibrator, number = branch.calibrator, layer.step.number
    assert calibrator
    try:
        with fastest_products(branch.placement.device):
            result = branch.algorithms[number][name].quantize(layer.tensors, replace(stats, streams=streams))
    except Exception as error:
        if calibrator.is_alone and calibrator.can_shrink(number, error):  # other processes would wait for this one
            return None
        raise
    assert streams.outputs
    calibrator.quantized_states[name] = streams.outputs
    return result


def _needs(algorithms: Mapping[str, Algorithm]) -> StatsRequest:
    return reduce(or_, (algorithm.needs for algorithm in algorithms.values()), StatsRequest())
