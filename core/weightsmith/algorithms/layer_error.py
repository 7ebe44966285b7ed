"""Estimates how much quantization changes what a linear computes, from a few of its rows and tokens."""

import torch
from torch import Tensor

from ..architecture import Key
from ..compute.transfer import upload
from ..formats.quantize import ModuleTensors, dequantize, fake_quantize
from ..formats.spec import QuantScheme
from .observers import InputObserver
from .scaled_weights import ScaledWeights

_ROWS, _TOKENS = 64, 128


def squared_error(
    scheme: QuantScheme,
    weights: ScaledWeights,
    key: Key,
    rounded: ModuleTensors,
    inputs: InputObserver | None,
    pre_quant_scale: Tensor,
) -> Tensor:
    """The squared error of a linear's output, relative to that output. Without `inputs` it is that of the weights.

    It is NaN if the solver has broken down, which packing the codes into integers would hide.
    """
    rows = slice(None, None, max(1, weights.height(key) // _ROWS) | 1)
    few = {name: upload(value[rows], weights.device) if value.ndim == 2 else value for name, value in rounded.items()}
    expected, found = weights.rows(key, rows), dequantize(scheme, few)
    if inputs:
        sample = inputs.sample
        sample = served = sample[:: max(1, len(sample) // _TOKENS)] * pre_quant_scale
        if scheme.inputs:
            served = fake_quantize(scheme.inputs, sample, rounded.get("input_scale"))
        expected, found = sample @ expected.T, served @ found.T
    error = torch.nan_to_num((found - expected).square().sum() / expected.square().sum(), posinf=0)
    return torch.where(few["weight"].isnan().any(), torch.nan, error)
