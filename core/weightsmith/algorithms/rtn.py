"""Round-to-nearest (RTN), with static scales from each input's amax.

Other algorithms extend this class. It walks a block's input groups, folds their pre-quant scales, and sets the scales
of inputs and the KV cache. A subclass overrides `pre_quant_scale` to smooth a group, and `round` to choose other codes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan

import torch
from torch import Tensor

from ..architecture import CACHE, InputGroup, Key
from ..compute.transfer import HOST
from ..errors import Failed
from ..formats.catalogue import FORMATS, Format
from ..formats.quantize import CODE_TYPE, BlockTensors, ModuleTensors, joined_rows, quantize_rtn, static_scale
from ..formats.spec import QuantScheme, QuantSpec
from .calibration_pass import LayerStats, StatsRequest
from .folding import Smoother
from .interface import LayerJob, QuantizedLayer
from .layer_error import squared_error
from .observers import InputObserver
from .scaled_weights import ScaledWeights


@dataclass(frozen=True)
class GroupJob:
    """The linears of one input group while they are quantized."""

    group: InputGroup
    scheme: QuantScheme
    fused: tuple[tuple[Key, ...], ...]  # the quantized ones, in the sets that a runtime multiplies as one matrix
    weights: ScaledWeights
    stats: LayerStats
    inputs: InputObserver | None  # None for a format that needs no calibration
    pre_quant_scale: Tensor  # [in]: what smoothing has multiplied the input by, and divided the weights' columns by
    errors: dict[Key, Tensor]  # the squared relative error of each of the block's linears, as they are stored

    @property
    def keys(self) -> list[Key]:
        return [key for keys in self.fused for key in keys]


class RoundToNearest:
    def __init__(self, job: LayerJob) -> None:
        self.job, self.layout, self.recipe, self.device = job, job.layout, job.request.recipe, job.placement.device
        schemes = job.layout.schemes
        groups = (part for group in job.layout.block.input_groups for part in _by_scheme(group, schemes))
        self.schemes = {group: schemes[key] for group in groups for key in group.linears if key in schemes}

    @cached_property
    def needs(self) -> StatsRequest:
        calibrated = (group for group in self.schemes if self.format_of(group).is_calibrated_by(self.recipe.method))
        return StatsRequest({group: self.needs_hessian(group) for group in calibrated}, self.layout.cache is not None)

    def needs_hessian(self, group: InputGroup) -> bool:
        return False

    def pre_quant_scale(self, job: GroupJob, smoother: Smoother) -> Tensor | None:
        """The factor [in] for each input channel of a group that can be smoothed, or None to leave it as it is."""
        return None

    def round(self, job: GroupJob) -> Iterable[ModuleTensors]:
        """The codes and scales of each of the group's linears, whose weights are smoothed already."""
        for keys in job.fused:
            for key, amax in zip(keys, self.weight_amax(job, keys), strict=True):
                yield _nearest(job.scheme, job.weights, key, amax)

    def quantize_groups(self, jobs: list[GroupJob], stats: LayerStats) -> None:
        """Rounds and stores the block's groups, all of which are smoothed already."""
        for job in jobs:
            self.store(job, self.round(job))

    def weight_amax(self, job: GroupJob, keys: tuple[Key, ...]) -> list[Tensor]:
        """The amax that each of some fused linears takes its per-tensor or global scale from."""
        if not (job.scheme.weights.per_tensor or job.scheme.has_global_scale):
            return [torch.ones((), device=self.device)] * len(keys)  # nothing reads them
        own = [self.own_weight_amax(job, key) for key in keys]
        return [torch.stack(own).amax()] * len(own) if job.scheme.shares_scale else own

    def own_weight_amax(self, job: GroupJob, key: Key) -> Tensor:
        return job.weights.amax(key)

    def input_scale(self, job: GroupJob, spec: QuantSpec, pre_quant_scale: Tensor) -> Tensor:
        """The static scale of a group's input."""
        return static_scale(spec, (job.stats.inputs[job.group].amax * pre_quant_scale).amax())

    def cache_scales(self, spec: QuantSpec, stats: LayerStats, value_factors: Tensor | float) -> ModuleTensors:
        """The static scales of the KV cache. Smoothing has multiplied the values' channels by `value_factors`."""
        assert stats.cache
        keys, values = stats.cache.key_amax, (stats.cache.value_amax * value_factors).amax()
        return {
            "key_scale": static_scale(spec, keys),
            "value_scale": static_scale(spec, values),
            "cache_scale": static_scale(spec, torch.maximum(keys, values)),
        }

    def format_of(self, group: InputGroup) -> Format:
        block, key = self.layout.block, next(key for key in group.linears if key in self.layout.schemes)
        return FORMATS[self.job.request.format_of(block, block.module(key)) or "full_prec"]

    def applies_to(self, group: InputGroup) -> bool:
        """Whether the recipe's method is one for this group's format. In a mix, the others are rounded to nearest."""
        return self.recipe.method in self.format_of(group).methods

    def least_input_scale(self, scheme: QuantScheme) -> float:
        return (self.recipe.min_input_scale or 0) if scheme.has_lone_input_scale else 0

    def quantize(self, tensors: BlockTensors, stats: LayerStats) -> QuantizedLayer:
        block, weights = self.layout.block, ScaledWeights(tensors, self.device)
        jobs, errors = list[GroupJob](), dict[Key, Tensor]()
        value_factors: Tensor | float = 1.0
        # The last group goes first, since smoothing it may rescale the rows of a linear that feeds it.
        for group, scheme in reversed(self.schemes.items()):
            fused = tuple(keys for keys in group.fused if keys[0] in self.layout.schemes)
            inputs = stats.inputs.get(group) if group in self.needs.inputs else None
            ones = torch.ones(block.module(fused[0][0]).shape[1], device=self.device)
            smoother = Smoother(self.layout, group, scheme, self.job.request.architecture.head_size)
            jobs.append(
                job := self._smoothed(GroupJob(group, scheme, fused, weights, stats, inputs, ones, errors), smoother)
            )
            if smoother.is_possible and smoother.folds_into_values:
                value_factors = smoother.for_prev_op(job.pre_quant_scale)
        self.quantize_groups(jobs, stats)
        routed = (module for module in block.modules if module.is_routed and module.role == "down_proj")
        _share_input_scale([weights.tensors.get(module.key, {}) for module in routed])
        for key in (module.key for module in block.modules if module.kind == "table"):
            if key in self.layout.schemes:
                weights.tensors[key] |= _nearest(self.layout.schemes[key], weights, key, None)
        tensors = weights.finished()
        if self.layout.cache:
            tensors[CACHE] = self.cache_scales(self.layout.cache, stats, value_factors)
        error = float(torch.stack(list(errors.values())).mean().sqrt()) if errors else None
        if error is not None and isnan(error):
            fix = "Check the source's weights, or use a format without calibration."
            raise Failed(f"The activations in {block.name} are too large to round its weights by.", fix)
        return QuantizedLayer(self.layout, tensors, error, weights.row_factors, weights.column_divisors)

    def _smoothed(self, job: GroupJob, smoother: Smoother) -> GroupJob:
        """Applies the group's pre-quant scale to the weights, as the files will hold it."""
        found = self.pre_quant_scale(job, smoother) if smoother.is_possible else None
        if found is None:
            for key in job.keys if job.scheme.stores_pre_quant_scale else ():
                job.weights.tensors[key]["pre_quant_scale"] = job.pre_quant_scale
            return job
        stored = smoother.as_stored(job.weights.tensors, smoother.feasible(found))
        smoother.apply(job.weights, stored)
        return replace(job, pre_quant_scale=stored)

    def static_input_scale(self, job: GroupJob) -> Tensor | None:
        """The scale of a group's input that the files hold, if they hold one."""
        if not (job.scheme.inputs and job.scheme.static_inputs):
            return None
        return self.input_scale(job, job.scheme.inputs, job.pre_quant_scale).clamp(
            min=self.least_input_scale(job.scheme)
        )

    def store(self, job: GroupJob, results: Iterable[ModuleTensors]) -> None:
        """Puts codes and scales in the place of the group's weights, and notes their errors."""
        scheme, weights, scale = job.scheme, job.weights, self.static_input_scale(job)
        shared: ModuleTensors = {} if scale is None else {"input_scale": scale}
        for key, result in zip(job.keys, results, strict=True):
            job.errors[key] = squared_error(scheme, weights, key, result | shared, job.inputs, job.pre_quant_scale)
            if not scheme.at_load:
                weights.replace(key, result | shared)
            if self.job.placement.offloads(module := self.layout.block.module(key)) and module.is_routed:
                weights.tensors[key] = {content: value.to(HOST) for content, value in weights.tensors[key].items()}


