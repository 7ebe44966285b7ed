"""What serving takes of each GPU's memory: weights, KV cache and a reserve. All of it is an estimate."""

from dataclasses import dataclass, replace
from math import prod
from typing import Literal, NamedTuple

from ...architecture import Block, Layer, Module
from ...dtypes import DTYPE_BYTES, DTYPE_CODES
from ...formats.catalogue import CACHE_FORMATS, FORMATS
from ...formats.spec import BITS
from ...hardware import GIB, card_named
from ...models.declared.rank_form import rank_form
from ...recipe import Recipe
from ...sources.model import Model
from ...targets import TARGETS
from ...targets.gpt_oss import only_experts
from ...targets.layout import Request
from ...targets.splitting import stages
from ..mixing import loadable_mixes
from ..patterns import picked_linears
from ..runtimes.load import Load
from .kv_cache import layer_cache_bytes

Verdict = Literal["fits", "tight", "too big"]
USABLE_SHARE = 0.9  # of a card; TensorRT-LLM and SGLang take about this much by default, and vLLM takes more
# The reserve: CUDA's context and kernels, buffers for talking to other GPUs, and the activations of one step.
_CONTEXT_BYTES, _LINK_BYTES, _TOKENS_IN_A_STEP = GIB, GIB // 2, 8192


def verdict_on(needed: float, available: float) -> Verdict:
    return "fits" if needed <= USABLE_SHARE * available else "tight" if needed <= available else "too big"


class Stage(NamedTuple):
    """What each GPU of one pipeline stage holds."""

    layers: range
    weights: int
    cache: int
    reserve: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.reserve


@dataclass(frozen=True)
class Footprint:
    stages: tuple[Stage, ...]
    capacity: int | None  # of one GPU; None where none is named, or its memory is unknown

    @property
    def fullest(self) -> Stage:
        return max(self.stages, key=lambda stage: stage.total)

    @property
    def verdict(self) -> Verdict | None:
        return verdict_on(self.fullest.total, self.capacity) if self.capacity else None


def estimate_footprint(recipe: Recipe, model: Model) -> Footprint:
    """`recipe` has its choices filled in, as a plan's has. No layout is needed, so it is quick for any model."""
    if recipe.format == "auto":
        return _mixed_footprint(recipe, model)
    architecture, weigher = model.architecture, _Weigher(recipe, model)
    dealt = stages(architecture.layers, min(recipe.pp, architecture.layers))
    weights, cache = [0.0] * len(dealt), _cache_bytes(recipe, model)
    for block in architecture.blocks():
        ends = 0 if block.kind in ("embeddings", "passthrough") else -1
        weights[next((n for n, layers in enumerate(dealt) if block.layer in layers), ends)] += weigher.block(block)
    reserve = _reserve(recipe, model)
    parts = (
        Stage(own, round(held), sum(cache[own.start : own.stop]), reserve)
        for own, held in zip(dealt, weights, strict=True)
    )
    return Footprint(tuple(parts), card_named(recipe.gpu).memory if recipe.gpu else None)


def ends_of_mix(recipe: Recipe, model: Model) -> tuple[Recipe, Recipe]:
    """An `auto` recipe with every linear in its lowest format, and in floats."""
    chosen = set(recipe.layer_formats.values())
    _, _, ladder = min(loadable_mixes(recipe, model), key=lambda mix: not chosen <= set(mix[2]))
    return recipe.model_copy(update={"format": ladder[0]}), recipe.model_copy(update={"format": ladder[-1]})


def _mixed_footprint(recipe: Recipe, model: Model) -> Footprint:
    """Until the search has chosen, any one stage may get all that the budget leaves."""
    lowest, highest = ends_of_mix(recipe, model)
    least = estimate_footprint(lowest, model)
    if recipe.layer_formats:
        return least
    spare = max((recipe.max_size or 0) - served_bytes(lowest, model), 0) // recipe.tp
    pairs = zip(least.stages, estimate_footprint(highest, model).stages, strict=True)
    parts = (low._replace(weights=min(low.weights + spare, high.weights)) for low, high in pairs)
    return Footprint(tuple(parts), least.capacity)


