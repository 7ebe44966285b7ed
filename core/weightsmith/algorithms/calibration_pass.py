"""Runs the calibration samples through one float block, and gathers the statistics that an algorithm needs."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..architecture import CACHE, Block, InputGroup, Key
from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..models.runner import LoadedBlock
from .observers import CacheObserver, InputObserver, RoutingObserver
from .streams import Streams


@dataclass(frozen=True)
class Calibrated:
    """What a library's own calibration found for one linear."""

    pre_quant_scale: Tensor | None
    input_amax: Tensor | None  # after the pre-quant scale


Library = Callable[[Mapping[Key, nn.Module], Callable[[], None]], dict[Key, Calibrated]]


@dataclass(frozen=True)
class StatsRequest:
    """What an algorithm needs calibration to observe in one block. `|` joins the needs of several."""

    inputs: Mapping[InputGroup, bool] = field(default_factory=dict)  # and whether each needs its Hessian
    cache: bool = False
    library: Library | None = None  # calibrates the linears itself, with as many passes as it likes
    routing: bool = False  # what the experts read, and which tokens go to each
    streams: bool = False  # the algorithm runs the samples itself, in the float model and in its own quantized one

    def __bool__(self) -> bool:
        return bool(self.inputs or self.cache or self.streams)

    def __or__(self, other: "StatsRequest") -> "StatsRequest":
        groups = (*self.inputs, *other.inputs)
        inputs = {group: bool(self.inputs.get(group) or other.inputs.get(group)) for group in groups}
        return StatsRequest(
            inputs,
            self.cache or other.cache,
            self.library or other.library,
            self.routing or other.routing,
            self.streams or other.streams,
        )


@dataclass
class LayerStats:
    """What calibration observed in one block."""

    inputs: dict[InputGroup, InputObserver] = field(default_factory=dict)
    from_library: dict[Key, Calibrated] = field(default_factory=dict)
    cache: CacheObserver | None = None
    routing: RoutingObserver | None = None
    streams: Streams | None = None  # each algorithm that asks for them gets its own
    starved_experts: list[int] = field(default_factory=list)
    expert_tokens: list[int] = field(default_factory=list)

    @property
    def are_finite(self) -> bool:
        amaxes = [inputs.amax.amax() for inputs in self.inputs.values()]
        amaxes += [self.cache.key_amax, self.cache.value_amax.amax()] if self.cache else []
        return not amaxes or bool(torch.stack(amaxes).isfinite().all())

    def merge(self, processes: ProcessGroup) -> None:
        for inputs in self.inputs.values():
            inputs.merge(processes)
        if self.cache:
            self.cache.merge(processes)


class _Enough(Exception):
    """Ends a batch whose output nobody needs, once every observer has seen it."""


class CalibrationPass:
    def __init__(self, loaded: LoadedBlock, block: Block, needs: StatsRequest, tokens: int, kv_heads: int) -> None:
        """`tokens` counts those of all processes."""
        self._loaded, self._needs, self.stats = loaded, needs, LayerStats()
        self._unseen: set[object] | None = None
        self._hooks = [self._watch(block, input_group, tokens) for input_group in needs.inputs]
        if needs.cache:
            self.stats.cache, loaded.cache_hook = CacheObserver(loaded.device, kv_heads), self._see_cache

    def watch_routing(self, tokens: int, offload: OffloadPolicy) -> None:
        """`tokens` counts those of this process."""
        if experts := self._loaded.experts:
            self.stats.routing = RoutingObserver(experts.activation, tokens, offload)
            experts.routing_hook = self.stats.routing.add

    def run(
        self, batches: Callable[[], Iterable[Tensor]], count: int, offload: OffloadPolicy | None
    ) -> ActivationCache | None:
        """Returns the block's outputs, if `offload` says where to keep them. `count` is the number of samples."""
        kept: list[ActivationCache | None] = []

        def run_samples() -> None:
            if offload and not kept:
                kept.append(offload.keep(map(self._loaded, batches()), count))
            else:
                kept.append(None)
                self._run_until_seen(batches())
            if self._needs.library:
                self._conclude(SINGLE_PROCESS)

        try:
            if self._needs.library:
                self.stats.from_library = self._needs.library(self._loaded.linears, run_samples)
            else:
                run_samples()
        except BaseException:
            self._detach()
            raise
        return kept[0]

    def finish(self, processes: ProcessGroup) -> None:
        """Joins the statistics of all processes. Each has to call this once, whatever it had to retry."""
        if not self._needs.library:
            self._conclude(processes)

    def _conclude(self, processes: ProcessGroup) -> None:
        if self._loaded.experts and self._needs.inputs:
            starved = self._loaded.experts.feed_the_starved(processes.total, processes.size)
            self.stats.starved_experts = sorted({*self.stats.starved_experts, *starved})
            self.stats.expert_tokens = self.stats.expert_tokens or self._loaded.experts.tokens
        self._detach()
        self.stats.merge(processes)

    def _run_until_seen(self, batches: Iterable[Tensor]) -> None:
        for batch in batches:
            is_simple = not (self._loaded.experts or self._needs.library)
            self._unseen = {*self._needs.inputs, *([CACHE] if self._needs.cache else [])} if is_simple else None
            with suppress(_Enough):
                self._loaded(batch)
        self._unseen = None

    def _watch(self, block: Block, input_group: InputGroup, tokens: int) -> torch.utils.hooks.RemovableHandle:
        linears = [key for key in input_group.linears if key in self._loaded.linears]
        first, experts = block.module(linears[0]), self._loaded.experts
        # What all experts read is observed once, on every token; what one alone reads, on its own tokens.
        is_one_experts = first.is_routed and len(linears) == 1
        reader = experts if experts and first.is_routed and not is_one_experts else self._loaded.linears[linears[0]]
        expected = tokens // experts.count + 1 if experts and is_one_experts else tokens
        self.stats.inputs[input_group] = inputs = InputObserver(
            first.shape[1],
            self._loaded.device,
            expected,
            with_hessian=self._needs.inputs[input_group],
            dtype=self._loaded.dtype,
        )

        def see(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.add(arguments[0])
            self._seen(input_group)

        return reader.register_forward_pre_hook(see)

    def _see_cache(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self.stats.cache
        self.stats.cache(keys, values)
        self._seen(CACHE)
        return keys, values

    def _seen(self, what: object) -> None:
        if self._unseen is not None:
            self._unseen.discard(what)
            if not self._unseen:
                raise _Enough

    def _detach(self) -> None:
        self._loaded.cache_hook = None
        for hook in self._hooks:
            hook.remove()