def _by_scheme(group: InputGroup, schemes: Mapping[Key, QuantScheme]) -> list[InputGroup]:
    """The group, or its unsmoothed parts if they differ in format, as routed and shared experts may."""
    parts: dict[QuantScheme, list[tuple[Key, ...]]] = {}
    for keys in (keys for keys in group.fused if keys[0] in schemes):
        parts.setdefault(schemes[keys[0]], []).append(keys)
    return [group] if len(parts) < 2 else [InputGroup(tuple(fused), None) for fused in parts.values()]


def stored_beside(weight: Tensor, rounded: ModuleTensors) -> ModuleTensors:
    """Moves the codes of some of a weight's rows to where that weight is kept, in the smallest type that holds them."""
    rounded["weight"] = rounded["weight"].to(CODE_TYPE).to(weight.device)
    return rounded


def _nearest(scheme: QuantScheme, weights: ScaledWeights, key: Key, amax: Tensor | None) -> ModuleTensors:
    weight, pieces = weights.tensors[key]["weight"], weights.pieces(key, block_rows=scheme.weights.block_rows)
    return joined_rows([stored_beside(weight, quantize_rtn(scheme, rows, amax)) for rows in pieces])


def _share_input_scale(experts: list[ModuleTensors]) -> None:
    """Gives all experts the largest of their input scales, since the kernels quantize all their inputs at once."""
    if scales := [expert["input_scale"] for expert in experts if "input_scale" in expert]:
        largest = torch.stack(scales).amax()
        for expert in experts:
            expert["input_scale"] = largest
