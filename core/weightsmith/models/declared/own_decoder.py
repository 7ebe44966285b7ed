"""One small decoder for the families that transformers has no class for. Its parts are named after their roles."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...architecture import Architecture, Layer, Module

_QUICK_GELU_SLOPE = 1.702
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Settings:
    epsilon: float
    # "rotary_2d" turns one half of each head by the token's position, and the other by its place in the answer.
    positions: Literal["alibi", "rotary", "rotary_2d", "tables"]
    norm: Literal["layer", "rms"] = "layer"
    activation: Literal["silu", "relu", "gelu", "gelu_pytorch_tanh", "gegelu"] = "silu"
    activation_limit: float = float("inf")
    score_scale: float | None = None
    embedding_scale: float = 1
    logit_scale: float = 1
    residual_scale: float | None = None  # the residual is the norm's output times this, instead of its input
    has_prompt: bool = False  # which attends both ways; it is the first half of each sample
    rope_base: float = 10000
    rope_share: float = 1  # of each head, from its start
    rope_factors: list[float] = field(default_factory=list)  # stretch the periods: one for each, or one for all
    rope_gain: float = 1
    experts_per_token: int = 0
    # Block-sparse attention: a query sees the nearest blocks and every `sparse_stride`-th, except in the dense layers.
    sparse_block: int = 0
    sparse_reach: int = 0
    sparse_stride: int = 1
    sparse_by_head: bool = False
    dense_every: int = 1


class _Norm(nn.Module):
    def __init__(self, module: Module, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self.weight = nn.Parameter(torch.empty(module.shape))
        self.bias = nn.Parameter(torch.empty(module.shape)) if module.bias else None

    def forward(self, hidden: Tensor) -> Tensor:
        if self._settings.norm == "rms":
            return functional.rms_norm(hidden, self.weight.shape, self.weight, self._settings.epsilon)
        return functional.layer_norm(hidden, self.weight.shape, self.weight, self.bias, self._settings.epsilon)


class _Parts(nn.Module):
    """Holds a part on the meta device for each module."""

    def __init__(self, modules: tuple[Module, ...], settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        with torch.device("meta"):
            for module in (module for module in modules if not module.is_routed):
                part: nn.Module = _Norm(module, settings) if module.kind == "norm" else nn.Linear(1, 1, bias=False)
                if module.kind == "table":
                    part = nn.Embedding(module.shape[0], module.shape[1])
                self.add_module(module.places[0], part)

    def has(self, name: str) -> bool:
        return name in self._modules

    def use(self, name: str, *inputs: Tensor) -> Tensor:
        output: Tensor = self.get_submodule(name)(*inputs)
        return output


class _StackedExperts(nn.Module):
    """A stand-in for a layer's experts. It holds their activation under the name that transformers gives it."""

    gate_up_proj = None  # transformers' experts are gated if they have this name
    act_fn = staticmethod(functional.silu)


