"""Takes the calibration samples through the float model block by block, in smaller batches if memory runs out."""

import gc
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from ..algorithms.calibration_pass import CalibrationPass, LayerStats, StatsRequest
from ..algorithms.sensitivity import Sensitivity
from ..algorithms.streams import Streams
from ..compute.activations import ActivationCache
from ..compute.placement import Placement
from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..dtypes import ceil_div
from ..errors import Failed
from ..events import Batch, Listener, Notice
from ..models.runners import runner_for
from ..recipe import Recipe
from ..sources.model import Model
from .failures import is_out_of_memory
from .speculative import BasePass
from .stream import Layer

Result = TypeVar("Result")
_SECONDS_BETWEEN_EVENTS = 0.25


class Calibrator:
    """Holds this process's samples [samples, length], and their hidden states before the next block."""

    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        tokens: Tensor,
        placement: Placement,
        listen: Listener,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        assert recipe.calibration.batch_size
        self._model, self._placement, self._listen, self._processes = model, placement, listen, processes
        self.recipe, self.is_alone = recipe, processes.size == 1
        self.runner = runner_for(model.architecture, placement.device, placement.dtype)
        self.tokens, self._all_tokens = tokens[processes.share(len(tokens))], tokens.numel()
        self.states: ActivationCache | None = None
        self.quantized_states: dict[str, ActivationCache] = {}  # in the model of each algorithm that asks for streams
        self.smaller_batches = dict(recipe.smaller_batches)  # the batch size from each step on
        self._first_batch_size = recipe.calibration.batch_size
        self._base_pass = BasePass(model, placement) if model.base else None

    def batch_size(self, step: int) -> int:
        return min([self._first_batch_size, *(size for start, size in self.smaller_batches.items() if start <= step)])

    def observe(self, layer: Layer, needs: StatsRequest, *, keeps_outputs: bool) -> LayerStats:
        """Runs the samples through a block. Unless it `keeps_outputs`, it computes no more than `needs` asks for."""
        step, block, count = layer.step.number, layer.step.block, len(self.tokens)
        keep, stats = self._placement.activations.keep, LayerStats()
        if self._base_pass and layer.step.owner is not self._model:
            through = partial(self._base_pass.through, layer, self.tokens, self.states)
            self.states = self._with_enough_memory(step, lambda size: keep(through(size), count))
            return stats
        if block.kind == "embeddings":
            if not self._base_pass:
                tables = layer.source.embedding_parts(self.runner.device)
                self.states = keep(self.runner.embed(*tables, self.tokens), count)
            return stats

        def attempt(size: int) -> tuple[CalibrationPass, ActivationCache | None]:
            loaded = self.runner.load(block, layer.tensors, as_torch_linears=needs.library is not None)
            passing = CalibrationPass(
                loaded, block, needs, self._all_tokens, self._model.architecture.kv_heads_in(block)
            )
            if needs.routing:
                passing.watch_routing(self.tokens.numel(), self._placement.activations)
            offload = self._placement.activations if block.kind == "layer" and keeps_outputs else None
            return passing, passing.run(partial(self._batches, size), count, offload)

        if block.kind == "layer" or needs:
            passing, outputs = self._with_enough_memory(step, attempt)
            passing.finish(self._processes)
            stats, self.states = passing.stats, outputs or self.states
        if not stats.are_finite:
            raise Failed(f"The source model's activations overflow in {block.name}.", "Check its weights.")
        if block.kind == "head" and keeps_outputs:  # extra heads read what the head reads
            final = self.runner.head_input(block, layer.tensors)
            self.states = keep(map(final, self._batches(self.batch_size(step))), count)
        self.states = self.states if keeps_outputs else None
        return stats

    def streams(self, layer: Layer, name: str, inputs: ActivationCache, sensitivity: Sensitivity) -> Streams:
        """What the algorithm of that name needs to run a layer, whose `inputs` in the float model are given."""
        load, size = partial(self.runner.load, layer.step.block, layer.tensors), self.batch_size(layer.step.number)
        return Streams(
            load, inputs, self.quantized_states.get(name, inputs), size, self._placement.activations, sensitivity
        )

    def _batches(self, size: int) -> Iterator[Tensor]:
        assert self.states
        total, started = ceil_div(len(self.tokens), size), time.monotonic()
        told = started
        for done, batch in enumerate(self.states.batches(size), start=1):
            yield batch
            if (now := time.monotonic()) > told + _SECONDS_BETWEEN_EVENTS or done == total:
                told = now
                self._listen(Batch(done, total, round(self._all_tokens * done / total / max(now - started, 1e-6), 1)))

    def _with_enough_memory(self, step: int, attempt: Callable[[int], Result]) -> Result:
        """Runs `attempt` at a batch size that fits. All processes end up with one, so the recipe can repeat it."""
        result, size, processes = self._shrinking(step, attempt), self.batch_size(step), self._processes
        sizes = processes.total([size if rank == processes.rank else 0 for rank in range(processes.size)])
        if min(sizes) == size:
            return result
        del result
        self.smaller_batches[step] = min(sizes)
        return self._shrinking(step, attempt)

    def _shrinking(self, step: int, attempt: Callable[[int], Result]) -> Result:
        while True:
            try:
                return attempt(self._samples_in_a_batch(step))
            except Exception as error:
                if not self.can_shrink(step, error):
                    raise
            self.shrink(step)

    def _samples_in_a_batch(self, step: int) -> int:
        return min(self.batch_size(step), len(self.tokens))

    def can_shrink(self, step: int, error: Exception) -> bool:
        """Whether smaller batches might avoid this error."""
        return self._samples_in_a_batch(step) > 1 and is_out_of_memory(error)

    def shrink(self, step: int) -> None:
        """Halves the batches from this step on. It is called once the failed attempt's frames are gone."""
        size = self._samples_in_a_batch(step)
        gc.collect()
        torch.cuda.empty_cache()
        self.smaller_batches[step] = size // 2
        self._listen(Notice(f"Memory ran out, so from here on the batches have {size // 2} samples, not {size}."))