def served_bytes(recipe: Recipe, model: Model) -> int:
    """The weights as one GPU would hold them all."""
    return estimate_footprint(recipe.model_copy(update={"tp": 1, "pp": 1}), model).fullest.weights


def cache_bytes(recipe: Recipe, model: Model) -> int:
    """The bytes of all layers' KV cache on one of the TP GPUs, under the recipe's load."""
    return sum(_cache_bytes(recipe, model))


def _cache_bytes(recipe: Recipe, model: Model) -> list[int]:
    width = BITS[CACHE_FORMATS[recipe.kv_cache].element] // 8 if recipe.kv_cache else _float_bytes(recipe)
    return layer_cache_bytes(model, Load.of(recipe, model), recipe.tp, width)


def _float_bytes(recipe: Recipe) -> int:
    return DTYPE_BYTES[DTYPE_CODES[recipe.dtype or "float16"]]


def _reserve(recipe: Recipe, model: Model) -> int:
    architecture, tokens = model.architecture, min(_TOKENS_IN_A_STEP, prod(Load.of(recipe, model)))
    activations = (
        tokens * (4 * architecture.hidden + 3 * architecture.intermediate_size // recipe.tp) * _float_bytes(recipe)
    )
    return _CONTEXT_BYTES + _LINK_BYTES * (recipe.tp * recipe.pp > 1) + activations


class _Weigher:
    """Bytes on one of the TP GPUs."""

    def __init__(self, recipe: Recipe, model: Model) -> None:
        self._recipe, self._architecture = recipe, model.architecture
        picked = picked_linears(recipe, model.architecture)
        self._request = Request(
            model.architecture, model.config, recipe, model.stores_head, picked.excluded, "", picked.formats
        )
        if recipe.target == "gpt-oss":
            self._request = only_experts(self._request)
        self._known: dict[Layer, float] = {}
        form = rank_form(model.architecture)
        # Rank files say for themselves whether tables are split and shared. A server that splits as it loads does both.
        self._in_ranks = in_ranks = bool(recipe.target and TARGETS[recipe.target].is_split)
        self._splits_tables = not in_ranks or recipe.parallel_embedding or form.splits_embedding
        is_tied = model.architecture.tied and not recipe.lm_head and recipe.pp == 1
        self._shares_head = recipe.share_embedding if in_ranks else is_tied

    def block(self, block: Block) -> float:
        if self._request.varies_by_layer or block.contents not in self._known:
            self._known[block.contents] = sum(self._module(block, module) for module in block.modules)
        return 0 if block.kind == "passthrough" and self._in_ranks else self._known[block.contents]

    def _module(self, block: Block, module: Module) -> float:
        recipe = self._recipe
        if module.role == "head" and self._shares_head:
            return 0
        is_int8_table = module.role == "embedding" and recipe.int8_embedding
        name = recipe.plain_format if is_int8_table else self._request.format_of(block, module)
        width: float = DTYPE_BYTES[module.kept_type] if module.kept_type else _float_bytes(recipe)
        if name and FORMATS[name].scheme:
            spec = self._request.scheme_of(name).weights
            if spec.scale_type == "float32" and recipe.target == "compressed-tensors":
                spec = replace(spec, scale_type=recipe.dtype or "float16")
            width = spec.stored_bytes(*module.shape) / prod(module.shape)
        return module.parameters * width * self._share(module)

    def _share(self, module: Module) -> float:
        tp = self._recipe.tp
        if module.path.startswith(self._architecture.mtp_paths):  # they are loaded only without pipeline stages
            return 1 / tp if self._recipe.pp == 1 else 0
        if module.kind == "table":
            return 1 / tp if self._splits_tables else 1
        if module.columns and module.columns.kind != "whole":
            return 1 / tp
        sharers = {"whole": 1, "kv_heads": min(tp, self._architecture.kv_heads)}
        return (
            sum(span.size / sharers.get(span.kind, tp) for span in module.rows) / module.shape[0] if module.rows else 1
        )
