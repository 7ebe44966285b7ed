"""Choosing the runtime and the target, and saying why a runtime cannot serve a recipe."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import Problem
from ..families.family import Family
from ..formats.catalogue import FORMATS
from ..hardware import capability_of
from ..recipe import DtypeName, FormatName, Recipe, RuntimeName, TargetName
from ..sources.model import Model
from ..targets import TARGETS
from ..wording import listed
from .runtimes import DEFAULT_RUNTIMES, RUNTIMES, Runtime, Support


@dataclass
class Route:
    runtime: RuntimeName | None  # None where a target was asked for that no runtime is known to load
    target: TargetName
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Fit:
    """One runtime, held against one recipe."""

    runtime: Runtime
    recipe: Recipe
    model: Model

    @property
    def family(self) -> Family:
        """The one that the runtime will see."""
        return (self.recipe.native and self.model.family.native) or self.model.family

    @cached_property
    def needs(self) -> dict[str, Support | None]:
        recipe, runtime = self.recipe, self.runtime
        body, what = runtime.formats.get(recipe.format), str(recipe.format)
        if body and self.model.architecture.experts and recipe.format in runtime.experts:
            targets, what = runtime.experts[recipe.format], f"experts in {recipe.format}"
            body = body._replace(targets=targets) if targets else None
        if recipe.format in self.family.unloadable.get(runtime.name, ()):
            body, what = None, f"{self.family.title} in {recipe.format}"
        needs: dict[str, Support | None] = {what: body}
        if recipe.lm_head:
            needs[f"a head in {recipe.lm_head}"] = runtime.formats.get(recipe.lm_head)
        if recipe.kv_cache:
            cache = runtime.caches.get(recipe.kv_cache)
            if cache and not FORMATS[recipe.format].scheme:
                cache = cache._replace(targets=tuple(t for t in cache.targets if t in runtime.cache_alone))
            needs[f"a KV cache in {recipe.kv_cache}"] = cache
        return needs

    @cached_property
    def targets(self) -> list[TargetName]:
        """The targets in which the runtime loads all that is asked for, the preferred first."""
        first, *others = (support.targets if support else () for support in self.needs.values())
        return [name for name in first if all(name in other for other in others) and self.recipe.target in (None, name)]

    @cached_property
    def obstacle(self) -> str | None:
        title, recipe, family = self.runtime.title, self.recipe, self.family
        takes_ranks = self.runtime.formats["full_prec"].targets == ("trtllm-ranks",)
        if self.runtime.name not in family.runtimes and not (family.is_general and recipe.runtime and not takes_ranks):
            return (
                f"{title} is not known to load {family.title}."
                if family.is_general
                else f"{title} has no {family.title} architecture."
            )
        if recipe.lm_head and family.plain_head and not takes_ranks and self.runtime.name != "transformers":
            return f"{title} takes {family.title}'s head only unquantized."
        if lacking := [what for what, support in self.needs.items() if support is None]:
            return f"{title} does not load {listed(lacking)}."
        if not self.targets:
            where = f"from the {recipe.target} target" if recipe.target else "together"
            return f"{title} does not load {listed(self.needs, 'and')} {where}."
        has_conv1d = not recipe.native and any(module.transposed for module in self.model.architecture.layer_modules)
        if has_conv1d and FORMATS[recipe.format].scheme and not self.runtime.loads_quantized_conv1d:
            return f"{title} cannot load {family.title}'s Conv1D layers quantized."
        if recipe.tp * recipe.pp > 1 and not self.runtime.splits:
            return f"{title} serves on one GPU, so it takes no TP or PP."
        return next(self._kernel_obstacles(), None)

    def _kernel_obstacles(self) -> Iterator[str]:
        title, recipe, capability = self.runtime.title, self.recipe, capability_of(self.recipe.gpu)
        for what, support in self.needs.items():
            assert support
            if capability and support.on(capability) == "no":
                yield f"{title} has no kernel for {what} on {recipe.gpu}."
            if support.dtype not in (None, recipe.dtype):
                yield f"{title} loads {what} only with --dtype {support.dtype}."
            if support.groups and recipe.group_size not in (None, *support.groups):
                yield f"{title} loads {what} only in groups of {listed(support.groups)}."

    def cautions(self) -> Iterator[str]:
        title, gpu, capability = self.runtime.title, self.recipe.gpu, capability_of(self.recipe.gpu)
        if self.family.is_general:
            check = "" if self.runtime.name == "transformers" else f" Check that your release of {title} has it too."
            yield (
                f"No family is declared for {self.family.title}, so it takes the general path: its layers and "
                f"linears were found from transformers' class.{check}"
            )
        for what, support in self.needs.items():
            verdict = support.on(capability) if support and capability else "yes"
            if verdict == "weights only":
                yield f"On {gpu}, {title} runs {what} with 16-bit activations: it saves memory, but little time."
            if verdict == "unknown":
                yield f"It is not known whether {title} runs {what} on {gpu}."


def only_dtype(recipe: Recipe) -> DtypeName | None:
    support = RUNTIMES[recipe.runtime].formats.get(recipe.format) if recipe.runtime else None
    return support and support.dtype


def choose_route(recipe: Recipe, model: Model) -> Route:
    fits = {name: Fit(runtime, recipe, model) for name, runtime in RUNTIMES.items()}
    working = [name for name, fit in fits.items() if fit.obstacle is None]
    allowed = [recipe.runtime] if recipe.runtime else list(RUNTIMES if recipe.target else DEFAULT_RUNTIMES)
    if chosen := next((name for name in allowed if name in working), None):
        fit = fits[chosen]
        route = Route(chosen, fit.targets[0], warnings=list(fit.cautions()))
        if not (recipe.runtime or recipe.target):
            route.notes.append(f"No runtime was named, so this is for {fit.runtime.title} (--runtime {chosen}).")
            if model.family.native and not recipe.native and chosen != DEFAULT_RUNTIMES[0]:
                route.notes.append(f"--native writes it as {model.family.native.title}, which more runtimes load.")
    elif recipe.target and not recipe.runtime:
        readers = [
            fit for fit in fits.values() if any(recipe.target in s.targets for s in fit.runtime.formats.values())
        ]
        reasons = " ".join(fit.obstacle or "" for fit in readers)
        route = Route(None, recipe.target, warnings=[f"No runtime is known to serve these files. {reasons}"])
        route.warnings += [f"{model.family.title} takes the general path."] * model.family.is_general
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


def _way_out(fit: Fit, working: list[RuntimeName]) -> str:
    def obstacle(**changes: object) -> str | None:
        return Fit(fit.runtime, fit.recipe.model_copy(update=changes), fit.model).obstacle

    ways = []
    if (native := fit.model.family.native) and not fit.recipe.native and not obstacle(native=True):
        ways.append(f"--native, which writes it as {native.title}")
    if fit.recipe.lm_head and not obstacle(lm_head=None):
        ways.append("--lm-head none")
    if fit.recipe.target and not obstacle(target=None):
        ways.append(f"--target {Fit(fit.runtime, fit.recipe.changed(target=None), fit.model).targets[0]}")
    if not obstacle(tp=1, pp=1):
        ways.append("--tp 1 --pp 1")
    if working:
        ways.append(f"--runtime {listed(working)}")
    formats: list[FormatName] = [name for name in FORMATS if not obstacle(format=name)]
    if formats:
        ways.append(f"--format {listed(formats)}")
    return (
        f"Use {'; or '.join(ways)}." if ways else f"Name only a --target ({listed(TARGETS)}) to write the files anyway."
    )
