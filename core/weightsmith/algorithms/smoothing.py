"""Searches the pre-quant scale of an input group.

For 4-bit weights the candidates are those of AWQ (Lin et al. 2023, arXiv:2306.00978), and for INT8 those of SmoothQuant
(Xiao et al. 2022, arXiv:2211.10438). They are scored from the input's statistics, with no forward pass.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..architecture import Key
from ..formats.quantize import dequantize, fake_quantize, quantize_rtn, static_scale
from ..formats.spec import Element, QuantScheme
from .observers import InputObserver
from .scaled_weights import ScaledWeights

_ALPHAS = (0.6, 0.7, 0.8, 0.9, 0.95, 1.0)
# The powers of a channel's root mean square. The first leaves the input as it is.
_EXPONENTS: dict[Element, tuple[float, ...]] = {"int4": (0, 0.2, 0.35, 0.5, 0.7), "fp4": (0, 0.2, 0.35)}
# FP4's small groups adapt to each token, so a slight gain on the samples is often a loss on other text.
_FP4_ERROR_TO_BEAT = 0.7
# A channel that was small on the samples may be large on other text, the likelier the fewer the samples were. So each
# channel's amax gains this many tokens, divided by the samples' tokens, times the median amax; within these bounds.
_HEADROOM_TOKENS, _LEAST_HEADROOM, _MOST_HEADROOM = 6000, 0.35, 1.5
_INT8_ERROR_AFTER_GPTQ = 0.5  # the share of plain rounding's error that counts against the activations'
_SAMPLED_ROWS = 512
ENERGY_POWER, WEIGHT_POWER = 0.1, 0.2  # of the closed form


def search_pre_quant_scale(
    scheme: QuantScheme,
    weights: ScaledWeights,
    keys: list[Key],
    inputs: InputObserver,
    feasible: Callable[[Tensor], Tensor],
    alpha: float | None,
) -> Tensor:
    """The candidate [in] under which round-to-nearest changes the linears' outputs least."""
    stride = max(1, sum(map(weights.height, keys)) // _SAMPLED_ROWS)
    rows = torch.cat([weights.rows(key, slice(None, None, stride)) for key in keys])
    if scheme.weights.element in _EXPONENTS:
        sizes = _floored(inputs.hessian_diag.sqrt())
        found = [sizes**-exponent for exponent in _EXPONENTS[scheme.weights.element]]
    else:
        weight_amax = torch.stack([weights.column_amax(key) for key in keys]).amax(0)
        found = list(_smoothquant_candidates(weight_amax, inputs, _ALPHAS if alpha is None else (alpha,)))
    candidates = [feasible(candidate / candidate.log().mean().exp()) for candidate in found]
    errors = torch.stack([_output_error(scheme, rows, inputs, candidate) for candidate in candidates])
    if scheme.weights.element == "fp4":
        errors[0] *= _FP4_ERROR_TO_BEAT
    return torch.stack(candidates).index_select(0, errors.nan_to_num(torch.inf).argmin()[None])[0]


def balancing_scale(weights: ScaledWeights, keys: list[Key], energy: Tensor) -> Tensor:
    """A pre-quant scale [in] in closed form, from each channel's mean square `energy` and that of its weights."""
    stride = max(1, sum(map(weights.height, keys)) // _SAMPLED_ROWS)
    squares = torch.cat([weights.rows(key, slice(None, None, stride)) for key in keys]).square()
    power = (squares / (squares.mean(1, keepdim=True) + 1e-20)).mean(0)
    found = _floored(power) ** WEIGHT_POWER / _floored(energy.sqrt()) ** (2 * ENERGY_POWER)
    return found / found.log().mean().exp()


def _smoothquant_candidates(weight_amax: Tensor, inputs: InputObserver, alphas: tuple[float, ...]) -> Iterator[Tensor]:
    headroom = min(max(_HEADROOM_TOKENS / inputs.tokens, _LEAST_HEADROOM), _MOST_HEADROOM)
    input_amax = _floored(inputs.amax + headroom * inputs.amax.median())
    return (_floored(weight_amax) ** (1 - alpha) / input_amax**alpha for alpha in alphas)


def _floored(sizes: Tensor) -> Tensor:
    return torch.maximum(sizes, sizes.amax() * 1e-5 + 1e-20)


def _output_error(scheme: QuantScheme, rows: Tensor, inputs: InputObserver, pre_quant_scale: Tensor) -> Tensor:
    """The squared error of some rows' outputs. Channels' errors are nearly independent, so diag(H) is enough."""
    smoothed = rows / pre_quant_scale
    weight_errors = (dequantize(scheme, quantize_rtn(scheme, smoothed)) - smoothed).square_().sum(0)
    error = weight_errors @ (inputs.hessian_diag * pre_quant_scale.square())
    if scheme.inputs is None:
        return error
    if scheme.weights.element == "int8":
        error *= _INT8_ERROR_AFTER_GPTQ
    sample = inputs.sample * pre_quant_scale
    scale = static_scale(scheme.inputs, (inputs.amax * pre_quant_scale).amax()) if scheme.static_inputs else None
    input_errors = (fake_quantize(scheme.inputs, sample, scale) - sample).square_().mean(0)
    return error + input_errors @ smoothed.square().sum(0)
