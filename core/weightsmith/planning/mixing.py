"""Plans `--format auto`: which formats can be mixed, and how a budget is shared among the linears."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from ..architecture import Key
from ..errors import Problem
from ..formats.catalogue import FormatName
from ..hardware import FIRST_BLACKWELL, capability_of
from ..recipe import Recipe, RuntimeName, TargetName
from ..sources.model import Model
from ..targets import TARGETS
from ..targets.layout import Layout, Request, choice_name
from ..wording import listed, size
from .runtimes.fit import Fit
from .runtimes.support import RUNTIMES, candidate_runtimes

Ladder = tuple[FormatName, ...]  # from the fewest bits up
_FLOAT_LADDER: Ladder = ("nvfp4", "fp8")
_LADDERS: tuple[Ladder, ...] = (
    ("int4_awq", "nvfp4_wo", "int8_wo"),
    ("int4_awq", "int8_wo"),
    ("int4_awq", "fp8"),
    _FLOAT_LADDER,
    ("nvfp4_wo", "fp8_block"),
    ("int4_awq",),
)


@dataclass(frozen=True)
class Group:
    """Linears that have to share a format: those with one input, and all of a layer's experts."""

    layer: int
    keys: frozenset[Key]
    names: tuple[str, ...]  # in `layer_formats`
    has_experts: bool


Losses = Mapping[Group, Mapping[FormatName, float]]


def best_mix(recipe: Recipe, model: Model, *, is_written: bool) -> tuple[RuntimeName, TargetName, Ladder] | Problem:
    """The best mix that a runtime loads, or else the one that has the formats which the recipe lists."""
    chosen = set(recipe.layer_formats.values())
    if is_written and recipe.runtime and recipe.target and not any(loadable_mixes(recipe, model)):
        ladder = next((ladder for ladder in _LADDERS if chosen <= {*ladder, "full_prec"}), _LADDERS[0])
        return recipe.runtime, recipe.target, (*ladder, "full_prec")
    mixes = sorted(loadable_mixes(recipe, model), key=lambda mix: not chosen <= set(mix[2]))
    if not model.architecture.stands_alone:
        return Problem("A draft takes no mix of formats.", "Name one --format.")
    if not mixes:
        return Problem(
            "No mix of formats is known to load in this runtime.", "Name one --format, or another --runtime."
        )
    if not (recipe.max_size or chosen):
        return Problem("--format auto needs a budget.", "Give --max-size, such as 20GiB.")
    return mixes[0]


def loadable_mixes(recipe: Recipe, model: Model) -> Iterator[tuple[RuntimeName, TargetName, Ladder]]:
    """The mixes that a runtime loads, with the best first."""
    is_blackwell = (capability_of(recipe.gpu) or 0) >= FIRST_BLACKWELL
    names = candidate_runtimes(recipe)
    for name in names:
        for ladder in dict.fromkeys((_FLOAT_LADDER, *_LADDERS) if is_blackwell else _LADDERS):
            # Beside integers, NVFP4 experts would gain little, and transformers could no longer load the result.
            if recipe.defaults.later.intersection(ladder) or (len(ladder) > 2 and model.architecture.experts):
                continue
            fits = [Fit(RUNTIMES[name], recipe.changed(format=rung), model, is_mix=True) for rung in ladder]
            common = [target for target in fits[0].targets if all(target in fit.targets for fit in fits)]
            if len(ladder) > 2:  # a mix of three has been loaded only from this layout
                common = [target for target in common[:1] if target == "compressed-tensors"]
            if common and not TARGETS[common[0]].is_split and not any(fit.obstacle for fit in fits):
                yield name, common[0], (*ladder, "full_prec")


