"""The search for a pre-scale (AWQ's, and SmoothQuant's), scored from an input's statistics with no forward pass."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..formats.rounding import dequantize, round_activations, round_weight, static_scale
from ..formats.scheme import Scheme
from .statistics import InputStatistics

K = dict(alphas=(0.5, 0.6, 0.7, 0.8, 0.9), exps=(0.0, 0.2, 0.35, 0.5, 0.7), head=1.0, wgain=1.0, pfloor=0.0, fp4w=0.0)
_SAMPLED_ROWS = 512


def search_pre_scale(
    scheme: Scheme, weights: list[Tensor], inputs: InputStatistics, feasible: Callable[[Tensor], Tensor], alpha: float | None
) -> Tensor:
    stride = max(1, sum(map(len, weights)) // _SAMPLED_ROWS)
    rows = torch.cat([weight[::stride] for weight in weights]).float()
    column_peaks = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0).float()
    candidates = [feasible(c / c.log().mean().exp()) for c in _candidates(scheme, column_peaks, inputs, alpha)]
    errors = torch.stack([_output_error(scheme, rows, inputs, candidate) for candidate in candidates])
    return candidates[int(errors.argmin())]


def _candidates(scheme: Scheme, column_peaks: Tensor, inputs: InputStatistics, alpha: float | None) -> Iterator[Tensor]:
    if scheme.weights.element == "int8":
        peaks, column_peaks = _floored(inputs.peak + K["pfloor"] * inputs.peak.median()), _floored(column_peaks)
        return (column_peaks ** (1 - a) / peaks**a for a in (K["alphas"] if alpha is None else (alpha,)))
    sizes = _floored(inputs.energy.sqrt())
    return (sizes**-exponent * _floored(column_peaks) ** (K["fp4w"] * (exponent > 0)) for exponent in K["exps"])


def _floored(sizes: Tensor) -> Tensor:
    return sizes.clamp(min=float(sizes.max()) * 1e-5 + 1e-20)


def _output_error(scheme: Scheme, rows: Tensor, inputs: InputStatistics, pre_scale: Tensor) -> Tensor:
    smoothed = rows / pre_scale
    weight_errors = (dequantize(scheme, round_weight(scheme, smoothed)) - smoothed).square_().sum(0)
    error = K["wgain"] * weight_errors @ (inputs.energy * pre_scale.square())
    if scheme.inputs is None:
        return error
    sample = inputs.sample * pre_scale
    scale = static_scale(scheme.inputs, (inputs.peak * pre_scale).amax() * K["head"]) if scheme.static_inputs else None
    input_errors = (round_activations(scheme.inputs, sample, scale) - sample).square_().mean(0)
    return error + input_errors @ smoothed.square().sum(0)
