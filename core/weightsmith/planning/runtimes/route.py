"""Chooses the runtime and the target, or suggests a change where no runtime serves the recipe."""

from dataclasses import dataclass, field

from ...dtypes import DtypeName
from ...errors import Problem
from ...formats.catalogue import FORMATS, FormatName
from ...hardware import capability_of
from ...recipe import Recipe, RuntimeName, TargetName
from ...sources.model import Model
from ...targets import TARGETS
from ...wording import listed
from ..speculative import WITHOUT_HEADS
from .fit import Fit
from .support import RUNTIMES, candidate_runtimes


@dataclass
class Route:
    runtime: RuntimeName | None  # None where a target was asked for that no runtime is known to load
    target: TargetName
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def only_dtype(recipe: Recipe) -> DtypeName | None:
    """The type that every runtime in question demands with the recipe's format, if they agree on one."""
    offers = (RUNTIMES[name].formats.get(recipe.plain_format) for name in candidate_runtimes(recipe))
    types = {support.dtype for support in offers if support}
    return types.pop() if len(types) == 1 else None


def choose_route(recipe: Recipe, model: Model) -> Route:
    fits = {name: Fit(runtime, recipe, model) for name, runtime in RUNTIMES.items()}
    working = [name for name, fit in fits.items() if fit.obstacle is None]
    allowed = candidate_runtimes(recipe)
    if not recipe.runtime and any(fits[name].has_dropped_the_model for name in allowed):
        allowed = [*allowed, "transformers"]
    if chosen := next((name for name in allowed if name in working), None):
        fit = fits[chosen]
        route = Route(chosen, fit.targets[0], warnings=list(fit.cautions()))
        if not (recipe.runtime or recipe.target):
            route.notes.append(f"No runtime was named, so this is for {fit.runtime.title} (--runtime {chosen}).")
            if model.family.native and not recipe.native and chosen != allowed[0]:
                route.notes.append(f"--native writes it as {model.family.native.title}, which more runtimes load.")
    elif recipe.target and not recipe.runtime:
        readers = [
            fit for fit in fits.values() if any(recipe.target in s.targets for s in fit.runtime.formats.values())
        ]
        reasons = " ".join(fit.obstacle or "" for fit in readers)
        route = Route(None, recipe.target, warnings=[f"No runtime is known to serve these files. {reasons}"])
    else:
        first = fits[allowed[0]]
        target = recipe.target or (first.targets or first.runtime.formats["full_prec"].targets)[0]
        cause = " ".join(fits[name].obstacle or "" for name in allowed)
        route = Route(allowed[0], target, [Problem(cause, _way_out(first, working))])
    if recipe.gpu and capability_of(recipe.gpu) is None:
        route.warnings.append(
            f"The GPU '{recipe.gpu}' is unknown, so no kernel was checked. Give it as sm90 or the like."
        )
    return route


def loaders(recipe: Recipe, model: Model, runtime: RuntimeName | None) -> str:
    """Names the runtimes that load a planned recipe's files, its own first, each with whether that was tested."""
    is_mix = recipe.format == "auto"
    recipe = recipe.changed(format="full_prec") if is_mix else recipe
    fits = [Fit(RUNTIMES[runtime], recipe, model)] if runtime else []
    if model.architecture.stands_alone and not is_mix:  # the others' configs are written for one runtime
        unnamed = recipe.changed(runtime=None)
        others = (Fit(other, unnamed, model) for other in RUNTIMES.values() if other.name != runtime)
        fits += [fit for fit in others if fit.obstacle is None]
    names = listed((f"{fit.runtime.title} ({fit.tested_with})" for fit in fits), "and") if fits else "no known runtime"
    return names if is_mix or any(fit.runtime.is_transformers for fit in fits) else f"{names}, but not transformers"


def _way_out(fit: Fit, working: list[RuntimeName]) -> str:
    def obstacle(**changes: object) -> str | None:
        return Fit(fit.runtime, fit.recipe.model_copy(update=changes), fit.model).obstacle

    ways = [limit.instead for limit in fit.limits if limit.instead and limit.because in (fit.obstacle or "")]
    if (native := fit.model.family.native) and not fit.recipe.native and not obstacle(native=True):
        ways.append(f"--native, which writes it as {native.title}")
    for key in ("lm_head", "kv_cache"):
        if getattr(fit.recipe, key) and not obstacle(**{key: None}):
            ways.append(f"--{key.replace('_', '-')} none")
    if fit.model.architecture.extra_heads and not working:
        ways.append(WITHOUT_HEADS)
    if fit.recipe.target and not obstacle(target=None):
        ways.append(f"--target {Fit(fit.runtime, fit.recipe.changed(target=None), fit.model).targets[0]}")
    if not obstacle(tp=1, pp=1) and "--pp 1" not in ways:
        ways.append("--tp 1 --pp 1")
    if working:
        ways.append(f"--runtime {listed(working)}")
    types = {name: support.dtype or fit.recipe.dtype for name, support in fit.runtime.formats.items()}
    formats: list[FormatName] = [name for name in FORMATS if not obstacle(format=name, dtype=types.get(name))]
    if formats:
        ways.append(f"--format {listed(formats)}")
    return (
        f"Use {'; or '.join(ways)}." if ways else f"Name only a --target ({listed(TARGETS)}) to write the files anyway."
    )