class _Layer(_Parts):
    def __init__(self, layer: Layer, head_size: int, settings: Settings) -> None:
        super().__init__(layer.modules, settings)
        self._head_size, self._qkv = head_size, layer.by_key.get("qkv")
        self.experts = _StackedExperts()

    def forward(self, hidden: Tensor, mask: Tensor, angles: Tensor | None, past_key_values: Any = None) -> Tensor:
        normed = self.use("attention_norm", hidden)
        attended = self._residual(hidden, normed) + self._attend(normed, mask, angles, past_key_values)
        if self.has("mlp_norm_shared"):  # the experts run beside the attention, and a dense MLP after it
            routed = self._route(self.use("mlp_norm", hidden))
            return attended + routed + self._mlp(self.use("mlp_norm_shared", attended), "_shared")
        normed = self.use("mlp_norm", attended)
        return self._residual(attended, normed) + (self._route(normed) if self.has("router") else self._mlp(normed))

    def _residual(self, hidden: Tensor, normed: Tensor) -> Tensor:
        return normed * self.settings.residual_scale if self.settings.residual_scale else hidden

    def _attend(self, normed: Tensor, mask: Tensor, angles: Tensor | None, cache: Any) -> Tensor:
        if qkv := self._qkv:
            turns = torch.unflatten(self.use("qkv", normed), -1, (qkv.groups, -1))
            parts = [part.flatten(-2) for part in turns.split([span.size // qkv.groups for span in qkv.rows], dim=-1)]
        else:
            parts = [self.use(name, normed) for name in ("query", "key", "value")]
        queries, keys, values = (part.unflatten(-1, (-1, self._head_size)).transpose(1, 2) for part in parts)
        if angles is not None:
            queries, keys = (_rotated(part, angles) * self.settings.rope_gain for part in (queries, keys))
        if cache:
            keys, values = cache.update(keys, values)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=self.settings.score_scale, enable_gqa=True
        )
        return self.use("attention_out", mixed.transpose(1, 2).flatten(-2))

    def _mlp(self, normed: Tensor, branch: str = "") -> Tensor:
        if self.settings.activation == "gegelu":
            both, limit = self.use("gate_up_proj", normed), self.settings.activation_limit
            activated, linear = both[..., 0::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
            inner = activated * torch.sigmoid(_QUICK_GELU_SLOPE * activated) * (linear + 1)
        else:
            inner = _ACTIVATIONS[self.settings.activation](self.use(f"gate_proj{branch}", normed))
            if self.has(f"up_proj{branch}"):
                inner = inner * self.use(f"up_proj{branch}", normed)
        return self.use(f"down_proj{branch}", inner)

    def _route(self, normed: Tensor) -> Tensor:
        rows = normed.flatten(0, -2)
        weights, chosen = self.use("router", rows).softmax(-1).topk(self.settings.experts_per_token)
        if self.settings.experts_per_token > 1:
            weights /= weights.sum(-1, keepdim=True)
        return self.use("experts", rows, chosen, weights).view_as(normed)


def _rotated(heads: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE to the heads, by `angles` [positions, parts of a head, pairs].

    Within each part, the first half pairs with the second.
    """
    _, parts, pairs = angles.shape
    width, cos, sin = parts * 2 * pairs, angles.cos(), angles.sin()
    first, second = torch.unflatten(heads[..., :width], -1, (parts, 2, pairs)).unbind(-2)
    turned = torch.stack((first * cos - second * sin, second * cos + first * sin), dim=-2).flatten(-3)
    return torch.cat((turned, heads[..., width:]), dim=-1)


def _alibi_slopes(heads: int) -> list[float]:
    """ALiBi's slope for each head.

    A geometric series for the largest power of two that fits, and the steps between for the other heads.
    """
    power = 1 << heads.bit_length() - 1
    return [2 ** (-8 * step / power) for step in (*range(1, power + 1), *(n + 0.5 for n in range(heads - power)))]


class OwnDecoder(_Parts):
    def __init__(self, architecture: Architecture) -> None:
        settings = Settings(**architecture.runnable.config)
        super().__init__((*architecture.embeddings, *architecture.tail.modules), settings)
        self._heads, self._head_size = architecture.heads, architecture.head_size
        self.layers = nn.ModuleList(_Layer(layer, architecture.head_size, settings) for layer in architecture.stack)

    def forward(self, input_ids: Tensor, use_cache: bool) -> tuple[Tensor]:
        settings, places = self.settings, torch.arange(input_ids.shape[1], device=input_ids.device)
        prompt = len(places) // 2 if settings.has_prompt else 0
        # Every token of the answer has the position of the prompt's last one, and counts from 1 in a second series.
        positions = places.clamp(max=max(prompt - 1, 0)) if settings.has_prompt else places
        in_answer = (places - prompt + 1).clamp(min=0)
        hidden = self.use("embedding", input_ids) * settings.embedding_scale
        for name, rows in (("position_embedding", positions), ("block_embedding", in_answer)):
            hidden = hidden + self.use(name, rows) if self.has(name) else hidden
        series = {"rotary": [positions], "rotary_2d": [positions, in_answer]}.get(settings.positions)
        angles = self._angles(torch.stack(series, dim=1)) if series else None
        dense = self._mask(places, prompt)
        sparse = dense.masked_fill(~self._sparse_pattern(places), -torch.inf) if settings.sparse_block else dense
        for number, layer in enumerate(self.layers, start=1):
            hidden = layer(hidden, sparse if number % settings.dense_every else dense, angles)
        return (self.use("head", self.use("final_norm", hidden)) * settings.logit_scale,)

    def _angles(self, positions: Tensor) -> Tensor:
        settings = self.settings
        pairs = int(self._head_size * settings.rope_share) // positions.shape[1] // 2
        periods = settings.rope_base ** (torch.arange(pairs) / pairs) * torch.tensor(settings.rope_factors or 1)
        angles: Tensor = positions[..., None] / periods.to(positions.device)
        return angles

    def _mask(self, places: Tensor, prompt: int) -> Tensor:
        """The bias that is added to the attention scores: the causal mask, and ALiBi if the model has it."""
        behind = places[:, None] - places
        slopes = _alibi_slopes(self._heads) if self.settings.positions == "alibi" else [0.0]
        bias = -torch.tensor(slopes, device=places.device)[:, None, None] * behind
        return bias.masked_fill((behind < 0) & (places >= prompt), -torch.inf)

    def _sparse_pattern(self, places: Tensor) -> Tensor:
        settings, blocks = self.settings, places // self.settings.sparse_block
        step = max(1, settings.sparse_stride // self._heads) * settings.sparse_by_head
        shifts = step * torch.arange(self._heads, device=places.device)[:, None, None]
        return (blocks[:, None] - blocks < settings.sparse_reach) | (
            (blocks + shifts + 1) % settings.sparse_stride == 0
        )
