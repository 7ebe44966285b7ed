"""One runtime, held against one recipe: why it cannot serve it, or what to know if it does."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ...formats.catalogue import FORMATS, FormatName
from ...hardware import capability_of
from ...models.family import Config, Family, class_name_of
from ...recipe import Recipe, TargetName
from ...sources.model import Model
from ...targets import TARGETS
from ...wording import listed
from .. import speculative
from ..patterns import picked_linears
from .limits import Limit, limits
from .support import Runtime, Support


@dataclass(frozen=True)
class Fit:
    runtime: Runtime
    recipe: Recipe
    model: Model
    is_mix: bool = False  # the recipe's format is one of several in the checkpoint

    @property
    def family(self) -> Family:
        """The one that the runtime will see."""
        return (self.recipe.native and self.model.family.native) or self.model.family

    @cached_property
    def _formats(self) -> dict[FormatName, bool]:
        """The formats in the layers, each with whether routed experts have it."""
        recipe, architecture = self.recipe, self.model.architecture
        if not recipe.layer_format:
            return {recipe.plain_format: architecture.experts > 0}
        own = picked_linears(recipe, architecture).formats
        blocks = map(architecture.layer_block, range(architecture.layers))
        routed = {own.get(block.path(m), recipe.format) for block in blocks for m in block.linears if m.is_routed}
        return {name: name in routed for name in (recipe.plain_format, *own.values())}

    def _support_for(self, name: FormatName, has_experts: bool) -> tuple[str, Support | None]:
        """One of the layers' formats, in words, and the runtime's support for it in this model."""
        runtime, support, what = self.runtime, self.runtime.formats.get(name), name
        if name in self.family.unloadable.get(runtime.name, ()):
            return f"{self.family.title} in {name}", None
        if not (support and FORMATS[name].scheme):
            return what, support
        targets, is_gpt_oss = support.targets, self.model.architecture.has_alternating_experts
        if has_experts and name in runtime.experts:
            targets, what = runtime.experts[name], f"experts in {name}"
        if self.recipe.zero_point and FORMATS[name].takes_zero_points:
            targets = tuple(t for t in targets if TARGETS[t].has_zero_points and name in runtime.zero_points)
            what += " with zero points"
        if is_gpt_oss:  # whose activations stay in 16 bits on every GPU
            support, what = support._replace(gpus=support.gpus.replace("W", "Y")), f"gpt-oss's experts in {name}"
        targets = tuple(target for target in targets if (target == "gpt-oss") == is_gpt_oss)
        return what, support._replace(targets=targets) if targets else None

    @cached_property
    def needs(self) -> dict[str, Support | None]:
        """Each thing that is asked for, in words, with the runtime's support for it."""
        recipe, runtime = self.recipe, self.runtime
        needs = dict(self._support_for(name, has_experts) for name, has_experts in self._formats.items())
        if len(self._formats) > 1 and runtime.modelopt_mixes_need not in (None, *self._formats):
            needs = {
                what: own and own._replace(targets=tuple(t for t in own.targets if t != "modelopt"))
                for what, own in needs.items()
            }
        if recipe.lm_head:
            head, formats = runtime.formats.get(recipe.lm_head), {recipe.format, recipe.lm_head}
            if head and len(formats) > 1 and runtime.modelopt_mixes_need not in (None, *formats):
                head = head._replace(targets=tuple(target for target in head.targets if target != "modelopt"))
            needs[f"a head in {recipe.lm_head}"] = head
        if recipe.kv_cache:
            cache = runtime.caches.get(recipe.kv_cache)
            if cache and not FORMATS[recipe.plain_format].scheme:
                cache = cache._replace(targets=tuple(t for t in cache.targets if t in runtime.cache_alone))
            needs[f"a KV cache in {recipe.kv_cache}"] = cache
        return needs

    @cached_property
    def limits(self) -> list[Limit]:
        """The runtime's known faults that this recipe would meet."""
        own = (limit for limit in limits().values() if limit.runtime == self.runtime.name)
        is_mix, facts = self.is_mix or len(self._formats) > 1, (self.family.name, self.model)
        recipes = {name: self.recipe.model_copy(update={"format": name}) for name in self._formats}
        return [
            limit
            for limit in own
            if any(
                limit.applies(recipes[name], *facts, is_mix=is_mix)
                for name, has_experts in self._formats.items()
                if has_experts or not (limit.formats and "experts" in limit.uses)
            )
        ]

    @cached_property
    def targets(self) -> list[TargetName]:
        """The targets in which the runtime loads all that is asked for, the preferred first."""
        return [name for name in self._listed_targets if not any(name in limit.targets for limit in self.limits)]

    @cached_property
    def _listed_targets(self) -> list[TargetName]:
        first, *others = (support.targets if support else () for support in self.needs.values())
        found = [
            name for name in first if all(name in other for other in others) and self.recipe.target in (None, name)
        ]
        preferred = self.recipe.defaults.targets.get(self.runtime.name)
        return sorted(found, key=lambda name: name != preferred)

    @cached_property
    def obstacle(self) -> str | None:
        """The first reason that the runtime cannot serve the recipe. Each check counts on those before it."""
        checks = (
            self._architecture_obstacles,
            self._format_obstacles,
            self._loader_obstacles,
            self._kernel_obstacles,
            lambda: (limit.because for limit in self.limits if not (limit.targets and self.targets)),
        )
        return next((f"{self.runtime.title} {obstacle}." for check in checks for obstacle in check()), None)

    @property
    def has_dropped_the_model(self) -> bool:
        """Whether a limit rules the model out whatever the settings."""
        floats = Fit(self.runtime, Recipe(model=self.recipe.model, format="full_prec"), self.model)
        return bool(floats.limits)

    @property
    def tested_with(self) -> str:
        """Whether weightsmith's tests load such files with this runtime, in the words that the plan uses."""
        runtime, family = self.runtime, self.family
        is_tested = family.name in runtime.tested_families or (runtime.is_transformers and not family.is_traced)
        is_tested = is_tested and (self._is_listed or not family.is_traced)
        return f"tested with {runtime.title} {runtime.release}" if is_tested else "not tested"

    @property
    def _is_listed(self) -> bool:
        """Whether the runtime is known to have a traced model's class."""
        config = self.model.config
        names = (class_name_of(config), self.model.architecture.runnable.class_name)
        inner = Config(config).section("text_config").get("model_type")
        return self.family.is_traced and any(self.runtime.lists(name, inner) for name in names)

    @property
    def _takes_split_files(self) -> bool:
        return TARGETS[self.runtime.formats["full_prec"].targets[0]].is_split

    def _architecture_obstacles(self) -> Iterator[str]:
        family = self.family
        yield from speculative.heads_obstacles(self.model.architecture, takes_split_files=self._takes_split_files)
        if self.runtime.has(family) or self._is_listed:
            return
        if not family.is_traced:
            yield f"has no {family.title} architecture"
        elif self._takes_split_files or not self.recipe.runtime:  # one that the user names may well have it
            yield f"is not known to load {family.title}"

    def _format_obstacles(self) -> Iterator[str]:
        recipe = self.recipe
        if lacking := [what for what, support in self.needs.items() if support is None]:
            yield f"does not load {listed(lacking)}"
        if not self._listed_targets:
            where = f"from the {recipe.target} target" if recipe.target else "together"
            yield f"does not load {listed(self.needs, 'and')} {where}"
        if recipe.target and not recipe.runtime and recipe.format in self.runtime.needs_own_files:
            yield f"loads {recipe.format} only from files written with --runtime {self.runtime.name}"
        if recipe.kv_cache and recipe.format in self.runtime.no_cache_with:
            yield f"ignores a quantized KV cache beside {recipe.format}"
        if recipe.tp * recipe.pp > 1 and not self.runtime.splits:
            yield "serves on one GPU, so it takes no TP or PP"

    def _loader_obstacles(self) -> Iterator[str]:
        recipe, family, architecture = self.recipe, self.family, self.model.architecture
        if self.runtime.splits:
            yield from speculative.draft_obstacles(recipe, architecture)
        if not self.runtime.is_transformers:
            if recipe.lm_head and family.plain_head and not self._takes_split_files:
                yield f"takes {family.title}'s head only unquantized"
            return
        modules, is_quantized = architecture.layer_modules, any(FORMATS[name].scheme for name in self._formats)
        if is_quantized and not recipe.native and any(module.transposed for module in modules):
            yield f"cannot load {family.title}'s Conv1D layers quantized"
        finds_cache = any(place in ("self_attn.k_proj", "self_attn.qkv_proj") for m in modules for place in m.places)
        finds_cache = finds_cache and all(architecture.caches)
        if is_quantized and architecture.experts and architecture.runnable.expert_files == "stacked":
            is_kept = architecture.has_alternating_experts or any(
                ".experts." in path for path in picked_linears(recipe, architecture).excluded
            )
            if not is_kept:
                yield f"reads {family.title}'s experts only as stacks of floats"
        if recipe.kv_cache and (not finds_cache or "kv_cache" in family.unloadable.get(self.runtime.name, ())):
            yield f"does not apply a quantized KV cache to {family.title}"
        if architecture.experts and architecture.runnable.expert_files == "apart":
            if any(".experts." in path for path in picked_linears(recipe, architecture).excluded):
                yield "cannot load experts in floats beside quantized ones"
            if self.is_mix or sum(self._formats.values()) > 1:
                yield "reads the experts of all layers in one format"

    def _kernel_obstacles(self) -> Iterator[str]:
        recipe, capability = self.recipe, capability_of(self.recipe.gpu)
        hidden = self.model.architecture.hidden
        for what, support in self.needs.items():
            assert support
            is_too_old = what != "full_prec" and (capability or 0) < self.runtime.oldest_for_codes
            if capability and (is_too_old or support.on(capability) == "no"):
                yield f"has no kernel for {what} on {recipe.gpu}"
            if support.dtype not in (None, recipe.dtype):
                yield f"loads {what} only with --dtype {support.dtype}"
            if support.groups and recipe.group_size not in (None, *support.groups):
                yield f"loads {what} only in groups of {listed(support.groups)}"
            if support.groups and hidden % min(support.groups):
                yield f"loads {what} only in groups of {listed(support.groups)}, and the hidden size is {hidden}"

    def cautions(self) -> Iterator[str]:
        title, gpu, capability = self.runtime.title, self.recipe.gpu, capability_of(self.recipe.gpu)
        if self.family.is_traced and not self._is_listed:
            yield f"{title} is not known to have the {self.family.title} architecture, so it may not load the result."
        for what, support in self.needs.items():
            verdict = support.on(capability) if support and capability else "yes"
            if verdict == "weights only":
                hint = " nvfp4_wo loses less there." if what == "nvfp4" else ""
                yield f"On {gpu}, {title} runs {what} with 16-bit activations: it saves memory, but little time.{hint}"
            if verdict == "unknown":
                yield f"It is not known whether {title} runs {what} on {gpu}."
            if support and (hidden := self.model.architecture.hidden) % support.tile:
                yield (
                    f"{title}'s usual kernel for {what} wants widths that are multiples of {support.tile}, and the "
                    f"hidden size is {hidden}. It may fall back on a slower one, or refuse the model."
                )
