"""What the readers of quantized checkpoints share."""

from dataclasses import replace

import torch
from torch import Tensor

from ...architecture import Module
from ...formats.packing import unpack_fp4
from ...formats.quantize import ModuleTensors, dequantize
from ...formats.spec import QuantScheme
from .stacks import StoredStack


def with_rows_of(wanted: Module, held: Module, value: Tensor, fill: float = 0) -> Tensor:
    """The rows of `held` where `wanted`, the same module with other padding, has them."""
    if wanted.shape[0] == held.shape[0]:
        return value
    result = value.new_full((wanted.shape[0], *value.shape[1:]), fill)
    for index, spans in enumerate(zip(wanted.rows, held.rows, strict=True)):
        part = range(min(span.size for span in spans))
        to, of = ([row for rows in module.stored_rows(index, part) for row in rows] for module in (wanted, held))
        result[to] = value[of]
    return result


def real_scales(stored: Tensor) -> Tensor:
    """Stored scales in float32. A plain byte is an E8M0 number, which means 2^(byte - 127)."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def real_stack(stack: StoredStack, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The floats of some of a stack's experts. Only one expert at a time is held in float32."""
    result, (height, width) = torch.empty((len(codes), *stack.shape[1:]), dtype=dtype), stack.block
    for expert, (own, grid) in enumerate(zip(codes, real_scales(scales), strict=True)):
        values = unpack_fp4(own.flatten(1)) if stack.is_mxfp4 else own.float()
        rows, columns = map(torch.arange, values.shape)
        values *= torch.atleast_2d(grid)[rows // height][:, columns // width]
        result[expert] = values.T if stack.is_mxfp4 else values
    return result


def real_weight(scheme: QuantScheme | None, tensors: ModuleTensors) -> Tensor:
    """The weight that takes the linear's own input, before any pre-scale."""
    if scheme is None or scheme.at_load:
        return tensors["weight"]
    weight = dequantize(replace(scheme, through_fp8=False, fp8_scales=False), tensors)
    return weight.mul_(tensors["pre_quant_scale"]) if "pre_quant_scale" in tensors else weight
