"""Turns real numbers into codes and back. Codes are held as floats that lie on the element's grid."""

import torch
from torch import Tensor

from ..dtypes import round_up
from .spec import BITS, LARGEST, Content, Element, QuantScheme, QuantSpec

ModuleTensors = dict[Content, Tensor]
BlockTensors = dict[str, ModuleTensors]  # by the modules' keys

CODE_TYPE = torch.bfloat16  # holds every code exactly
# Each step of rounding is a pass over memory, so a CPU takes what fits its cache, and a GPU what hides its launches.
_WEIGHTS_AT_A_TIME = {"cpu": 2**17, "cuda": 2**25}
_SMALLEST_E4M3 = 2.0**-9
_EXPONENT_BITS = 0x7F800000
# Of each small float type: its smallest normal value, and the bits of its fraction.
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


def rows_at_a_time(weight: Tensor, device: torch.device | None = None, block_rows: int = 1) -> int:
    """How many rows of a weight to work on at once. It is even, since some formats pack rows in pairs."""
    pairs = max(1, _WEIGHTS_AT_A_TIME[(device or weight.device).type] // (2 * weight.shape[-1]))
    return round_up(2 * pairs, block_rows)


def joined_rows(parts: list[ModuleTensors]) -> ModuleTensors:
    """Joins the codes and scales of a weight whose rows were quantized in several parts."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) if v.ndim else v for name, v in parts[0].items()}


def in_groups(values: Tensor, group: int | None) -> Tensor:
    """Views [..., in] as [..., groups, group]."""
    return torch.unflatten(values, -1, (-1, group or values.shape[-1]))


def for_each_row(spec: QuantSpec, by_block: Tensor, rows: int) -> Tensor:
    """Repeats scales [row blocks, groups] so that each row has its own: [rows, groups]."""
    return by_block.repeat_interleave(spec.block_rows, 0)[:rows] if spec.block_rows > 1 else by_block


def static_scale(spec: QuantSpec, amax: Tensor) -> Tensor:
    """The one scale of a tensor with that amax. Where groups have scales of their own, it is the global scale."""
    reach = LARGEST[spec.element] * (LARGEST["fp8"] if spec.scale_type == "e4m3" else 1)
    return storable(spec if spec.per_tensor else QuantSpec(spec.element), amax.float() / reach)


def storable(spec: QuantSpec, scale: Tensor) -> Tensor:
    """Rounds a scale to what the files can hold. An all-zero group gets 1, since a runtime may divide by it."""
    if spec.scale_type == "e8m0":
        return torch.exp2(torch.log2(scale).ceil().clamp(-127, 127))
    if spec.smallest_scale:
        scale = scale.clamp(min=spec.smallest_scale)
    scale = torch.where(scale == 0, 1.0, scale)
    if spec.scale_type == "e4m3":
        return nearest("fp8", scale.clamp(min=_SMALLEST_E4M3))
    dtype = getattr(torch, spec.scale_type)
    # Some files hold the reciprocal, which has to be finite too.
    smallest = max(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, torch.finfo(torch.float32).tiny)
    return scale.clamp(min=smallest).to(dtype).float()


def group_scales(spec: QuantSpec, values: Tensor, global_scale: Tensor | None = None) -> Tensor:
    """The symmetric scales [..., groups] that put the amax of each group or block on the largest code."""
    amax = in_groups(values, spec.group).abs().amax(-1)
    if spec.block_rows > 1:
        by_block = torch.stack([rows.amax(0) for rows in amax.split(spec.block_rows)])
        amax = for_each_row(spec, by_block, len(amax))
    if spec.scale_type == "e4m3":
        assert global_scale is not None
        return storable(spec, amax / (LARGEST[spec.element] * global_scale))
    return storable(spec, amax / LARGEST[spec.element])


def asymmetric_scales(spec: QuantSpec, low: Tensor, high: Tensor) -> ModuleTensors:
    """The scales and zero points that spread the integer codes from `low` to `high`, with zero exactly on a code."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = storable(spec, (high - low) / (2 ** BITS[spec.element] - 1))
    return {"scale": scale, "zero_point": nearest(spec.element, -LARGEST[spec.element] - 1 - low / scale)}


def steps(spec: QuantSpec, scale: Tensor, global_scale: Tensor | None) -> Tensor:
    """What a code is multiplied by: its scale, times the global scale if there is one."""
    return scale * global_scale if spec.scale_type == "e4m3" and global_scale is not None else scale


def shared_scale(scheme: QuantScheme, amax: Tensor) -> Tensor | None:
    """The per-tensor or global scale of weights with that amax, if the scheme has either."""
    if scheme.through_fp8:
        return static_scale(QuantSpec("fp8"), amax)
    return static_scale(scheme.weights, amax) if scheme.weights.per_tensor or scheme.has_global_scale else None


def weight_scales(scheme: QuantScheme, weight: Tensor, amax: Tensor) -> ModuleTensors:
    """The scales that clip nothing of a weight [out, in]. `amax` is that of all the weights which share a scale."""
    spec, shared = scheme.weights, shared_scale(scheme, amax)
    if shared is not None and spec.per_tensor:
        return {"scale": shared.expand(*weight.shape[:-1], 1)}
    if not spec.symmetric:
        return asymmetric_scales(spec, *in_groups(weight, spec.group).aminmax(dim=-1))
    scales: ModuleTensors = {"scale": group_scales(spec, weight, shared)}
    return scales if shared is None else scales | {"global_scale": shared}


def quantize_rtn(scheme: QuantScheme, weight: Tensor, amax: Tensor | None = None) -> ModuleTensors:
    """Round-to-nearest: the codes [out, in] of a weight, with scales that clip nothing."""
    spec, weight = scheme.weights, weight.float()
    if spec.like_trtllm:
        return _round_like_trtllm(spec, weight)
    if spec.clamp:
        weight = weight.clamp(-spec.clamp, spec.clamp)
    scales = weight_scales(scheme, weight, weight.abs().amax() if amax is None else amax)
    exact = in_groups(weight, spec.group) / steps(spec, scales["scale"], scales.get("global_scale"))[..., None]
    if "zero_point" in scales:
        exact += scales["zero_point"][..., None]
    return scales | {"weight": nearest(spec.element, exact).flatten(-2)}


def _round_like_trtllm(spec: QuantSpec, weight: Tensor) -> ModuleTensors:
    dtype = getattr(torch, spec.scale_type)
    groups, reach = in_groups(weight.to(dtype).float(), spec.group), 2 ** (BITS[spec.element] - 1)
    scale = groups.abs().amax(-1, keepdim=True) / reach
    exact = torch.where(scale == 0, 0.0, groups / scale)
    whole = exact.trunc()
    codes = (whole + (exact - whole).mul(2).trunc()).clamp(-reach, reach - 1)
    return {"weight": codes.flatten(-2), "scale": scale[..., 0].to(dtype).float()}


def as_multiplied(scheme: QuantScheme, real: Tensor, global_scale: Tensor | None) -> Tensor:
    """Dequantized weights as the kernel's multiplication sees them, which for W4A8 is rounded to FP8."""
    if scheme.through_fp8 and global_scale is not None:
        return nearest("fp8", real / global_scale) * global_scale
    return real


def _with_fp8_scales(codes: Tensor, scale: Tensor) -> Tensor:
    """Grouped INT4 codes as vLLM's W4A8 kernel multiplies them. The scales leave room in FP8 for a code of -8."""
    room, row_scale = 8, scale.amax(-1, keepdim=True).clamp(min=_SMALLEST_E4M3) / LARGEST["fp8"]
    relative = nearest("fp8", nearest("fp8", scale / row_scale) / room)
    return nearest("fp8", codes * relative[..., None]).flatten(-2).mul_(row_scale * room)


def dequantize(scheme: QuantScheme, tensors: ModuleTensors) -> Tensor:
    """The float32 weight [out, in] that a runtime computes with, from its codes and scales."""
    codes = in_groups(tensors["weight"].float(), scheme.weights.group)
    if "zero_point" in tensors:
        codes = codes - tensors["zero_point"][..., None]
    if scheme.fp8_scales:
        return _with_fp8_scales(codes, tensors["scale"])
    step = steps(scheme.weights, tensors["scale"], tensors.get("global_scale"))
    return as_multiplied(scheme, (codes * step[..., None]).flatten(-2), tensors.get("global_scale"))


def fake_quantize(spec: QuantSpec, values: Tensor, static: Tensor | None) -> Tensor:
    """Quantizes and dequantizes, as a runtime does to a linear's input or to the KV cache."""
    if spec.clamp:
        values = values.clamp(-spec.clamp, spec.clamp)
    if spec.per_tensor:
        assert static is not None
        return nearest(spec.element, values / static).mul_(static)
    step = steps(spec, group_scales(spec, values, static), static)[..., None]
    return nearest(spec.element, in_groups(values, spec.group) / step).mul_(step).flatten(-2)
