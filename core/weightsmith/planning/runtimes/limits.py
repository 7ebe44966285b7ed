"""Combinations that a runtime fails on although it has the format and the architecture. They are in limits.toml."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt, with_config

from ...architecture import Architecture
from ...dtypes import round_up
from ...formats.catalogue import FORMATS, GROUP_SIZES, SmoothQuantForm
from ...hardware import capability_of
from ...hardware.tables import STRICT, table
from ...models.family import Config
from ...recipe import KnownFormat, Recipe, RuntimeName, TargetName, VariantName
from ...sources.model import Model
from ..patterns import matches
from .support import generation_of

Feature = Literal["kv_cache", "lm_head", "pp", "experts", "mix", "zero_point", "copied_mamba_groups"]


@with_config(STRICT)
@dataclass(frozen=True)
class Limit:
    """One row of limits.toml, whose first lines explain the keys."""

    name: str
    runtime: RuntimeName
    because: str
    instead: str = ""
    source: str = ""
    lifted: bool = False  # set in the user's own tables
    formats: tuple[KnownFormat, ...] = ()
    uses: tuple[Feature, ...] = ()
    families: tuple[str, ...] = ()
    except_families: tuple[str, ...] = ()
    variants: tuple[VariantName, ...] = ()
    smoothquant_forms: tuple[SmoothQuantForm, ...] = ()
    generations: tuple[str, ...] = ()
    input_multiple: PositiveInt | None = None
    targets: tuple[TargetName, ...] = ()

    def applies(self, recipe: Recipe, family: str, model: Model, *, is_mix: bool) -> bool:
        conditions = (
            (recipe.format, self.formats),
            (family, self.families),
            (None if recipe.native else recipe.variant, self.variants),
            (recipe.smoothquant_form, self.smoothquant_forms),
            (generation_of(capability_of(recipe.gpu)), self.generations),
        )
        if self.lifted or family in self.except_families or any(some and one not in some for one, some in conditions):
            return False
        if not all(_uses(feature, recipe, model, is_mix=is_mix) for feature in self.uses):
            return False
        widths = _input_widths(recipe, model.architecture, only_experts="experts" in self.uses)
        return self.input_multiple is None or any(width % self.input_multiple for width in widths)


def limits() -> dict[str, Limit]:
    return table(Path(__file__).with_name("limits.toml"), "limits", Limit)


def _uses(feature: Feature, recipe: Recipe, model: Model, *, is_mix: bool) -> bool:
    match feature:
        case "kv_cache" | "lm_head":
            return getattr(recipe, feature) is not None
        case "zero_point":
            return recipe.zero_point and FORMATS[recipe.plain_format].takes_zero_points
        case "pp":
            return recipe.pp > 1
        case "experts":
            return model.architecture.experts > 0
        case "mix":
            return is_mix
        case "copied_mamba_groups":
            paths = (module.path for module in model.architecture.layer_modules if module.path.endswith(".in_proj"))
            is_quantized = any(not any(matches(pattern, path) for pattern in recipe.exclude) for path in paths)
            return is_quantized and Config(model.config).count("mamba_n_groups n_groups", recipe.tp) % recipe.tp > 0


def _input_widths(recipe: Recipe, architecture: Architecture, *, only_experts: bool) -> Iterator[int]:
    """One GPU's share of each linear's input, once the intermediate size is padded to whole groups."""
    group = 1
    if "group_size" in FORMATS[recipe.plain_format].options:
        group = recipe.group_size or next((size for size in GROUP_SIZES if architecture.hidden % size == 0), 1)
    for module in architecture.layer_modules:
        is_excluded = any(matches(pattern, module.path) for pattern in recipe.exclude)
        if module.kind == "linear" and module.columns and not is_excluded and (module.is_routed or not only_experts):
            kind, width = module.columns
            if kind == "intermediate" and architecture.intermediate_key:
                width = round_up(width, group * recipe.tp)
            yield width if kind == "whole" else width // (recipe.tp // recipe.ep if module.is_routed else recipe.tp)
