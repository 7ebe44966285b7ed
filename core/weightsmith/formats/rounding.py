"""Real numbers to codes and back. Codes are held as floats that lie on the element's grid."""

import torch
from torch import Tensor

from .scheme import BITS, LARGEST, Content, Element, Numbers, Scheme

ModuleTensors = dict[Content, Tensor]
BlockTensors = dict[str, ModuleTensors]  # by the modules' keys

CODE_TYPE = torch.bfloat16  # holds every code exactly
# Each step of rounding is a pass over memory, so a CPU takes what fits its cache, and a GPU what hides its launches.
_WEIGHTS_AT_A_TIME = {"cpu": 2**17, "cuda": 2**25}
_SMALLEST_E4M3 = 2.0**-9
_EXPONENT_BITS = 0x7F800000
# Of each small float: its smallest normal value, and the bits of its fraction.
FLOAT_GRIDS: dict[Element, tuple[float, int]] = {"fp8": (2.0**-6, 3), "fp4": (1.0, 1)}


def nearest(element: Element, values: Tensor) -> Tensor:
    """The closest code to each float32 value, with ties to even."""
    largest = LARGEST[element]
    if element not in FLOAT_GRIDS:
        return values.round().clamp_(-largest - 1, largest)
    smallest_normal, fraction_bits = FLOAT_GRIDS[element]
    values = values.clamp(-largest, largest)
    step = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = step.clamp_(min=smallest_normal).mul_(2.0**-fraction_bits)
    return values.div_(step).round_().mul_(step)


