"""Fills in what a recipe leaves open, and finds the settings that have no effect."""

from collections.abc import Iterator
from typing import Any

from ..architecture import Architecture
from ..errors import Problem
from ..formats.catalogue import FORMATS, GROUP_SIZES, Format
from ..formats.methods import METHODS, MethodName
from ..hardware import capability_of
from ..recipe import Recipe
from ..sources.model import Model
from ..targets import TARGETS
from ..targets.layout import Request, Target
from ..wording import listed
from . import speculative
from .messages import Messages
from .runtimes.support import AMPERE_ORDER, RUNTIMES


def formats_in(recipe: Recipe) -> list[Format]:
    return [FORMATS[name] for name in (*recipe.layer_format_names, recipe.lm_head) if name]


def needs_calibration(recipe: Recipe) -> bool:
    if recipe.scales:
        return False
    if recipe.format == "auto" or recipe.kv_cache:
        return True
    return any(format.is_calibrated_by(recipe.method) for format in formats_in(recipe))


def zero_point_problems(recipe: Recipe) -> Iterator[Problem]:
    if recipe.zero_point and not any(format.takes_zero_points for format in formats_in(recipe)):
        others = [name for name, format in FORMATS.items() if format.takes_zero_points]
        yield Problem(
            f"No kernel has zero points for {recipe.format}.", f"Drop --zero-point, or use --format {listed(others)}."
        )


