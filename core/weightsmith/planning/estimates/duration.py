"""Estimates how long each stage of a conversion takes, from the arithmetic that it has to do."""

from dataclasses import dataclass
from functools import cache

from ...architecture import Architecture, Layer
from ...formats.catalogue import FORMATS
from ...formats.methods import GRAM_BLOCK, METHODS, ROW_CHUNKS
from ...models.family import Config
from ...recipe import Recipe
from ...sources.model import Model


@dataclass(frozen=True)
class _Speeds:
    products: float  # floating-point operations a second, in matrix products
    values: float  # numbers a second, for one elementwise operation
    weights: float  # rounded and written, or read and unpacked, a second
    columns: float  # that the GPTQ solver gets through a second, however few their rows


# The CPU's figures are measured on one core. The GPU's are a guess.
_SPEEDS = {"cpu": _Speeds(7e10, 1.5e9, 1.2e8, 4e4), "cuda": _Speeds(5e13, 2e11, 5e8, 5e5)}
_PASSES_OVER_LOGITS = 35  # that take as long as casting the head's pieces, joining the logits, and their softmax


@dataclass(frozen=True)
class Duration:
    """Seconds, without the download."""

    start: float
    passes: float  # forward and back, before the layer loop
    blocks: tuple[float, ...]  # in the layer loop, for each block
    verification: float  # through the layers
    scoring: float = 0  # at the head, which with a large vocabulary takes as long as many layers

    @property
    def total(self) -> float:
        return self.start + self.passes + sum(self.blocks) + self.verification + self.scoring


def estimate_duration(recipe: Recipe, model: Model, kind: str, verified: int) -> Duration:
    """`kind` is "cpu" or "cuda", and `verified` the number of tokens that verification scores."""
    speeds, architecture = _SPEEDS[kind], model.architecture
    tokens = (recipe.calibration.samples or 0) * (recipe.calibration.length or 0)
    method, head = METHODS.get(recipe.method or ""), architecture.head_block.module("head")
    costs = cache(lambda layer: _LayerCosts(layer, architecture, _experts_per_token(model), speeds))
    forward = sum(costs(layer).forward for layer in architecture.stack)
    at_head = 2 * head.parameters / speeds.products + _PASSES_OVER_LOGITS * head.shape[0] / speeds.values
    passes = 0.0
    if method and method.uses_gradients:
        passes = tokens * (2 * at_head + sum(3 * costs(one).forward + costs(one).gram for one in architecture.stack))
    if recipe.format == "auto" and not recipe.layer_formats:
        passes += sum(2 * costs(layer).solving(1) + 2 * tokens * costs(layer).forward for layer in architecture.stack)

    def in_loop(layer: Layer, *, is_last: bool) -> float:
        own = costs(layer)
        seconds = own.rounding + (tokens + (verified if tokens else 0)) * own.forward
        if method and method.uses_gradients:
            return seconds + tokens * (3.3 * own.forward + 3 * own.hessians) + own.solving(ROW_CHUNKS)
        if is_last and not recipe.lm_head:  # nothing reads its output, so the samples stop at its last linear
            seconds -= tokens * own.last_linear
        if method and method.uses_hessians:
            return seconds + tokens * own.hessians + own.solving(1)
        # ModelOpt's AWQ runs each linear again for every exponent that it tries.
        searches = (
            recipe.method == "modelopt" and recipe.format != "auto" and "group_size" in FORMATS[recipe.format].options
        )
        return seconds + (9 * tokens * own.forward if searches else 0)

    blocks = [
        in_loop(block.contents, is_last=block.layer == architecture.layers - 1)
        if block.layer is not None
        else sum(m.parameters for m in block.modules) / speeds.weights / 1.5
        for block in architecture.blocks()
    ]
    if model.base:
        base = model.base.architecture
        passes += (tokens + verified) * sum(_LayerCosts(one, base, 4, speeds).forward for one in base.stack)
    checking = verified * (1 if tokens else 2) * forward + bool(verified) * architecture.parameters / speeds.weights
    return Duration(8 if tokens or verified else 3, passes, tuple(blocks), checking, verified * 2 * at_head)


def _experts_per_token(model: Model) -> int:
    settings = Config({**model.config, **Config(model.config).section("text_config")})
    return settings.count("num_experts_per_tok num_experts_per_token top_k_experts", 4)


class _LayerCosts:
    """The seconds that the parts of the work take in one layer. Those of passes are for one token."""

    def __init__(self, layer: Layer, architecture: Architecture, experts_per_token: int, speeds: _Speeds) -> None:
        self._speeds, self._linears = speeds, [module for module in layer.modules if module.kind == "linear"]
        share = min(1, experts_per_token / max(1, architecture.experts))
        used = [(module, share if module.is_routed else 1) for module in self._linears]
        firsts = [layer.by_key[keys[0]] for group in layer.input_groups for keys in group.fused]
        self._firsts = [module for module in firsts if module.kind == "linear"]
        # Attention, norms and activation functions cost about as much as some passes over each linear's output.
        self.forward = sum(
            part * (2 * m.parameters / speeds.products + 10 * m.shape[0] / speeds.values) for m, part in used
        )
        stops_early = self._firsts and all(not module.is_routed for module in self._linears)
        self.last_linear = 2 * self._firsts[-1].parameters / speeds.products if stops_early else 0
        self.hessians = (
            sum((share if m.is_routed else 1) * 1.2 * m.shape[1] ** 2 for m in self._firsts) / speeds.products
        )
        self.gram = (
            sum(m.shape[0] * min(m.shape[0], GRAM_BLOCK) for m in self._linears if not m.is_routed) / speeds.products
        )
        self.rounding = sum(module.parameters for module in layer.modules) / speeds.weights

    def solving(self, chunks: int) -> float:
        products = sum(m.parameters * m.shape[1] for m in self._linears) + sum(m.shape[1] ** 3 for m in self._firsts)
        columns = sum(m.shape[1] * (1 / 8 if m.is_routed else chunks) for m in self._firsts)
        return products / self._speeds.products + columns / self._speeds.columns + 5 * self.rounding