def rows_at_a_time(weight: Tensor, device: torch.device | None = None) -> int:
    """Even, since some formats pack rows in pairs."""
    return 2 * max(1, _WEIGHTS_AT_A_TIME[(device or weight.device).type] // (2 * weight.shape[-1]))


def joined_rows(parts: list[ModuleTensors]) -> ModuleTensors:
    """The codes and scales of a weight whose rows were rounded in turn."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) if v.ndim else v for name, v in parts[0].items()}


def in_groups(values: Tensor, group: int | None) -> Tensor:
    return torch.unflatten(values, -1, (-1, group or values.shape[-1]))


def static_scale(numbers: Numbers, peak: Tensor) -> Tensor:
    """The one scale of a tensor whose largest magnitude is `peak`; the global scale, where groups have their own."""
    reach = LARGEST[numbers.element] * (LARGEST["fp8"] if numbers.scale_type == "e4m3" else 1)
    return storable(numbers if numbers.per_tensor else Numbers(numbers.element), peak.float() / reach)


def storable(numbers: Numbers, scale: Tensor) -> Tensor:
    """`scale` as the files will hold it. An all-zero group gets 1, since a runtime may divide by it."""
    if numbers.scale_type == "e8m0":
        return torch.exp2(torch.log2(scale).ceil().clamp(-127, 127))
    if numbers.smallest_scale:
        scale = scale.clamp(min=numbers.smallest_scale)
    scale = torch.where(scale == 0, 1.0, scale)
    if numbers.scale_type == "e4m3":
        return nearest("fp8", scale.clamp(min=_SMALLEST_E4M3))
    dtype = getattr(torch, numbers.scale_type)
    # Some files hold the reciprocal, which has to be finite too.
    smallest = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(torch.float32).tiny)
    return scale.clamp(min=smallest).to(dtype).float()


def group_scales(numbers: Numbers, values: Tensor, global_scale: Tensor | None = None) -> Tensor:
    """For each group, the scale that puts its largest magnitude on the largest code."""
    peaks = in_groups(values, numbers.group).abs().amax(-1)
    if numbers.scale_type == "e4m3":
        assert global_scale is not None
        return storable(numbers, peaks / (LARGEST[numbers.element] * global_scale))
    return storable(numbers, peaks / LARGEST[numbers.element])


def steps(numbers: Numbers, scale: Tensor, global_scale: Tensor | None) -> Tensor:
    """What a code is multiplied by."""
    return scale * global_scale if numbers.scale_type == "e4m3" and global_scale is not None else scale


def shared_scale(scheme: Scheme, peak: Tensor) -> Tensor | None:
    """The per-tensor or global scale of weights that reach `peak`, if the scheme has either."""
    if scheme.through_fp8:
        return static_scale(Numbers("fp8"), peak)
    return static_scale(scheme.weights, peak) if scheme.weights.per_tensor or scheme.has_global_scale else None


def weight_scales(scheme: Scheme, weight: Tensor, peak: Tensor) -> ModuleTensors:
    """The scales that clip nothing. `peak` is the largest magnitude among all the weights that share a scale."""
    shared = shared_scale(scheme, peak)
    if shared is not None and scheme.weights.per_tensor:
        return {"scale": shared.expand(len(weight), 1)}
    scales: ModuleTensors = {"scale": group_scales(scheme.weights, weight, shared)}
    return scales if shared is None else scales | {"global_scale": shared}


def round_weight(scheme: Scheme, weight: Tensor, peak: Tensor | None = None) -> ModuleTensors:
    """Round each weight to its nearest code."""
    numbers, weight = scheme.weights, weight.float()
    if numbers.like_trtllm:
        return _round_like_trtllm(numbers, weight)
    if numbers.clamp:
        weight = weight.clamp(-numbers.clamp, numbers.clamp)
    scales = weight_scales(scheme, weight, weight.abs().amax() if peak is None else peak)
    step = steps(numbers, scales["scale"], scales.get("global_scale"))
    codes = nearest(numbers.element, in_groups(weight, numbers.group) / step[..., None])
    return scales | {"weight": codes.flatten(-2)}


def _round_like_trtllm(numbers: Numbers, weight: Tensor) -> ModuleTensors:
    dtype = getattr(torch, numbers.scale_type)
    groups, reach = in_groups(weight.to(dtype).float(), numbers.group), 2 ** (BITS[numbers.element] - 1)
    scale = groups.abs().amax(-1, keepdim=True) / reach
    exact = torch.where(scale == 0, 0.0, groups / scale)
    whole = exact.trunc()
    codes = (whole + (exact - whole).mul(2).trunc()).clamp(-reach, reach - 1)
    return {"weight": codes.flatten(-2), "scale": scale[..., 0].to(dtype).float()}


def as_multiplied(scheme: Scheme, real: Tensor, global_scale: Tensor | None) -> Tensor:
    """Dequantized weights as the kernel's multiplication sees them."""
    if scheme.through_fp8 and global_scale is not None:
        return nearest("fp8", real / global_scale) * global_scale
    return real


def _with_fp8_scales(codes: Tensor, scale: Tensor) -> Tensor:
    """Grouped INT4 codes as vLLM's W4A8 kernel multiplies them. The scales leave room in FP8 for a code of -8."""
    room, row_scale = 8, scale.amax(-1, keepdim=True).clamp(min=_SMALLEST_E4M3) / LARGEST["fp8"]
    relative = nearest("fp8", nearest("fp8", scale / row_scale) / room)
    return nearest("fp8", codes * relative[..., None]).flatten(-2).mul_(row_scale * room)


def dequantize(scheme: Scheme, tensors: ModuleTensors) -> Tensor:
    if scheme.fp8_scales:
        return _with_fp8_scales(in_groups(tensors["weight"].float(), scheme.weights.group), tensors["scale"])
    step = steps(scheme.weights, tensors["scale"], tensors.get("global_scale"))
    real = (in_groups(tensors["weight"].float(), scheme.weights.group) * step[..., None]).flatten(-2)
    return as_multiplied(scheme, real, tensors.get("global_scale"))


def round_activations(numbers: Numbers, values: Tensor, static: Tensor | None) -> Tensor:
    """Quantize and dequantize, as a runtime does to a linear's input or to the KV cache."""
    if numbers.clamp:
        values = values.clamp(-numbers.clamp, numbers.clamp)
    if numbers.per_tensor:
        assert static is not None
        return nearest(numbers.element, values / static).mul_(static)
    step = steps(numbers, group_scales(numbers, values, static), static)[..., None]
    return nearest(numbers.element, in_groups(values, numbers.group) / step).mul_(step).flatten(-2)
