"""The recurrences of linear attention and Mamba, one token at a time, as their papers state them."""

import torch
from torch.nn import functional

from .kernels import Batch


def _by_prompt(*parts):
    return (part.float().unflatten(0, (-1, Batch.length)) for part in parts)


def causal_convolution(x, convolution):
    """Each channel of `x` [tokens, channels] is convolved alone, with the tokens before it in its prompt."""
    (prompts,), weight = _by_prompt(x), convolution.weight.float().view(x.shape[-1], 1, -1)
    padded = functional.pad(prompts.mT, (weight.shape[-1] - 1, 0))
    return functional.conv1d(padded, weight, convolution.bias, groups=len(weight)).mT.flatten(0, 1)


def gated_delta_rule(query, key, value, log_decay, beta):
    """Gated DeltaNet (Yang et al., 2024). The first three are [tokens, heads, size], and the rest [tokens, heads]."""
    query, key = (
        (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(
            beta.shape[1] // key.shape[1], 1
        )
        for part in (query, key)
    )
    state, outputs = 0, []
    steps = (part.unbind(1) for part in _by_prompt(query, key, value, log_decay, beta))
    for q, k, v, g, b in zip(*steps, strict=True):
        state = state * g.exp()[..., None, None]
        error = v - (state * k[..., None]).sum(-2)
        state = state + k[..., None] * (b[..., None] * error)[..., None, :]
        outputs.append((state * q[..., None]).sum(-2) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1).flatten(0, 1)


def selective_scan(x, step, rate, into_state, out_of_state):
    """Mamba-2 (Dao and Gu, 2024), whose names for the last three are A, B and C. `x` is [tokens, heads, size]."""
    into_state, out_of_state = (p.repeat_interleave(x.shape[1] // p.shape[1], 1) for p in (into_state, out_of_state))
    state, outputs = 0, []
    steps = (part.unbind(1) for part in _by_prompt(x, step, into_state, out_of_state))
    for value, dt, b, c in zip(*steps, strict=True):
        state = state * (dt * rate).exp()[..., None, None] + (dt[..., None] * value)[..., None] * b[..., None, :]
        outputs.append((state * c[..., None, :]).sum(-1))
    return torch.stack(outputs, 1).flatten(0, 1)
