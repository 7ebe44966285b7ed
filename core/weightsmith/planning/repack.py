"""Plans a job whose source is one of our own outputs: its codes and scales go into the new layout if they fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..recipe import MAY_BE_NONE, Calibration, Recipe
from ..recipe_file import RECIPE_FILE
from ..sources.model import Model
from ..sources.quantized import StoredSource, ways_to_requantize
from ..sources.quantized.earlier import Earlier
from ..sources.quantized.named_tensors import NamedTensors
from ..sources.quantized.trtllm_ranks import RankFiles
from ..targets import TARGETS
from ..targets.layout import BlockLayout, Layout, Request
from . import speculative
from .choices import flag
from .messages import Messages
from .repack_rules import Move

# What decided the stored numbers, so that another value would take the original weights.
_SETTLED = (
    "format",
    "method",
    "alpha",
    "kv_cache",
    "lm_head",
    "exclude",
    "zero_point",
    "layer_format",
    "layer_formats",
    *speculative.QUANTIZING_KEYS,
)
_OF_RANK_FILES = ("weight_order", "int8_embedding", "logits_dtype", "draft_length")
_OF_STORAGE = {"target", "runtime", "tp", "dtype", "group_size", "smoothquant_form"}


@dataclass(frozen=True)
class Repack:
    """The task of moving stored codes and scales into another layout, with nothing calibrated or rounded."""

    source: StoredSource
    earlier: Earlier
    old: Layout
    is_exact: bool  # the new files compute what the old ones do, so the quality measured then still holds

    def old_block(self, new: BlockLayout) -> BlockLayout:
        if new.block.kind == "passthrough":
            return new
        return next(old for old in self.old.blocks if old.block.name == new.block.name)


def _earlier(recipe: Recipe, model: Model) -> Earlier | None:
    """The output that is to be laid out anew. Floats that are to get another format are a source like any other."""
    earlier = model.source.earlier if isinstance(model.source, StoredSource) else None
    if earlier is None or (recipe.dequantize and earlier.has_scales):
        return None
    is_another = "format" in recipe.model_fields_set and recipe.format != earlier.recipe.format
    return None if is_another and not earlier.has_codes else earlier


def keeps_numbers(recipe: Recipe, model: Model) -> bool:
    """Whether the source's codes and scales are to be kept, so that nothing is calibrated or rounded."""
    return bool((earlier := _earlier(recipe, model)) and earlier.has_scales)


def inherited(recipe: Recipe, model: Model) -> Recipe:
    """The recipe, with what it leaves open taken from the output that is its source. TP and PP are not taken."""
    if (earlier := _earlier(recipe, model)) is None:
        return recipe
    old = earlier.recipe
    route = {} if recipe.runtime or recipe.target else {"runtime": old.runtime, "target": old.target}
    now = recipe.model_copy(update=route)
    keys = [*_SETTLED, "smoothquant_form", "min_input_scale"] if earlier.has_scales else ["format"]
    is_ranks = now.target == "trtllm-ranks" or now.runtime == "trtllm-engine"
    keys += _OF_RANK_FILES if is_ranks else ()
    if earlier.has_scales and not (is_ranks and old.format.endswith("_wo")):
        keys.append("group_size")
    if old.dtype == "float32":  # any other is the default
        keys.append("dtype")
    kept: dict[str, Any] = {key: getattr(old, key) for key in keys if not _is_given(recipe, key)}
    if recipe.gpu and recipe.gpu != old.gpu:
        kept.pop("weight_order", None)
    if old.format == "int8_sq" and old.target == "compressed-tensors" and not recipe.smoothquant_form:
        kept["smoothquant_form"] = old.smoothquant_form or "per_channel_per_token"  # other targets' default differs
    return now.model_copy(update=kept)


def _is_given(recipe: Recipe, key: str) -> bool:
    return key in recipe.model_fields_set if key in ("format", *MAY_BE_NONE) else recipe.asked(key)


