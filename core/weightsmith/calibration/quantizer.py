"""Quantizes one block as its layout asks: measure it, smooth it, round it."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..architecture import CACHE, Architecture, Feed, Key
from ..formats.catalogue import FORMATS, Format
from ..formats.rounding import BlockTensors, ModuleTensors, round_weight, static_scale
from ..formats.scheme import Numbers, Scheme
from ..recipe import MethodName, Recipe
from ..running.runner import LoadedBlock, Runner
from ..targets.layout import BlockLayout
from .folding import Smoother
from .gram_method import Fitter
from .modelopt_method import Calibrated, calibrate_with_modelopt
from .smoothing import search_pre_scale
from .statistics import CacheStatistics, InputStatistics


@dataclass
class Measurements:
    inputs: dict[Feed, InputStatistics] = field(default_factory=dict)
    modelopt: dict[Key, Calibrated] = field(default_factory=dict)
    cache: CacheStatistics | None = None
    starved_experts: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class BlockQuantizer:
    layout: BlockLayout
    recipe: Recipe
    architecture: Architecture

    @property
    def format(self) -> Format:
        return FORMATS[self.recipe.lm_head or "full_prec" if self.layout.block.kind == "head" else self.recipe.format]

    @property
    def method(self) -> MethodName | None:
        methods = self.format.methods if self._feeds else ()
        return self.recipe.method if self.recipe.method in methods else next(iter(methods), None)

    @cached_property
    def _feeds(self) -> dict[Feed, Scheme]:
        schemes = self.layout.schemes
        return {feed: schemes[key] for feed in self.layout.block.feeds for key in feed.linears if key in schemes}

    def measure(
        self, runner: Runner, tensors: BlockTensors, hidden: Tensor, batch_size: int
    ) -> tuple[Measurements, Tensor]:
        """One pass through the unquantized block, which also gives the next block's input."""
        loaded, measured = runner.load(self.layout.block, tensors), Measurements()
        hooks = self._attach(loaded, measured, tokens=hidden.shape[0] * hidden.shape[1])
        outputs: list[Tensor] = []

        def run_samples() -> None:
            if not outputs and self.layout.block.kind == "layer":
                outputs.append(loaded.run(hidden, batch_size))
            else:
                for _ in loaded.batches(hidden, batch_size):
                    pass
            if loaded.experts and self.method:
                measured.starved_experts = sorted({*measured.starved_experts, *loaded.experts.feed_the_starved()})
            loaded.cache_hook = None
            for hook in hooks:
                hook.remove()

        if self.method == "modelopt":
            linears = {key: loaded.linears[key] for key in self.layout.schemes}
            group = next(iter(self._feeds.values())).weights.group
            measured.modelopt = calibrate_with_modelopt(linears, self.format, group, self.recipe.alpha, run_samples)
        else:
            run_samples()
        return measured, outputs[0] if outputs else hidden

    def _attach(self, loaded: LoadedBlock, measured: Measurements, tokens: int) -> list[RemovableHandle]:
        hooks = []
        for feed in self._feeds if self.method else ():
            linears = [key for key in feed.linears if key in loaded.linears]
            reader: nn.Module = loaded.linears[linears[0]]
            expected = tokens
            if self.layout.block.module(linears[0]).is_routed:
                # What all experts read is measured once, on every token; what one alone reads, on its own tokens.
                assert loaded.experts
                reader, expected = (
                    (loaded.experts, tokens) if len(linears) > 1 else (reader, tokens // self.architecture.experts + 1)
                )
            width = loaded.linears[linears[0]].in_features
            inputs = measured.inputs[feed] = InputStatistics(
                width, loaded.device, expected, with_gram=self.method == "gram"
            )
            hooks.append(reader.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.add(args[0])))
        if self.layout.cache:
            loaded.cache_hook = measured.cache = CacheStatistics(loaded.device, self.architecture.kv_heads)
        return hooks

    def quantize(self, tensors: BlockTensors, measured: Measurements) -> None:
        """Replace the block's weights by codes and scales."""
        block = self.layout.block
        # Backwards, since smoothing a linear may rescale the rows of the one that feeds it.
        for feed, scheme in reversed(self._feeds.items()):
            pre_scale = self._smooth(
                Smoother(self.layout, feed, scheme, self.architecture.head_size), tensors, measured
            )
            if not scheme.at_load:
                self._round(feed, scheme, tensors, measured, pre_scale)
            measured.inputs.pop(feed, None)
        _share_input_scale([tensors[m.key] for m in block.modules if m.is_routed and m.role == "mlp_out"])
        for module in block.modules:
            if module.kind == "table" and (table_scheme := self.layout.schemes.get(module.key)):
                tensors[module.key] |= round_weight(table_scheme, tensors[module.key]["weight"])
        if self.layout.cache and measured.cache:
            tensors[CACHE] = _cache_scales(self.layout.cache, measured.cache)

    def _smooth(self, smoother: Smoother, tensors: BlockTensors, measured: Measurements) -> Tensor:
        scheme, weights = smoother.scheme, [tensors[key]["weight"] for key in smoother.quantized]
        pre_scale = None
        if smoother.possible and self.method == "gram":
            inputs = measured.inputs[smoother.feed]
            pre_scale = search_pre_scale(scheme, weights, inputs, smoother.feasible, self.recipe.alpha)
        elif smoother.possible:
            # ModelOpt finds one for each linear, and its exporter gives fused linears their mean.
            found = [scale for key in smoother.quantized if (scale := measured.modelopt[key].pre_scale) is not None]
            pre_scale = torch.stack(found).mean(0).flatten() if found else None
        if pre_scale is None:
            ones = torch.ones(weights[0].shape[1], device=weights[0].device)
            for key in smoother.quantized if scheme.keeps_pre_scale else ():
                tensors[key]["pre_scale"] = ones
            return ones
        pre_scale = smoother.as_stored(tensors, smoother.feasible(pre_scale))
        smoother.apply(tensors, pre_scale)
        if measured.cache and smoother.folds_into_values:
            measured.cache.value_peaks = measured.cache.value_peaks * smoother.produced(pre_scale)
        return pre_scale

    def _round(
        self, feed: Feed, scheme: Scheme, tensors: BlockTensors, measured: Measurements, pre_scale: Tensor
    ) -> None:
        fitter = Fitter(scheme, measured.inputs[feed], pre_scale) if self.method == "gram" else None
        shared: ModuleTensors = {}
        if scheme.inputs and scheme.static_inputs:
            shared["input_scale"] = static_scale(scheme.inputs, _input_peak(feed, measured, pre_scale))
        for keys in (keys for keys in feed.fused if keys[0] in self.layout.schemes):
            weights = [tensors[key]["weight"].float() for key in keys]
            peaks = [weight.abs().amax() for weight in weights]
            if scheme.shares_scale:
                peaks = [torch.stack(peaks).amax()] * len(peaks)
            if fitter:
                rounded = fitter.fit(weights, peaks)
            else:
                rounded = [round_weight(scheme, weight, peak) for weight, peak in zip(weights, peaks, strict=True)]
            for key, result in zip(keys, rounded, strict=True):
                tensors[key] |= result | shared


def _input_peak(feed: Feed, measured: Measurements, pre_scale: Tensor) -> Tensor:
    """ModelOpt measures under each linear's own pre-scale; the range also has to cover the one that is stored."""
    found = [measured.modelopt[key] for key in feed.linears if key in measured.modelopt]
    is_smoothed = bool((pre_scale != 1).any())
    theirs = [f.input_peak for f in found if f.input_peak is not None and is_smoothed == (f.pre_scale is not None)]
    return torch.stack([(measured.inputs[feed].peak * pre_scale).amax(), *theirs]).amax()


def _share_input_scale(experts: list[ModuleTensors]) -> None:
    """The kernels quantize the inputs of all experts at once."""
    if scales := [expert["input_scale"] for expert in experts if "input_scale" in expert]:
        for expert in experts:
            expert["input_scale"] = torch.stack(scales).amax()


def _cache_scales(numbers: Numbers, cache: CacheStatistics) -> ModuleTensors:
    key_peak, value_peak = cache.key_peak, cache.value_peaks.amax()
    return {
        "key_scale": static_scale(numbers, key_peak),
        "value_scale": static_scale(numbers, value_peak),
        "cache_scale": static_scale(numbers, torch.maximum(key_peak, value_peak)),
    }