def target_problems(recipe: Recipe, target: Target) -> Iterator[Problem]:
    if recipe.zero_point and not target.has_zero_points:
        yield Problem(
            f"The {target.name} target holds no zero points.", "Drop --zero-point, or use --target compressed-tensors."
        )
    if target.is_split and len({*recipe.layer_format_names[1:]} - {recipe.format, "full_prec"}):
        yield Problem("Rank files have one format for all linears.", "Drop --layer-format, or use another --target.")


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def idle_format_options(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Each setting that has no effect on the chosen formats, with a warning that says so."""
    formats = formats_in(recipe)
    read = {option for format in formats for option in format.options}
    idle = {option for format in FORMATS.values() for option in format.options} - read
    if recipe.scales or not any(recipe.method in format.methods for format in formats):
        idle.add("method")
    if not any(FORMATS[name].scheme for name in recipe.layer_format_names):
        idle |= {"exclude", *speculative.QUANTIZING_KEYS}
    for key in sorted(filter(recipe.asked, idle)):
        yield key, f"{flag(key)} has no effect on {recipe.format}."
    if recipe.asked("calibration") and not needs_calibration(recipe):
        why = "--scales stands in for calibration" if recipe.scales else f"{recipe.format} needs no calibration"
        yield "calibration", f"{why}, so --calib and its settings have no effect."


def idle_model_options(recipe: Recipe, model: Model) -> Iterator[tuple[str, str]]:
    family = model.family
    architecture = model.architecture
    for keys, applies, where in (
        (["variant"], family.variant, f"on {family.title}"),
        (["native"], family.native, f"on {family.title}"),
        (["ep"], architecture.experts, f"on {family.title}"),
        *speculative.option_uses(recipe, model),
    ):
        yield from ((key, f"{flag(key)} has no effect {where}.") for key in keys if recipe.asked(key) and not applies)


def idle_target_options(recipe: Recipe, target: Target) -> Iterator[tuple[str, str]]:
    idle = {option for other in TARGETS.values() for option in other.options} - set(target.options)
    for key in sorted(filter(recipe.asked, idle)):
        yield key, f"{flag(key)} has no effect on the {target.name} target."
    if "embedding_sharding_dim" not in idle and recipe.embedding_sharding_dim and not recipe.parallel_embedding:
        yield "embedding_sharding_dim", "--embedding-sharding-dim has no effect without --parallel-embedding."
    for key, why in target.unread(recipe).items():
        if recipe.asked(key):
            yield key, f"{flag(key)} has no effect: {why}."


def without(recipe: Recipe, idle: list[tuple[str, str]]) -> Recipe:
    return recipe.model_copy(update={key: Recipe.model_fields[key].default for key, _ in idle})


def with_defaults(request: Request, target: Target) -> Request:
    recipe, unread = request.recipe, target.unread(request.recipe)
    formats = formats_in(recipe)
    chosen: dict[str, Any] = {}
    if not (recipe.method or recipe.scales) and (choices := [format.methods for format in formats if format.methods]):
        usual = (
            name
            for name in METHODS
            if name not in recipe.defaults.later and not _why_not(name, recipe, request.architecture)
        )
        chosen["method"] = next(name for name in usual if any(name in methods for methods in choices))
    if recipe.weight_order is None and "weight_order" in target.options and "weight_order" not in unread:
        chosen["weight_order"] = "ampere" if capability_of(recipe.gpu) in AMPERE_ORDER else "portable"
    if recipe.group_size is None and "group_size" not in unread and any("group_size" in f.options for f in formats):
        chosen["group_size"] = next(iter(working_groups(request, target)), GROUP_SIZES[0])
    return request.changed(**chosen)


def _why_not(method: MethodName, recipe: Recipe, architecture: Architecture) -> str | None:
    """Why a method that goes forward and back through the whole model cannot be used."""
    if not METHODS[method].uses_gradients:
        return None
    if not any(name == "auto" or method in FORMATS[name].methods for name in recipe.layer_format_names):
        return "is for the layers, and none of them is in a calibrated 4-bit format"
    if not architecture.stands_alone:
        return "needs a whole model's loss, which a draft does not have"
    return "reads every shard three times, which --discard-shards rules out" if recipe.discard_shards else None


def method_messages(recipe: Recipe, architecture: Architecture) -> Messages:
    """Refuses a method that cannot work, or says why the one with the least loss was passed over."""
    if recipe.method and (why := _why_not(recipe.method, recipe, architecture)):
        return Messages.problem(f"--method {recipe.method} {why}.", "Use --method gptq.")
    best = next(iter(METHODS))
    if recipe.discard_shards and not _why_not(best, recipe.changed(discard_shards=False), architecture):
        return Messages.note(f"--method {best} would lose less, but it {_why_not(best, recipe, architecture)}.")
    return Messages()


def working_groups(request: Request, target: Target) -> list[int]:
    runtime = RUNTIMES[request.recipe.runtime] if request.recipe.runtime else None
    supports = [runtime.formats.get(format.name) for format in formats_in(request.recipe)] if runtime else []
    allowed = [size for size in GROUP_SIZES if all(size in s.groups for s in supports if s and s.groups)]
    usual = len(target.problems(request.changed(group_size=GROUP_SIZES[0])))
    trials = {size: request.changed(group_size=size) for size in allowed}
    return [
        size for size, trial in trials.items() if not target.misfits(trial) and len(target.problems(trial)) <= usual
    ]


def size_problems(asked: Request, target: Target) -> Iterator[Problem]:
    """Why TP, PP or the group size do not divide the model. In `asked`, the group size may still be open."""
    request = with_defaults(asked, target)
    architecture, recipe = request.architecture, request.recipe
    if recipe.pp > architecture.layers:
        even = [pp for pp in range(1, architecture.layers + 1) if architecture.layers % pp == 0]
        cause = f"PP {recipe.pp} is more stages than the model's {architecture.layers} layers."
        yield Problem(cause, f"PP sizes that divide evenly: {listed(even, 'and')}.")
    if not (misfits := target.misfits(request)):
        return
    divisors = [tp for tp in range(1, architecture.heads + 1) if architecture.heads % tp == 0]
    sizes = [tp for tp in divisors if not target.misfits(with_defaults(asked.changed(tp=tp), target))]
    groups = working_groups(request, target) if recipe.group_size else []
    fixes = [f"TP sizes that work: {', '.join(map(str, sizes))}."] if sizes else []
    fixes += [f"Group sizes that work: {', '.join(map(str, groups))}."] if groups else []
    what = f"TP {recipe.tp}" if sizes and not groups else f"{recipe.format} at TP {recipe.tp}"
    trials = {other: with_defaults(asked.changed(ep=1), other) for other in TARGETS.values() if other is not target}
    others = [other.name for other, trial in trials.items() if not (other.misfits(trial) or other.problems(trial))]
    last_resort = (
        f"Use --target {listed(others)}." if others else "Choose another --format, or --exclude those linears."
    )
    yield Problem(f"{what} does not fit this model: {listed(misfits, 'and')}.", " ".join(fixes) or last_resort)
