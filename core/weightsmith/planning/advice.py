"""Compares formats and TP x PP layouts, and recommends one for the GPUs that will serve."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import with_config

from ..errors import Problem
from ..formats.catalogue import FORMATS, FormatChoice
from ..hardware import GIB, capability_of
from ..hardware.tables import STRICT, overrides_path, table
from ..recipe import Recipe
from ..sources.model import Model
from ..wording import listed, size
from .estimates.serving_memory import USABLE_SHARE, Footprint, ends_of_mix, estimate_footprint, served_bytes
from .plan import Resolution
from .repack import inherited, keeps_numbers
from .resolve import resolve
from .runtimes.load import Load
from .runtimes.support import RUNTIMES, Support, Verdict

MANY_REQUESTS = 8  # from here on arithmetic limits the speed, and no longer the reading of weights
GPUS_IN_A_MACHINE = 8
_USUAL_COUNTS = (1, 2, 3, 4, 8, 16, 32)
_MOST_TP, _MOST_PP = 16, 8
_FILE_MARGIN = 1.02  # for headers, padding and pre-quant scales; the full plan knows them exactly
_USUAL_GIB = 80  # of a GPU, while none is named


@with_config(STRICT)
@dataclass(frozen=True)
class Tradeoff:
    name: FormatChoice
    loss: str
    speed: tuple[str, str]  # with few requests, and with many
    rank: tuple[int, int] | None = None
    merit: str = ""
    evidence: str = ""
    kl: float | None = None  # as measured on one small model; it places the format in the wizard's plot
    with_16_bit_inputs: tuple[str, float] | None = None  # the loss and the KL where a GPU serves it so


def title_of(format: FormatChoice) -> str:
    return "Measured mix" if format == "auto" else FORMATS[format].title


def kept_format(recipe: Recipe, model: Model) -> FormatChoice | None:
    """The format of a source that weightsmith has already quantized. Such a source is only repacked."""
    open_ended = Recipe(model=recipe.model, dequantize=recipe.dequantize)
    return inherited(open_ended, model).format if keeps_numbers(open_ended, model) else None


def tradeoffs() -> dict[str, Tradeoff]:
    return table(Path(__file__).with_name("tradeoffs.toml"), "formats", Tradeoff)


@dataclass(frozen=True)
class Offer:
    """One format in one TP x PP layout, as an option to show or recommend."""

    plan: Resolution  # without its files

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def problems(self) -> list[Problem]:
        return self.plan.problems

    @property
    def gpus(self) -> int:
        return self.recipe.tp * self.recipe.pp

    @property
    def title(self) -> str:
        return title_of(self.recipe.format)

    @property
    def layout(self) -> str:
        return f"TP {self.recipe.tp} x PP {self.recipe.pp}"

    @property
    def tradeoff(self) -> Tradeoff:
        usual = tradeoffs()[self.recipe.format]
        if usual.with_16_bit_inputs and (self.kernel == "weights only" or self.recipe.target == "gpt-oss"):
            return replace(usual, loss=usual.with_16_bit_inputs[0], kl=usual.with_16_bit_inputs[1])
        return usual

    @cached_property
    def footprint(self) -> Footprint:
        return estimate_footprint(self.recipe, self.plan.model)

    @cached_property
    def weight_bytes(self) -> int:
        return served_bytes(self.recipe, self.plan.model)

    @property
    def support(self) -> Support | None:
        name, runtime = self.recipe.format, self.plan.runtime
        return RUNTIMES[runtime].formats.get(name) if runtime and name != "auto" else None

    @property
    def kernel(self) -> Verdict:
        """Whether the runtime has a kernel for this format on the GPU. With no GPU known, it is assumed to."""
        capability = capability_of(self.recipe.gpu)
        return self.support.on(capability) if self.support and capability else "yes"

    @property
    def speed(self) -> str:
        if self.kernel != "yes":
            return "same" if self.kernel == "weights only" else "unknown"
        return self.tradeoff.speed[Load.of(self.recipe, self.plan.model).concurrency >= MANY_REQUESTS]

    @property
    def shortfall(self) -> int:
        """Ranks the fit: 0 if it fits or no GPU is named, 1 if it is tight, and 2 if it is too big."""
        return (None, "fits", "tight", "too big").index(self.footprint.verdict or "fits") - 1

    @property
    def memory(self) -> str:
        """The memory that each GPU needs and whether it fits, as a sentence."""
        stage, capacity = self.footprint.fullest, self.footprint.capacity
        parts = f"{size(stage.weights)} weights + {size(stage.cache)} KV cache + {size(stage.reserve)} reserve"
        needs = f"{'The fullest GPU' if self.recipe.pp > 1 else 'Each GPU' if self.gpus > 1 else 'The GPU'} needs about"
        if self.recipe.format == "auto" and not self.recipe.layer_formats and self.recipe.pp > 1:
            needs = "One stage may get all the extra bits, and its GPUs then need about"
        if capacity is None:
            return f"{needs} {size(stage.total)}: {parts}."
        ending = (
            "That fits.",
            f"That is tight: some servers keep {1 - USABLE_SHARE:.0%} free by default.",
            f"That is {size(stage.total - capacity)} too much.",
        )
        return f"{needs} {size(stage.total)} of {size(capacity)}: {parts}. {ending[self.shortfall]}"

    def as_json(self) -> dict[str, Any]:
        facts = self.recipe.model_dump(include={"format", "tp", "pp"}) | {"problems": list(map(str, self.problems))}
        if self.problems:
            return facts
        stage = self.footprint.fullest
        sizes = {f"{name}_bytes": getattr(stage, name) for name in ("weights", "cache", "reserve", "total")}
        return facts | sizes | {"verdict": self.footprint.verdict, "loss": self.tradeoff.loss, "speed": self.speed}


@dataclass(frozen=True)
class Recommendation:
    offer: Offer
    reason: str


@dataclass(frozen=True)
class Mixing:
    offer: Offer
    # Budgets in bytes: with every linear in the lowest format, with all in floats, and the most that fits the GPUs.
    least: int
    most: int
    fitting: int | None


def _for_usual_gpus(offers: list[Offer]) -> Recommendation | None:
    best = next((o for o in offers if o.footprint.fullest.total <= USABLE_SHARE * _USUAL_GIB * GIB), None)
    if best is None:
        return None
    needed = f"{ceil(best.footprint.fullest.total / USABLE_SHARE / GIB)} GiB or more"
    if best.gpus == 1:
        return Recommendation(best, f"One GPU is enough for {best.title}, if it has {needed}.")
    reason = f"{best.layout}, if each GPU has {needed}. Fewer would take cards of over {_USUAL_GIB} GiB."
    return Recommendation(best, reason)


class Adviser:
    """Makes offers and recommendations for one model.

    `recipe` is as the user gave it, because a choice that a plan filled in for one format may not suit the next.
    """

    def __init__(self, recipe: Recipe, model: Model) -> None:
        self.recipe = recipe.model_copy(update={"format": inherited(recipe, model).format})
        self.model, self.load, self.kept = model, Load.of(recipe, model), kept_format(recipe, model)
        self._offers: dict[tuple[FormatChoice, int, int], Offer] = {}

    def offer(self, format: FormatChoice | None = None, tp: int | None = None, pp: int | None = None) -> Offer:
        key = (format or self.recipe.format, tp or self.recipe.tp, pp or self.recipe.pp)
        if key not in self._offers:
            trial = self.recipe.model_copy(update=dict(zip(("format", "tp", "pp"), key, strict=True)))
            if self.recipe.format == "auto" != trial.format:
                trial = trial.model_copy(update={"max_size": None, "layer_formats": {}})
            self._offers[key] = Offer(resolve(trial, self.model, only_problems=True))
        return self._offers[key]

    def formats(self) -> list[Offer]:
        return [self.offer(name) for name in FORMATS]

    def mix(self) -> Mixing:
        """Plans `--format auto` with the recipe's own budget, or else with one that no single format serves better.

        That is the most that fits the GPUs, if 8 bits do not, and otherwise halfway between 4 and 8 bits.
        """
        own = self.recipe.format == "auto" and bool(self.recipe.max_size or self.recipe.layer_formats or self.kept)
        offer = self.offer() if own else self._mix_within(1)
        if offer.problems:
            return Mixing(offer, 0, 0, None)
        ends = ends_of_mix(offer.recipe.model_copy(update={"layer_formats": {}}), self.model)
        least, most = (served_bytes(recipe, self.model) for recipe in ends)
        least = ceil(least * _FILE_MARGIN)
        footprint, fitting = estimate_footprint(ends[0], self.model), None
        if footprint.capacity:
            room = int(USABLE_SHARE * footprint.capacity - footprint.fullest.total) * self.recipe.tp
            fitting = served_bytes(ends[0], self.model) + room
        if not own:
            in_8_bits = served_bytes(ends[0].model_copy(update={"format": "int8_wo"}), self.model)
            budget = fitting if fitting and fitting < in_8_bits else (least + in_8_bits) // 2
            offer = self._mix_within(max(budget, least))
        return Mixing(offer, least, most, fitting)

    def _mix_within(self, budget: int) -> Offer:
        trial = self.recipe.model_copy(update={"format": "auto", "max_size": budget, "layer_formats": {}})
        return Offer(resolve(trial, self.model, only_problems=True))

    def worth_comparing(self) -> list[FormatChoice]:
        """The formats that could be recommended, without the floats that they are measured against."""
        return [name for name in self._candidates if name != "full_prec" and not self.offer(name).problems]

    def sizes(self, owned: int | None = None) -> list[tuple[int, int]]:
        """The (TP, PP) pairs for the usual GPU counts and the `owned` one, by fewest GPUs and then by speed."""
        heads, layers = self.model.architecture.heads, self.model.architecture.layers
        dividing = {tp for tp in range(1, _MOST_TP + 1) if heads % tp == 0}
        counts = {*_USUAL_COUNTS, *dividing, owned or 1}
        tps = dividing | {count for count in counts if count <= GPUS_IN_A_MACHINE and count != 1}
        found = {(tp, pp) for tp in dividing for pp in range(1, min(_MOST_PP, layers) + 1) if tp * pp in counts}
        found |= {(tp, 1) for tp in tps} | {(self.recipe.tp, self.recipe.pp)}
        return sorted(found, key=lambda pair: (pair[0] * pair[1], pair[0] > GPUS_IN_A_MACHINE, pair[1]))

    @cached_property
    def _candidates(self) -> list[FormatChoice]:
        """The formats that are worth recommending and that this runtime loads, the best first."""
        if self.kept:
            return [self.kept]
        ranks = {t.name: t.rank[self.load.concurrency >= MANY_REQUESTS] for t in tradeoffs().values() if t.rank}
        offers = [self.offer(name, self.recipe.ep, 1) for name in sorted(ranks, key=ranks.__getitem__)]
        working = [offer for offer in offers if not offer.problems]
        sure = [offer for offer in working if offer.kernel == "yes"]
        if self.model.architecture.has_alternating_experts:
            return [name for name in ("mxfp4", "full_prec") if not self.offer(name, self.recipe.ep, 1).problems]
        return [offer.recipe.format for offer in sure or working]

    def best_format(self, tp: int | None = None, pp: int | None = None) -> Offer:
        """Picks the best format that fits, or else the nearest to fitting, or else one that says why none works."""
        working = []
        for name in self._candidates:
            offer = self.offer(name, tp, pp)
            if not offer.problems and not offer.shortfall:
                return offer
            working += [] if offer.problems else [offer]
            if self.model.architecture.heads % offer.recipe.tp:  # no other format would fix that
                break
        tight = [offer for offer in working if offer.shortfall == 1]
        smallest = sorted(working, key=lambda offer: offer.footprint.fullest.total)
        return next(iter(tight or smallest), None) or self.offer(next(iter(self._candidates), None), tp, pp)

    def recommended_format(self) -> Recommendation | None:
        best = self.best_format()
        if best.problems or not self._candidates:
            return None
        if best.shortfall == 2:
            more = "Use more GPUs, or serve fewer or shorter requests."
            return Recommendation(best, f"No format fits {self._where(best)}; {best.title} comes nearest. {more}")
        if self.kept:
            return Recommendation(
                best, f"{best.title}, which the source is in already. Its numbers are kept as they are."
            )
        saving = 1 - best.weight_bytes / self.offer("full_prec").weight_bytes
        reason = f"{best.title}, because {best.tradeoff.merit.replace('{saving}', f'{saving:.0%}')}."
        return Recommendation(best, " ".join([reason, *self._passed_over(best)]))

    def _passed_over(self, best: Offer) -> Iterator[str]:
        names = self._candidates[: self._candidates.index(best.recipe.format)]
        if larger := [self.offer(name).title for name in names if not self.offer(name).problems]:
            room = " with room" if best.shortfall else ""
            yield f"{listed(larger, 'and')} would not fit {self._where(best)}{room}."
        first = self.offer(min((t for t in tradeoffs().values() if t.rank), key=lambda t: t.rank or ()).name)
        if first.recipe.format not in self._candidates:
            runtime = RUNTIMES[first.plan.runtime].title if first.plan.runtime else "This target"
            place = f"on {self.recipe.gpu}" if first.kernel != "yes" else "for this model"
            yield f"{runtime} has no fast {first.title} {place}."
        if self.recipe.gpu is None:
            yield "Name the GPU that will serve, to learn whether it fits and runs fast there."
        elif best.kernel != "yes":
            yield f"But no fast kernel for it is known on {self.recipe.gpu}."

    def _where(self, offer: Offer) -> str:
        return f"{offer.gpus} x {self.recipe.gpu}"

    def layouts(self, format: FormatChoice | None = None, owned: int | None = None) -> list[Offer]:
        """Makes an offer for each TP x PP layout, in the given format or else in the best that fits the layout."""
        sizes = self.sizes(owned)
        return [self.offer(format, tp, pp) if format else self.best_format(tp, pp) for tp, pp in sizes]

    def recommended_layout(self, format: FormatChoice | None = None, owned: int | None = None) -> Recommendation | None:
        """Picks the fewest GPUs that hold the best format, and no more than `owned` if any format fits those."""
        working = [offer for offer in self.layouts(format, owned) if not offer.problems]
        if not working:
            return None
        # PP over three GPUs is seldom what a person means to rent, and is slower than TP over four.
        usual = [offer for offer in working if offer.recipe.pp == 1 or offer.gpus > GPUS_IN_A_MACHINE]
        if working[0].footprint.capacity is None:
            return _for_usual_gpus(usual)
        order = [format] if format else self._candidates or [self.recipe.format]
        at_hand = [offer for offer in working if offer.gpus <= (owned or 0) and offer.shortfall < 2]
        split_well = [offer for offer in usual if offer.shortfall == 0]

        def merit(offer: Offer) -> tuple[int, int, bool]:
            return offer.shortfall, order.index(offer.recipe.format), offer not in usual

        best = min(at_hand or split_well or working, key=merit)
        if best.shortfall == 2:
            return None
        reason = f"{best.layout} takes the fewest GPUs that hold {best.title} with {self.load}"
        if any(o.gpus < best.gpus and merit(o)[:2] == merit(best)[:2] for o in working):
            reason += ", without the slower pipeline stages" if best.recipe.pp == 1 else ", if whole machines are used"
        fewer = next((offer for offer in split_well if offer.gpus < best.gpus), None)
        more = f" With {fewer.title}, which loses more, {fewer.gpus} would do." if fewer else ""
        more += f" This machine has only {owned}." if owned and best.gpus > owned else ""
        return Recommendation(best, f"{reason}.{more}")

    def cautions(self) -> Iterator[str]:
        positions = self.model.positions
        if self.load.context_length > positions:
            yield f"The context length {self.load.context_length:,} is more than the model's {positions:,} positions."
        if self.recipe.gpu and capability_of(self.recipe.gpu) and self.offer().footprint.capacity is None:
            yield f"The memory of '{self.recipe.gpu}' is unknown. Give it too, as in '{self.recipe.gpu} 24GB'."
        if self.model.base:
            yield "The memory is the draft's alone; its base model takes its own."
        if path := overrides_path():
            yield f"The tables of GPUs, runtimes and formats are overridden by {path}."

    def as_json(self, owned: int | None = None) -> dict[str, Any]:
        def shown(found: Recommendation | None) -> dict[str, Any] | None:
            return found.offer.as_json() | {"reason": found.reason} if found else None

        return {
            "gpu": self.recipe.gpu,
            "gpu_bytes": self.offer().footprint.capacity,
            **self.load._asdict(),
            "chosen": self.offer().as_json(),
            "layouts": [offer.as_json() for offer in self.layouts(self.recipe.format, owned)],
            "formats": [offer.as_json() for offer in self.formats()],
            "recommended_format": shown(self.recommended_format()),
            "recommended_layout": shown(self.recommended_layout(self.recipe.format, owned)),
            "cautions": list(self.cautions()),
        }