def plan_repack(
    asked: Recipe, recipe: Recipe, model: Model, files: tuple[Request, Layout] | None, said: Messages
) -> tuple[Recipe, Messages, Repack | None]:
    """What a stored source means for a plan: the recipe, all its messages, and the task if the numbers are kept.

    `recipe` is `asked` with its choices filled in, `files` is its layout if it has one, and `said` the messages so far.
    """
    source = model.source
    is_quantized = source.is_quantized if isinstance(source, StoredSource) else "int8" in source.container
    if asked.dequantize and not (is_quantized or model.base or source.derivation):
        said += Messages.warning("--dequantize has no effect: the model is not quantized.")
    if not isinstance(source, StoredSource):
        return recipe, said, None
    if isinstance(source.checkpoint, RankFiles) and files and files[1].is_whole_model:
        said += _rejoining_messages(recipe, model)
    if (earlier := _earlier(asked, model)) is None:
        return recipe, said, None
    if not earlier.has_scales:
        kept = Messages.note(f"The source's format, {recipe.format}, is kept. Name a --format for another.")
        return recipe, said if _is_given(asked, "format") else said + kept, None
    given = (key for key in (*_SETTLED, "scales", "min_input_scale", speculative.HEADS_KEY) if _is_given(asked, key))
    if changed := [key for key in given if getattr(asked, key) != getattr(earlier.recipe, key)]:
        cause = f"{source.repository.name} is already quantized as {earlier.recipe.format}, which allows no other"
        return recipe, Messages.problem(f"{cause} {flag(changed[0])}.", ways_to_requantize(source)), None
    if asked.asked("calibration"):
        said += Messages.warning("The source's own calibration is kept, so --calib and its settings have no effect.")
    recipe = recipe.model_copy(update={"calibration": Calibration(), "method": earlier.recipe.method})
    repack, moving = _plan_moves(recipe, source, earlier, *files) if files else (None, Messages())
    return recipe, said + moving, repack


def _plan_moves(
    recipe: Recipe, source: StoredSource, earlier: Earlier, request: Request, layout: Layout
) -> tuple[Repack | None, Messages]:
    repack = Repack(source, earlier, _old_layout(source, earlier, request), is_exact=False)
    if lacking := next(_lacking(source, repack.old), None):
        cause = f"{source.repository.name} lacks {lacking}, which its {RECIPE_FILE} calls for."
        return None, Messages.problem(cause, ways_to_requantize(source))
    # Layers that are alike, and stored alike, have the same to say.
    kinds = {(b.block.contents, tuple(b.schemes.items())): b for b in reversed(layout.blocks)}
    moves = [Move(repack.old_block(new), new, request.architecture) for new in reversed(kinds.values())]
    for why, way_out in (obstacle for move in moves for obstacle in move.obstacles()):
        cause = f"The stored numbers do not fit this layout: {why}."
        return None, Messages.problem(cause, way_out + ways_to_requantize(source))
    changes = dict.fromkeys(change for move in moves for change in move.changes())
    if recipe.kv_cache and earlier.recipe.target != recipe.target == "trtllm-ranks":
        changes["rank files have one KV cache scale, so keys and values get the larger of their two"] = None
    stored = ", ".join(f"{flag(k)} {v}" for k in ("format", "lm_head", "kv_cache") if (v := getattr(recipe, k)))
    notes = [f"The source's codes and scales are kept ({stored}), so nothing is calibrated."]
    if changes:
        notes.append("Its quality is not carried over: measure it with 'weightsmith verify DIR'.")
    warnings = (f"The codes stay the same, but {change}." for change in changes)
    return replace(repack, is_exact=not changes), Messages.of((), warnings, notes)


def _rejoining_messages(recipe: Recipe, model: Model) -> Messages:
    if model.family.passthrough_prefixes:
        cause = "Rank files hold only the language model, and this layout needs the vision parts too."
        return Messages.problem(cause, "Use --target trtllm-ranks, or convert the original model.")
    if "auto_map" in model.config and not recipe.native:
        return Messages.warning("Rank files do not keep the model's own Python code. Copy it from the original model.")
    return Messages()


def _old_layout(source: StoredSource, earlier: Earlier, request: Request) -> Layout:
    """Laying it out again also tells which pre-quant scales are only ones that a loader demands."""
    if isinstance(source.checkpoint, RankFiles):
        return Layout(source.checkpoint.blocks, {})
    assert earlier.recipe.target
    return TARGETS[earlier.recipe.target].lay_out(request.changed(**earlier.recipe.model_dump(include=_OF_STORAGE)))


def _lacking(source: StoredSource, old: Layout) -> Iterator[str]:
    """Rank files were checked as they were opened."""
    if isinstance(source.checkpoint, NamedTensors):
        stored = {(name, header.dtype, header.shape) for name, header in source.checkpoint.stored.items()}
        tensors = (tensor for block in old.blocks for tensor in block.tensors())
        yield from (
            f"{t.name} as {t.dtype} {list(t.shape)}" for t in tensors if (t.name, t.dtype, t.shape) not in stored
        )
