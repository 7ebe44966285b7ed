"""Runs the layer loop for a conversion: it writes each quantized block, and records how far the job has come."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from torch import Tensor

from ..algorithms.calibration_pass import LayerStats
from ..algorithms.interface import Algorithm, LayerJob, QuantizedLayer, algorithm_for
from ..architecture import Key
from ..compute.activations import ActivationCache
from ..compute.placement import Placement
from ..compute.process_group import ProcessGroup
from ..compute.snapshots import Snapshots
from ..compute.state_files import FLOAT_MODEL
from ..data.samples import Samples
from ..evaluation.source_side import SourceSide
from ..events import LayerError, Listener, Notice, Progress
from ..formats.quantize import BlockTensors
from ..pipeline.algorithms import algorithms_of
from ..pipeline.calibrator import Calibrator
from ..pipeline.gradients import Gradients
from ..pipeline.reading import read_block
from ..pipeline.sequential import Branch, Sink, quantize_layers
from ..pipeline.speculative import base_steps
from ..pipeline.stream import Layer, Step, open_weights, stream_layers
from ..planning.plan import OutputSpec
from ..targets.layout import BlockLayout
from .by_expert import split_by_expert
from .copying import copy_modules, copyable, without
from .resume import ResumeState, ResumeWriter, RunStats
from .shared_resume import SharedResume
from .staging import Staging
from .writer import CheckpointWriter

_QUANTIZED = "quantized"  # the name of the quantized model's hidden states in a resume file


class QuantizingRun:
    """The steps of one conversion: those through a base model, if that has to run, and then the layout's blocks."""

    def __init__(
        self, spec: OutputSpec, tokens: Tensor | None, placement: Placement, processes: ProcessGroup, listen: Listener
    ) -> None:
        self._spec, self._tokens, self._processes, self._listen = spec, tokens, processes, listen
        self.source_side: SourceSide | None = None
        self._shared: SharedResume | None = None
        base = base_steps(spec.model) if tokens is not None else []
        self._layouts = dict(enumerate(spec.layout.blocks, len(base)))
        self._steps = base + Step.of_blocks(spec.model, (layout.block for layout in spec.layout.blocks), len(base))
        algorithms = enumerate(algorithms_of(spec, placement, processes), len(base))

        def new_calibrator() -> Calibrator | None:
            return None if tokens is None else Calibrator(spec.model, spec.recipe, tokens, placement, listen, processes)

        self._branch = Branch.of(placement, new_calibrator, {}, {step: {"": own} for step, own in algorithms})
        self._experts: dict[int, list[BlockLayout]] = {}  # where they are quantized one at a time, after the rest
        if tokens is None and not spec.recipe.scales:
            self._take_experts_apart()

    def _take_experts_apart(self) -> None:
        for step, layout in self._layouts.items():
            self._layouts[step], self._experts[step] = split_by_expert(layout)
        algorithms = {step: {"": self._algorithm(layout)} for step, layout in self._layouts.items()}
        self._branch = replace(self._branch, algorithms=algorithms)

    def _algorithm(self, layout: BlockLayout) -> Algorithm:
        return algorithm_for(LayerJob(layout, self._spec.request, self._branch.placement))

    def quantized_experts(self, layer: Layer) -> Iterator[QuantizedLayer]:
        """Reads and quantizes, one at a time, the experts that the layer's own result leaves out."""
        for layout in self._experts.get(layer.step.number, ()):
            yield self._algorithm(layout).quantize(read_block(layer.source, layout), LayerStats())

    def with_source_side(self, held_out: Samples | None) -> "QuantizingRun":
        """Also takes these tokens through the source, if every layer is read whole and run anyway."""
        model, branch = self._spec.model, self._branch
        if held_out and not model.base and model.architecture.layers in branch.observed:
            self.source_side = SourceSide(self._spec, held_out, branch.placement.device)
        return self

    def advance_source_side(self, layer: Layer) -> None:
        if self.source_side and self._branch.calibrator:
            self.source_side.advance(layer, self._branch.calibrator.batch_size(layer.step.number))

    def write(self, start: ResumeState, staging: Staging) -> RunStats:
        """Quantizes the blocks from `start` on, and writes them into the staging folder."""
        if self._branch.needs_gradients and not start.step:
            staging.resume_file.save(start)  # which marks the snapshots as this job's
        if start.step:
            self._listen(Notice(f"Resuming after {self._steps[start.step - 1].block.name}."))
        with ExitStack() as stack:
            saver = stack.enter_context(ResumeWriter(staging.resume_file))
            writer = stack.enter_context(CheckpointWriter(staging.folder, self._spec.layout))
            sink = _Writer(self, start.step, start.stats, writer, saver, self._listen)
            self._run(start, self._steps, sink, staging.scratch)
        self._listen(Progress("convert", len(self._steps), len(self._steps)))
        return sink.stats

    def assist(self, start: ResumeState, scratch: Path) -> None:
        """Takes a further process's share in observing and solving. It writes no weights."""
        steps = [step for step in self._steps if step.number in self._branch.observed]
        self._run(start, steps, _Assistant(self), scratch)

    def copied(self, step: Step) -> set[Key]:
        """The modules that go straight from file to file, since they are neither quantized nor run."""
        is_run = step.block.kind in ("layer", "extra_head") and step.number in self._branch.observed
        return set() if is_run else copyable(self._layouts[step.number])

    def state_after(self, step: Step, stats: RunStats) -> ResumeState:
        if calibrator := self._branch.calibrator:
            stats = replace(stats, smaller_batches=dict(calibrator.smaller_batches))
        return ResumeState(step.number + 1, {} if self._is_shared(step.number + 1) else self._states(), stats)

    def save_shared(self, step: Step, before: Callable[[], None] = lambda: None) -> None:
        """On several devices, saves this process's hidden states after a step, if that is due. `before` runs first."""
        if self._shared and self._is_shared(step.number + 1) and self._shared.is_due():
            before()
            self._shared.save(step.number + 1, self._states())

    def _is_shared(self, step: int) -> bool:
        """Whether several processes hold the inputs of a step between them."""
        return self._processes.size > 1 and step in self._branch.observed

    def _states(self) -> dict[str, ActivationCache]:
        calibrator, side, states = self._branch.calibrator, self.source_side, {}
        if calibrator and calibrator.states:
            states[FLOAT_MODEL] = calibrator.states
            states |= {_QUANTIZED: calibrator.quantized_states[""]} if calibrator.quantized_states else {}
        return states | ({side.name: side.states} if side and side.states else {})

    def _restore(self, start: ResumeState, scratch: Path) -> int:
        """Puts the saved hidden states in place, and returns the step that they go into."""
        first, states, calibrator = start.step, start.take_states(), self._branch.calibrator
        if self._is_shared(start.step):
            self._shared = SharedResume(scratch, self._processes)
            first, states = self._shared.latest(start.step, self._branch.placement.activations)
        if self.source_side:
            self.source_side.states = states.get(self.source_side.name)
        if calibrator:
            calibrator.states = states.get(FLOAT_MODEL)
            calibrator.quantized_states = {"": states[_QUANTIZED]} if _QUANTIZED in states else {}
            calibrator.smaller_batches |= start.stats.smaller_batches
        return first

    def _run(self, start: ResumeState, steps: list[Step], sink: Sink, scratch: Path) -> None:
        # Several processes may have saved their states some layers before the last one that was written. The samples
        # then go through those layers again, and for the quantized model's states they are also quantized again.
        first, spec, snapshots = self._restore(start, scratch), self._spec, Snapshots(scratch)
        branch, steps = self._branch.from_step(first if self._branch.needs_gradients else start.step), steps[first:]
        with open_weights(spec.model, steps, self._listen, discard=spec.recipe.discard_shards) as source:
            if branch.needs_gradients and self._tokens is not None:
                gradients = Gradients(spec.recipe, self._tokens, branch.placement, snapshots, self._processes)
                gradients.measure(self._steps[: spec.model.architecture.layers + 2], source, self._listen)
                branch = replace(branch, sensitivity=gradients.sensitivity)

            def read(step: Step) -> BlockTensors:
                layout = self._layouts.get(step.number)
                return read_block(source, layout, self.copied(step)) if layout else {}

            def announce(step: Step) -> None:
                self._listen(Progress("convert", step.number, len(self._steps), step.block.name))

            # On a CPU the next block would double the memory, and the kernel reads ahead anyway.
            layers = stream_layers(source, steps, read, announce, reads_ahead=branch.placement.device.type == "cuda")
            quantize_layers(layers, [branch], sink)


