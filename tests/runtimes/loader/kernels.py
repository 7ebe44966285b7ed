"""Plain float32 arithmetic that stands in for the runtimes' GPU kernels. It shares no code with weightsmith.

A format is recognised by the types and shapes of the parameters that the runtime loaded, as a kernel would be chosen.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional

FP8, FP8_MAX = torch.float8_e4m3fn, 448
FP4_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class Batch:
    """The runtimes take a batch as one flat run of tokens. Here every prompt in it has this length."""

    length = 0


def widen(model):
    """Turn a loaded model's 16-bit floats into float32, in which the report's figures were computed."""
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()
        compute = getattr(module, "_compute_cos_sin_cache", None)
        if compute and hasattr(module, "cos_sin_cache") and compute.__code__.co_argcount == 1:
            module.cos_sin_cache = compute().float()


def to_fp8(values):
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()


def to_fp4(values):
    distances = (values.abs().clamp(max=6)[..., None] - FP4_GRID).abs()
    return FP4_GRID[distances.argmin(-1)] * values.sign()


def _peaks(values):
    return values.abs().amax(-1, keepdim=True).clamp(min=1e-30)


def fp8_inputs(x, scale=None):
    scale = _peaks(x) / FP8_MAX if scale is None else scale
    return to_fp8(x / scale) * scale


def int8_inputs(x, scale=None):
    scale = _peaks(x) / 127 if scale is None else scale
    return (x / scale).round().clamp(-128, 127) * scale


def fp8_block_inputs(x, scale=None):
    return fp8_inputs(x.unflatten(-1, (-1, 128))).flatten(-2)


def mxfp8_inputs(x, scale=None):
    groups = x.unflatten(-1, (-1, 32))
    return fp8_inputs(groups, (_peaks(groups) / FP8_MAX).log2().ceil().exp2()).flatten(-2)


def nvfp4_inputs(x, scale):
    groups = x.unflatten(-1, (-1, 16))
    step = to_fp8(_peaks(groups) / 6 / scale) * scale
    return (to_fp4(groups / step.clamp(min=1e-30)) * step).flatten(-2)


def mxfp4_inputs(x, scale=None):
    groups = x.unflatten(-1, (-1, 32))
    step = (_peaks(groups) / 6).log2().ceil().exp2()
    return (to_fp4(groups / step) * step).flatten(-2)


def float_inputs(x, scale=None):
    return x


def unpack_integers(words, bits):
    """Unsigned codes from int32 words, the lowest bits first."""
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(-2).float()


def unpack_fp4(pairs):
    return torch.cat([FP4_GRID, -FP4_GRID])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).long()]


def spread(scale, shape, block=None):
    """A scale for each element, from one for each tensor, fused part, row, group or block, which may be cut short."""
    scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
    for axis, size in enumerate(shape):
        scale = scale.repeat_interleave(block or size // scale.shape[axis], axis).narrow(axis, 0, size)
    return scale


def through_fp8_scales(codes, scale):
    """The weights of CUTLASS's W4A8 kernel, which holds group scales and scaled codes in FP8 under a scale per row."""
    row_scale = _peaks(scale.float()).clamp(min=1 / 512) / FP8_MAX
    return to_fp8(codes * spread(to_fp8(to_fp8(scale / row_scale) / 8), codes.shape)) * row_scale * 8


