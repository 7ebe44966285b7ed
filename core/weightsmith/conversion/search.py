"""The search behind `--format auto`. It goes forward through the layers, and then back, trying each format on each."""

from dataclasses import replace

import torch
from torch import Tensor

from ..algorithms.calibration_pass import LayerStats
from ..algorithms.interface import LayerJob, QuantizedLayer, algorithm_for
from ..algorithms.mixed_precision import BackwardPass, final_gradients
from ..compute.placement import Placement
from ..compute.snapshots import Snapshots
from ..events import Listener, Progress
from ..formats.catalogue import FormatName
from ..pipeline.backward import BackwardSweep
from ..pipeline.calibrator import Calibrator
from ..pipeline.sequential import Branch, Sink, quantize_layers
from ..pipeline.stream import Layer, Step, open_weights
from ..planning.estimates.workload import SEARCHED_SAMPLES
from ..planning.mixing import Mix
from ..planning.plan import OutputSpec

_NAME = "search"


class _Candidates(Sink):
    def __init__(self) -> None:
        self.results: dict[FormatName, QuantizedLayer] = {}

    def accept(self, layer: Layer, name: str, result: QuantizedLayer, stats: LayerStats) -> None:
        self.results[name] = result


def choose_formats(
    spec: OutputSpec, mix: Mix, tokens: Tensor, placement: Placement, snapshots: Snapshots, listen: Listener
) -> dict[str, FormatName]:
    """The format of each linear that loses least within the recipe's `max_size`."""
    model, recipe, layers = spec.model, spec.recipe, spec.model.architecture.layers
    tokens, total = tokens[:: max(1, len(tokens) // SEARCHED_SAMPLES)][:SEARCHED_SAMPLES], 4 * layers
    if recipe.method == "fisher":  # which cannot quantize a layer before those that feed it
        mix = replace(mix, request=mix.request.changed(method="gptq"))
    uniform = {name: mix.uniform(name) for name in mix.ladder[:-1]}
    steps = Step.of_blocks(model, (layout.block for layout in next(iter(uniform.values()))[1].blocks[: layers + 2]))

    def announce(step: Step, is_back: bool) -> None:
        done = total - 3 * step.number if is_back else max(step.number - 1, 0)
        listen(Progress("search", done, total, f"back through {step.block.name}" if is_back else step.block.name))

    def start_back(head: Layer, calibrator: Calibrator) -> Tensor:
        assert calibrator.states
        loaded = calibrator.runner.load(head.step.block, head.tensors)
        return torch.cat(list(final_gradients(loaded, calibrator.states.batches(1), recipe.calibration.seed)))

    def step_back(layer: Layer, calibrator: Calibrator, gradient: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Quantizes the layer in each format, and weighs each linear's errors by the gradient."""
        number, inputs, candidates = layer.step.number, calibrator.states, _Candidates()
        assert inputs
        own = {
            name: algorithm_for(LayerJob(layout.blocks[number], request, placement))
            for name, (request, layout) in uniform.items()
        }
        quantize_layers([layer], [Branch(placement, calibrator, {}, {number: own}, [number], ())], candidates)
        backward = BackwardPass(calibrator.runner.load(layer.step.block, layer.tensors), candidates.results)
        at_input = torch.cat(list(backward.gradients(inputs.batches(1), gradient.split(1))))
        return at_input, {f"{key}/{name}": loss for (key, name), loss in backward.losses.items()}

    with open_weights(model, steps, listen) as source:
        BackwardSweep(recipe, steps, source, placement, snapshots, announce).run(_NAME, tokens, start_back, step_back)
    listen(Progress("search", total, total))
    found = [snapshots.load(f"{_NAME}-{step.number}") for step in steps[1:-1]]
    losses = {
        group: {
            name: float(sum(found[group.layer].get(f"{key}/{name}", 0) for key in sorted(group.keys)))
            for name in uniform
        }
        for group in mix.groups
    }
    return mix.within(recipe.max_size or 0, losses)