@dataclass(frozen=True)
class Mix:
    request: Request  # with the lowest rung as its format
    ladder: Ladder

    @cached_property
    def groups(self) -> list[Group]:
        found = []
        for block in map(self.request.architecture.layer_block, range(self.request.architecture.layers)):
            open_ = {m.key for m in block.linears if block.path(m) not in self.request.excluded}
            input_groups = [open_.intersection(input_group.linears) for input_group in block.input_groups]
            routed = [keys for keys in input_groups if any(block.module(key).is_routed for key in keys)]
            for keys in filter(None, (*(keys for keys in input_groups if keys not in routed), set().union(*routed))):
                names = dict.fromkeys(choice_name(block, module) for module in block.linears if module.key in keys)
                has_experts = any(block.module(key).is_routed for key in keys)
                found.append(Group(block.layer or 0, frozenset(keys), tuple(names), has_experts))
        return found

    def rungs(self, group: Group) -> Ladder:
        """The formats that a group may take.

        Experts cannot stay in floats, since not every runtime loads such a mix.
        """
        return self.ladder[:-1] if group.has_experts else self.ladder

    def problems(self) -> Iterator[Problem]:
        """Checks the recipe's `layer_formats` against the model, or its budget if it lists none."""
        chosen, fix = self.request.recipe.layer_formats, "Remove layer_formats from the recipe to search again."
        if not chosen:
            if (budget := self.request.recipe.max_size or 0) < self.smallest:
                cause = f"The weights take at least {size(self.smallest)} ({self.smallest} bytes), not {size(budget)}."
                yield Problem(cause, "Raise --max-size.")
            return
        known = [name for group in self.groups for name in group.names]
        if odd := sorted(set(chosen).symmetric_difference(known)):
            yield Problem(f"layer_formats and this model's linears differ in {listed(odd, 'and', most=3)}.", fix)
            return
        for group in self.groups:
            if len(formats := {chosen[name] for name in group.names}) > 1:
                yield Problem(f"{listed(group.names, 'and', most=3)} have to share one format.", fix)
            elif not formats <= set(self.rungs(group)):
                yield Problem(f"{group.names[0]} can only be {listed(self.rungs(group))} here.", fix)

    def within(self, budget: int, losses: Losses | None = None) -> dict[str, FormatName]:
        """Chooses each linear's format so that the weight files fit into `budget` bytes.

        Without `losses` all linears count alike, which estimates the size but is not a useful choice.
        """
        room = budget - self.smallest
        while (excess := self._lay_out(rung := self._filled(room, losses)).weight_bytes - budget) > 0:
            room = min(room, sum(self._cost(group, 0, rung[group]) for group in self.groups)) - excess  # by the headers
        return self._named(rung)

    def _cost(self, group: Group, before: int, after: int) -> int:
        return self._bytes[self.ladder[after]][group] - self._bytes[self.ladder[before]][group]

    def _filled(self, room: int, losses: Losses | None) -> dict[Group, int]:
        """Upgrades the group that saves the most loss for each byte, again and again until `room` is spent."""
        rung = dict.fromkeys(self.groups, 0)

        def offers(number: int) -> Iterator[tuple[float, int, int, int]]:
            group = self.groups[number]
            now, *higher = self.rungs(group)[rung[group] :]
            for step, name in enumerate(higher, start=1):
                cost = max(1, self._cost(group, rung[group], rung[group] + step))
                gain = losses[group][now] - losses[group].get(name, 0) if losses else 0.01 ** (rung[group] + step)
                yield -gain / cost, number, rung[group], step

        heapq.heapify(queue := [offer for number in range(len(self.groups)) for offer in offers(number)])
        while queue:
            _, number, before, step = heapq.heappop(queue)
            group = self.groups[number]
            cost = self._cost(group, before, before + step)
            if rung[group] == before and cost <= room:
                rung[group], room = before + step, room - cost
                for offer in offers(number):
                    heapq.heappush(queue, offer)
        return rung

    def uniform(self, name: FormatName) -> tuple[Request, Layout]:
        """The request and the layout in which every group has this format."""
        rungs = dict.fromkeys(self.groups, self.ladder.index(name))
        return self.request.changed(layer_formats=self._named(rungs)), self._lay_out(rungs)

    @cached_property
    def smallest(self) -> int:
        return self._lay_out(dict.fromkeys(self.groups, 0)).weight_bytes

    @cached_property
    def _bytes(self) -> dict[FormatName, dict[Group, int]]:
        group_of = {(group.layer, key): group for group in self.groups for key in group.keys}
        sizes: dict[FormatName, dict[Group, int]] = {name: dict.fromkeys(self.groups, 0) for name in self.ladder}
        for name in self.ladder:
            for block in self.uniform(name)[1].blocks:
                for entry in block.entries if block.block.layer is not None else ():
                    if group := group_of.get((block.block.layer or 0, entry.pieces[0].key)):
                        sizes[name][group] += sum(block.stored(entry, field).size for field in entry.fields)
        return sizes

    def _named(self, rung: Mapping[Group, int]) -> dict[str, FormatName]:
        return {name: self.ladder[rung[group]] for group in self.groups for name in group.names}

    def _lay_out(self, rung: Mapping[Group, int]) -> Layout:
        assert self.request.recipe.target
        return TARGETS[self.request.recipe.target].lay_out(self.request.changed(layer_formats=self._named(rung)))