@dataclass
class Matrix:
    """A linear's real weights, [out, in], and how its kernel rounds the inputs."""

    weight: torch.Tensor
    rounded: object = float_inputs
    input_scale: torch.Tensor | None = None

    def __call__(self, x, bias=None):
        bias = None if bias is None else bias.float()
        return functional.linear(self.rounded(x.float(), self.input_scale), self.weight, bias)

    @classmethod
    def of(
        cls, codes, scale=None, *, global_scale=1, input_scale=None, zeros=None, bits=None, activations=None, block=None
    ):
        """`activations` is "float" or "fp8" where the weights' type does not say how inputs are rounded."""
        if scale is None:
            return cls(codes.float())  # as it is for codes that were loaded without their scales, too
        if codes.dtype == torch.int32:
            values, rounded = unpack_integers(codes, bits), float_inputs
            values -= 2 ** (bits - 1) if zeros is None else spread(unpack_integers(zeros.T, bits).T, values.shape)
            if activations == "fp8":
                return cls(through_fp8_scales(values, scale), fp8_inputs)
        elif codes.dtype == torch.uint8:
            rounded = float_inputs if input_scale is None else nvfp4_inputs
            values, rounded = unpack_fp4(codes), mxfp4_inputs if scale.dtype == torch.uint8 else rounded
        elif codes.dtype == FP8:
            by_blocks = fp8_block_inputs if block else fp8_inputs
            values, rounded = codes.float(), mxfp8_inputs if scale.dtype == torch.uint8 else by_blocks
        else:
            values, rounded = codes.float(), int8_inputs
        weight = values * spread(scale, values.shape, block) * global_scale
        return cls(weight, float_inputs if activations == "float" else rounded, input_scale)

    @classmethod
    def of_parameters(cls, layer, prefix="", expert=None, *, transposed=False, **known):
        """From a layer's parameters as they were loaded, which both runtimes name after the checkpoint's tensors.

        Fused linears get one global scale, and all experts one input scale, as the runtimes give their kernels.
        """

        def find(*names, of_all=False):
            found = next((p.data for name in names if (p := getattr(layer, prefix + name, None)) is not None), None)
            if found is None or expert is None or of_all:
                return found
            return found[expert].T if transposed and found.ndim == 3 else found[expert]

        if (reciprocal := find("weight_global_scale")) is not None:
            known["global_scale"] = 1 / reciprocal.max()
        elif (second := find("weight_scale_2")) is not None:
            known["global_scale"] = second.max()
        if (reciprocal := find("input_global_scale", of_all=True)) is not None:
            known["input_scale"] = (1 / reciprocal).max()
        elif (direct := find("input_scale", of_all=True)) is not None:
            known["input_scale"] = direct.max()
        codes, scale = find("weight_packed", "weight"), find("weight_scale", "weight_scale_inv")
        return cls.of(codes, scale, zeros=find("weight_zero_point"), **known)


def _clamped_swiglu(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def _gated(function):
    return lambda x: function(x[..., : x.shape[-1] // 2]) * x[..., x.shape[-1] // 2 :]


# By vLLM's names for them.
ACTIVATIONS = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda x: functional.gelu(x, approximate="tanh")),
    "swigluoai": lambda x: _clamped_swiglu(x[..., ::2], x[..., 1::2]),
    "silu_no_mul": functional.silu,
    "gelu_no_mul": functional.gelu,
    "relu2_no_mul": lambda x: x.relu().square(),
}


def routed_experts(layer, x, shares, chosen, activation, *, weighs_inputs=False, up_first=False, **known):
    """One rank's part of the sum over each token's chosen experts."""
    total = torch.zeros_like(x)
    for expert in chosen[chosen >= 0].unique().tolist():
        tokens, slots = torch.where(chosen == expert)
        share = shares[tokens, slots].float()[:, None]
        values = x[tokens] * share if weighs_inputs else x[tokens]
        for prefix in ("w13_", "w2_"):
            biases = getattr(layer, f"{prefix}bias", getattr(layer, f"{prefix}weight_bias", None))
            matrix = Matrix.of_parameters(layer, prefix, expert, **known)
            values = matrix(values, None if biases is None else biases[expert])
            if prefix == "w13_":
                values = ACTIVATIONS[activation](values.roll(values.shape[-1] // 2, -1) if up_first else values)
        total.index_add_(0, tokens, values if weighs_inputs else values * share)
    return total


def attention(query, key, value, *, scale, cache_scales=None, window=None, cap=None, slopes=None, sinks=None):
    """Causal attention over whole prompts. Its inputs are [tokens, heads, size]; `window` counts the token itself."""
    if cache_scales:
        key, value = (fp8_inputs(part.float(), by) for part, by in zip((key, value), cache_scales, strict=True))
    query, key, value = (
        part.float().repeat_interleave(query.shape[1] // part.shape[1], 1).unflatten(0, (-1, Batch.length))
        for part in (query, key, value)
    )
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key) * scale
    distance = torch.arange(Batch.length)[:, None] - torch.arange(Batch.length)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if slopes is not None:
        scores -= torch.as_tensor(slopes).view(-1, 1, 1) * distance
    scores.masked_fill_((distance < 0) | (distance >= (window or Batch.length)), float("-inf"))
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else torch.logaddexp(total, sinks.float().view(-1, 1, 1))
    return torch.einsum("bhqk,bkhd->bqhd", (scores - total).exp(), value).flatten(2).flatten(0, 1)
