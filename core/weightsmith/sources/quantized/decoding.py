"""What the readers of quantized checkpoints share."""

from dataclasses import replace

from torch import Tensor

from ...architecture import Module
from ...formats.quantize import ModuleTensors, dequantize
from ...formats.spec import QuantScheme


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


def real_weight(scheme: QuantScheme | None, tensors: ModuleTensors) -> Tensor:
    """The weight that takes the linear's own input, before any pre-scale."""
    if scheme is None or scheme.at_load:
        return tensors["weight"]
    weight = dequantize(replace(scheme, through_fp8=False, fp8_scales=False), tensors)
    return weight.mul_(tensors["pre_quant_scale"]) if "pre_quant_scale" in tensors else weight
