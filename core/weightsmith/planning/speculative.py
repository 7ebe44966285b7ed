"""What a plan has to know about Medusa heads and EAGLE-3 drafts."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..architecture import Architecture
from ..errors import Problem
from ..models.speculative.eagle import FUSION, SGLANG_CLASS
from ..recipe import Recipe
from ..sources.model import Model
from ..sources.source import Source
from ..targets.layout import Request, Target
from ..targets.trtllm_ranks.medusa import DEFAULT_DRAFT_LENGTH
from .messages import Messages
from .patterns import picked_linears

HEADS_KEY, WITHOUT_HEADS = "medusa", "--medusa-heads 0"
# The recipe's keys that name a second source, and those that decide how the heads are quantized.
SOURCE_KEYS = ("base_model", "base_revision", "medusa", "medusa_heads")
QUANTIZING_KEYS = ("quantize_medusa",)
_DRAFT_TOKENS = 3


def is_used(recipe: Recipe) -> bool:
    return bool(recipe.base_model or recipe.medusa)


def companion_sources(recipe: Recipe, model: Model) -> dict[str, Source]:
    """The sources besides the model's own, by the recipe's key for each."""
    source = model.base.source if model.base else model.source.merged_into
    base = {"base_model": source} if source else {}
    return base | ({"medusa": model.addon.source} if model.addon and recipe.medusa else {})


def pins(recipe: Recipe, model: Model) -> dict[str, Any]:
    """The exact names and commits of those sources."""
    revision_keys = {"base_model": "base_revision", "medusa": "medusa_revision"}
    found: dict[str, Any] = {}
    for key, source in companion_sources(recipe, model).items():
        found |= {key: source.repository.name, revision_keys[key]: source.repository.commit}
    return found


def option_uses(recipe: Recipe, model: Model) -> list[tuple[list[str], bool, str]]:
    """Groups of the recipe's keys, each with whether it has an effect, and the words for where it has none."""
    architecture, has_heads = model.architecture, model.addon is not None
    has_base = not architecture.stands_alone or model.source.merged_into is not None
    return [
        (["base_model", "base_revision"], has_base, "on a model that is no EAGLE-3 draft or LoRA adapter"),
        (["medusa", "medusa_revision", "medusa_heads"], has_heads, "here" if recipe.medusa else "without --medusa"),
        (["quantize_medusa", "draft_length"], bool(architecture.extra_heads), "without Medusa heads"),
    ]


def adapted(request: Request) -> tuple[Request, Messages]:
    """The request with the default draft length for Medusa heads, and with what SGLang demands of a draft."""
    recipe = request.recipe
    if request.architecture.extra_heads and recipe.draft_length is None:
        return request.changed(draft_length=DEFAULT_DRAFT_LENGTH), Messages()
    if request.architecture.stands_alone or recipe.runtime != "sglang":
        return request, Messages()
    request = replace(request, config={**request.config, "architectures": [SGLANG_CLASS]})
    if recipe.format == "full_prec":
        return request, Messages()
    note = f"The draft's {FUSION} stays in floats, since SGLang loads it no other way."
    return replace(request, excluded=request.excluded | {FUSION}), Messages.note(note)


def target_problems(architecture: Architecture, target: Target) -> list[Problem]:
    if not architecture.extra_heads or target.is_split:
        return []
    fix = f"Use --runtime trtllm-engine, or leave them out with {WITHOUT_HEADS}."
    return [Problem("Only rank files can hold Medusa heads.", fix)]


def heads_obstacles(architecture: Architecture, *, takes_split_files: bool) -> Iterator[str]:
    """Why a runtime cannot serve the model's Medusa heads, in words that follow its name."""
    if architecture.extra_heads and not takes_split_files:
        yield "does not load Medusa heads"


def draft_obstacles(recipe: Recipe, architecture: Architecture) -> Iterator[str]:
    """Why a server cannot load a draft, in words that follow its name."""
    if not architecture.stands_alone and picked_linears(recipe, architecture).excluded - {FUSION}:
        yield f"renames a draft's layer, so --exclude can only pick {FUSION}"


def serving_settings(recipe: Recipe, folder: str) -> dict[str, object]:
    """The values of the serve command's flags for speculative decoding."""
    draft = {"method": "eagle3", "model": folder, "num_speculative_tokens": _DRAFT_TOKENS}
    stated = json.dumps(draft, separators=(",", ":"), ensure_ascii=False)
    return {"draft": recipe.base_model and stated, "extra_heads": recipe.draft_length}
