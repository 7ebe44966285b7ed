"""The search behind `--format auto`. It goes forward through the layers, and then back, trying each format on each."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ..algorithms.calibration_pass import LayerStats
from ..algorithms.interface import LayerJob, QuantizedLayer, algorithm_for
from ..algorithms.mixed_precision import BackwardPass, final_gradients
from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.placement import Placement
from ..events import Listener, Progress, ignore
from ..formats.catalogue import FormatName
from ..formats.quantize import BlockTensors
from ..pipeline.calibrator import Calibrator
from ..pipeline.reading import read_block
from ..pipeline.sequential import Branch, Sink, quantize_layers
from ..pipeline.stream import Layer, Step, open_weights, stream_layers
from ..planning.estimates.workload import SEARCHED_SAMPLES
from ..planning.mixing import Group, Mix
from ..planning.plan import OutputSpec


class _KeepOutputs(Sink):
    """Keeps every block's outputs for the way back."""

    def __init__(self, calibrator: Calibrator) -> None:
        self._calibrator = calibrator
        self.states: list[ActivationCache] = []

    def finish(self, layer: Layer) -> None:
        assert self._calibrator.states
        self.states.append(self._calibrator.states)


class _WeighErrors(Sink):
    """Carries the loss's gradient back through each layer, and weighs each format's errors by it."""

    def __init__(
        self,
        mix: Mix,
        calibrator: Calibrator,
        inputs: list[ActivationCache],
        offload: OffloadPolicy,
        last: Iterator[Tensor],
    ) -> None:
        self._mix, self._calibrator, self._inputs, self._offload = mix, calibrator, inputs, offload
        self._gradients = offload.keep(last, len(calibrator.tokens))
        self._candidates: dict[FormatName, QuantizedLayer] = {}
        self.losses: dict[Group, dict[FormatName, float]] = {}
        calibrator.states = inputs[-1]

    def accept(self, layer: Layer, name: str, result: QuantizedLayer, stats: LayerStats) -> None:
        self._candidates[name] = result

    def finish(self, layer: Layer) -> None:
        block, candidates, self._candidates = layer.step.block, self._candidates, {}
        backward = BackwardPass(self._calibrator.runner.load(block, layer.tensors), candidates)
        gradients = backward.gradients(self._inputs.pop().batches(1), self._gradients.batches(1))
        self._gradients = self._offload.keep(gradients, len(self._calibrator.tokens))
        for group in (group for group in self._mix.groups if group.layer == block.layer):
            self.losses[group] = {
                name: float(sum(backward.losses.get((key, name), 0) for key in sorted(group.keys)))
                for name in candidates
            }
        self._calibrator.states = self._inputs[-1] if self._inputs else None


def choose_formats(
    spec: OutputSpec, mix: Mix, tokens: Tensor, placement: Placement, listen: Listener
) -> dict[str, FormatName]:
    """The format of each linear that loses least within the recipe's `max_size`."""
    model, recipe, layers = spec.model, spec.recipe, spec.model.architecture.layers
    tokens = tokens[:: max(1, len(tokens) // SEARCHED_SAMPLES)][:SEARCHED_SAMPLES]
    uniform = {name: mix.uniform(name) for name in mix.ladder[:-1]}
    layouts = next(iter(uniform.values()))[1].blocks
    *steps, head = Step.of_blocks(model, (layout.block for layout in layouts[: layers + 2]))
    on_disk = replace(placement, activations=replace(placement.activations, memory=0))  # every layer's input is kept
    calibrator, every, total = Calibrator(model, recipe, tokens, on_disk, ignore), range(len(steps)), 4 * layers
    algorithms = {
        number: {
            name: algorithm_for(LayerJob(layout.blocks[number], request, placement))
            for name, (request, layout) in uniform.items()
        }
        for number in every
    }

    def announce(step: Step) -> None:
        listen(Progress("search", max(step.number - 1, 0), total, step.block.name))

    def announce_back(step: Step) -> None:
        listen(Progress("search", total - 3 * step.number, total, f"back through {step.block.name}"))

    with open_weights(model, [*steps, head], listen) as source:

        def read(step: Step) -> BlockTensors:
            return read_block(source, layouts[step.number]) if step.number else {}

        forward, kept = Branch(placement, calibrator, {}, {}, every, every), _KeepOutputs(calibrator)
        quantize_layers(stream_layers(source, steps, read, announce), [forward], kept)
        loaded = calibrator.runner.load(head.block, source.read(head.block, placement))
        last = final_gradients(loaded, kept.states.pop().batches(1), recipe.calibration.seed)
        weighed = _WeighErrors(mix, calibrator, kept.states, placement.activations, last)
        del loaded, last
        backward = Branch(placement, calibrator, {}, algorithms, every, ())
        quantize_layers(stream_layers(source, steps[:0:-1], read, announce_back), [backward], weighed)
    listen(Progress("search", total, total))
    return mix.within(recipe.max_size or 0, weighed.losses)
