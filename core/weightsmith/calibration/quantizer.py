"""Quantizes one block as its layout asks: measure it, smooth it, round it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..architecture import Feed, Role
from ..formats.catalogue import FORMATS, Format
from ..formats.rounding import ModuleTensors, round_weight, static_scale
from ..formats.scheme import Numbers, Scheme
from ..recipe import MethodName, Recipe
from ..targets.codec import BlockTensors
from ..targets.layout import BlockLayout
from .folding import Smoother
from .gram_method import Fitter
from .modelopt_method import Calibrated, calibrate_with_modelopt
from .runner import LoadedBlock, Runner
from .smoothing import search_pre_scale
from .statistics import CacheStatistics, InputStatistics


@dataclass
class Measurements:
    inputs: dict[Feed, InputStatistics] = field(default_factory=dict)
    modelopt: dict[Role, Calibrated] = field(default_factory=dict)
    cache: CacheStatistics | None = None


@dataclass(frozen=True)
class BlockQuantizer:
    layout: BlockLayout
    recipe: Recipe
    head_size: int

    @property
    def format(self) -> Format:
        is_head = self.layout.block.layer is None
        return FORMATS[self.recipe.lm_head or "full_prec" if is_head else self.recipe.format]

    @property
    def method(self) -> MethodName | None:
        methods = self.format.methods if self._feeds else ()
        return self.recipe.method if self.recipe.method in methods else next(iter(methods), None)

    @property
    def _feeds(self) -> dict[Feed, Scheme]:
        schemes = self.layout.schemes
        return {feed: schemes[feed.linears[0]] for feed in self.layout.block.feeds if feed.linears[0] in schemes}

    def measure(
        self, runner: Runner, tensors: BlockTensors, hidden: Tensor, batch_size: int
    ) -> tuple[Measurements, Tensor]:
        """One pass through the unquantized block, which also gives the next block's input."""
        loaded, measured = runner.load(self.layout.block, tensors), Measurements()
        hooks = self._attach(loaded, measured, tokens=hidden.shape[0] * hidden.shape[1])
        outputs: list[Tensor] = []

        def run_samples() -> None:
            if outputs or self.layout.block.layer is None:
                for _ in loaded.batches(hidden, batch_size):
                    pass
            outputs.append(hidden if outputs or self.layout.block.layer is None else loaded.run(hidden, batch_size))
            loaded.cache_hook = None
            for hook in hooks:
                hook.remove()

        if self.method == "modelopt":
            groups = {role: scheme.weights.group for role, scheme in self.layout.schemes.items()}
            measured.modelopt = calibrate_with_modelopt(loaded, groups, self.format, self.recipe.alpha, run_samples)
        else:
            run_samples()
        return measured, outputs[0]

    def _attach(
        self, loaded: LoadedBlock, measured: Measurements, tokens: int
    ) -> list[torch.utils.hooks.RemovableHandle]:
        device, with_gram = next(loaded.parameters()).device, self.method == "gram"
        hooks = []
        for feed in self._feeds if self.method else ():
            linear = loaded.linears[feed.linears[0]]
            inputs = measured.inputs[feed] = InputStatistics(linear.in_features, device, tokens, with_gram=with_gram)
            hooks.append(linear.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.add(args[0])))
        if self.layout.cache:
            loaded.cache_hook = measured.cache = CacheStatistics(device)
        return hooks

    def quantize(self, tensors: BlockTensors, measured: Measurements) -> None:
        """Replace the block's weights by codes and scales."""
        # Backwards, since smoothing a linear may rescale the rows of the one that feeds it.
        for feed, scheme in reversed(self._feeds.items()):
            pre_scale = self._smooth(Smoother(self.layout.block, feed, scheme, self.head_size), tensors, measured)
            if not scheme.at_load:
                self._round(feed, scheme, tensors, measured, pre_scale)
        for module in self.layout.block.modules:
            if module.kind == "table" and (table_scheme := self.layout.schemes.get(module.role)):
                tensors[module.role] |= round_weight(table_scheme, tensors[module.role]["weight"])
        if self.layout.cache and measured.cache:
            tensors["cache"] = _cache_scales(self.layout.cache, measured.cache)

    def _smooth(self, smoother: Smoother, tensors: BlockTensors, measured: Measurements) -> Tensor:
        feed, scheme = smoother.feed, smoother.scheme
        weights = [tensors[role]["weight"] for role in feed.linears]
        pre_scale = None
        if smoother.possible and self.method == "gram":
            pre_scale = search_pre_scale(scheme, weights, measured.inputs[feed], smoother.feasible, self.recipe.alpha)
        elif smoother.possible:
            pre_scale = _modelopt_pre_scale(feed, measured)
        if pre_scale is None:
            ones = torch.ones(weights[0].shape[1], device=weights[0].device)
            for role in feed.linears if scheme.keeps_pre_scale else ():
                tensors[role]["pre_scale"] = ones
            return ones
        pre_scale = smoother.feasible(pre_scale)
        if scheme.keeps_pre_scale:  # the weights have to undo the factors as they will be stored
            pre_scale = pre_scale.to(getattr(torch, self.layout.dtype)).float()
        smoother.apply(tensors, pre_scale)
        if measured.cache and smoother.folds_into_values:
            measured.cache.value_peaks = measured.cache.value_peaks * smoother.produced(pre_scale)
        return pre_scale

    def _round(
        self, feed: Feed, scheme: Scheme, tensors: BlockTensors, measured: Measurements, pre_scale: Tensor
    ) -> None:
        weights = [tensors[role]["weight"].float() for role in feed.linears]
        peaks = [weight.abs().amax() for weight in weights]
        if scheme.shares_scale:
            peaks = [torch.stack(peaks).amax()] * len(peaks)
        if self.method == "gram":
            rounded = Fitter(scheme, measured.inputs[feed], pre_scale).fit(weights, peaks)
        else:
            rounded = [round_weight(scheme, weight, peak) for weight, peak in zip(weights, peaks, strict=True)]
        for role, result in zip(feed.linears, rounded, strict=True):
            tensors[role] |= result
            if scheme.inputs and scheme.static_inputs:
                tensors[role]["input_scale"] = static_scale(scheme.inputs, self._input_peak(feed, measured, pre_scale))

    def _input_peak(self, feed: Feed, measured: Measurements, pre_scale: Tensor) -> Tensor:
        """ModelOpt measures under each linear's own pre-scale; the range also has to cover the one that is stored."""
        found = [measured.modelopt[role] for role in feed.linears if role in measured.modelopt]
        is_smoothed = bool((pre_scale != 1).any())
        theirs = [f.input_peak for f in found if f.input_peak is not None and is_smoothed == (f.pre_scale is not None)]
        return torch.stack([(measured.inputs[feed].peak * pre_scale).amax(), *theirs]).amax()


def _modelopt_pre_scale(feed: Feed, measured: Measurements) -> Tensor | None:
    """ModelOpt finds one for each linear, and its exporter gives fused linears their mean."""
    found = [scale for role in feed.linears if (scale := measured.modelopt[role].pre_scale) is not None]
    return torch.stack(found).mean(0).flatten() if found else None


def _cache_scales(numbers: Numbers, cache: CacheStatistics) -> ModuleTensors:
    key_peak, value_peak = cache.key_peak, cache.value_peaks.amax()
    return {
        "key_scale": static_scale(numbers, key_peak),
        "value_scale": static_scale(numbers, value_peak),
        "cache_scale": static_scale(numbers, torch.maximum(key_peak, value_peak)),
    }