class _Assistant(Sink):
    def __init__(self, run: QuantizingRun) -> None:
        self._run = run

    def finish(self, layer: Layer) -> None:
        self._run.save_shared(layer.step)


class _Writer(Sink):
    def __init__(
        self,
        run: QuantizingRun,
        first: int,
        stats: RunStats,
        writer: CheckpointWriter,
        saver: ResumeWriter,
        listen: Listener,
    ) -> None:
        self._run, self._first, self.stats = run, first, stats
        self._writer, self._saver, self._listen = writer, saver, listen

    def observed(self, layer: Layer) -> None:
        self._run.advance_source_side(layer)

    def accept(self, layer: Layer, name: str, result: QuantizedLayer, stats: LayerStats) -> None:
        if layer.step.number < self._first:
            return
        block, copied = layer.step.block, self._run.copied(layer.step)
        layer.tensors.clear()  # the floats are no longer needed, and packing the codes takes memory
        copy_modules(layer.source, result.layout, copied, self._writer)
        self._writer.write(without(result.layout, copied), result.tensors)
        if stats.expert_tokens:
            self.stats = self.stats.with_experts(block.prefix.rstrip("."), stats.expert_tokens, stats.starved_experts)
        squares = [result.error**2] * len(result.layout.schemes) if result.error is not None else []
        for expert in self._run.quantized_experts(layer):
            self._writer.write(expert.layout, expert.tensors)
            squares += [(expert.error or 0) ** 2] * len(expert.layout.schemes)
        if squares:
            self._listen(LayerError(block.name, error := round(fmean(squares) ** 0.5, 6)))
            self.stats = replace(self.stats, layer_errors=self.stats.layer_errors | {block.name: error})

    def finish(self, layer: Layer) -> None:
        if layer.step.number >= self._first:
            state = self._run.state_after(layer.step, self.stats)
            self.stats = state.stats
            self._saver.reached(state, self._writer.so_far())
        self._run.save_shared(layer.step, before=self._saver.catch_up)
