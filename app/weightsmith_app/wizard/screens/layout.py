"""The step that asks for the tensor-parallel and pipeline-parallel sizes, and shows what each GPU would hold."""

from collections.abc import Sequence
from functools import partial

from weightsmith.frontend import GPUS_IN_A_MACHINE, Adviser, Offer, Recommendation, served_here
from weightsmith.hardware import card_named
from weightsmith.wording import size

from ...drawing import FAINT, VERDICT_STYLES, Words, bar, joined, lines, plain, verdict
from ..state import simulation
from ..widgets.choices import Choice
from ..widgets.pictures import brief, layer_map, memory_breakdown, memory_needed, recommended, weight_bits
from .step import Step

_TP = "TP (tensor parallel) splits every layer across GPUs"
_PP = "PP (pipeline parallel) gives each GPU some whole layers"


def _count_here(gpu: str | None) -> int | None:
    """Count this machine's GPUs of that kind, or the simulated ones."""
    if gpu and (simulated := simulation()):
        return simulated.number if card_named(gpu) == card_named(simulated.kind) else None
    return served_here(gpu)[1] if gpu else None


def _memory_cells(offer: Offer) -> list[Words]:
    """Return a bar, a size and a verdict for the fullest GPU. There is a bar only where its memory is known."""
    total, capacity, word = offer.footprint.fullest.total, offer.footprint.capacity, offer.footprint.verdict
    bits = "mixed" if offer.recipe.format == "auto" else f"{weight_bits(offer.recipe.format)}-bit"
    if not (capacity and word):
        return ["", size(total), f"with {bits} weights"]
    return [bar(total / capacity, 8, VERDICT_STYLES[word]), size(total), joined(verdict(word), f" with {bits} weights")]


class LayoutStep(Step):
    NAME, PLACE = "Serving", "5/5"
    QUESTION = "Over how many GPUs, and split how?"
    TERMS = ("TP", "PP", "Heads", "KV cache", "Fits, tight, too big")
    RIGHT = (3,)
    ROWS_ELSEWHERE = 15

    def heading(self) -> Sequence[str]:
        return ("GPUs", "Split", "", "Each needs", "")

    def choices(self) -> list[Choice]:
        recipe, answered = self.state.recipe, self.state.answered
        adviser, count = Adviser(recipe, self.state.model), _count_here(recipe.gpu)
        is_settled = "format" in answered and not adviser.offer(tp=recipe.ep, pp=1).problems
        format = recipe.format if is_settled else None
        offers, best = adviser.layouts(format, count), adviser.recommended_layout(format, count)
        wanted = recipe if "tp" in answered or not best else best.offer.recipe
        # More GPUs than are here, or than twice what the model needs, are left to "Other sizes".
        most = max(count or 2 * best.offer.gpus, best.offer.gpus, recipe.tp * recipe.pp) if best else None
        rows = [
            self._choice(offer, best, count, is_default=(offer.recipe.tp, offer.recipe.pp) == (wanted.tp, wanted.pp))
            for offer in offers
            if most is None or offer.gpus <= most
        ]
        return [*rows, Choice(("Other sizes ...",), self._ask, [f"{_TP}; {_PP}."])]

    def _choice(self, offer: Offer, best: Recommendation | None, count: int | None, *, is_default: bool) -> Choice:
        act, start = partial(self.answer, tp=offer.recipe.tp, pp=offer.recipe.pp), [str(offer.gpus), offer.layout]
        if offer.problems:
            why = brief(offer)
            return Choice((*start, why), act, [f"{_TP}; {_PP}."], offer.problems, is_default=is_default)
        is_best = best is not None and best.offer is offer
        cells: list[Words] = [*start, *_memory_cells(offer)]
        warnings = []
        if count and offer.gpus > count:
            warnings.append(f"This machine has only {count} of these GPUs.")
        if offer.recipe.tp > GPUS_IN_A_MACHINE:
            warnings.append("TP over more than one machine is slow without a very fast network.")
        explanation: list[Words] = [
            *([recommended(best.reason)] if best and is_best else []),
            *([layer_map(offer, 24)] if offer.gpus > 1 else []),
            f"With the weights in {offer.title}, {memory_needed(offer)} You choose the format next.",
            plain(f"{_TP}; {_PP}.", FAINT),
        ]
        picture = lines([layer_map(offer, 16, each_gpu=True), "", memory_breakdown(offer, 34)])
        return Choice(cells, act, explanation, (), warnings, ("What each GPU holds", picture), is_default, is_best)

    def describe(self, choice: Choice) -> None:
        super().describe(choice)
        if len(choice.cells) > 1:
            self.explain(self.explanation, f"{choice.cells[0]} x {self.state.recipe.gpu or 'GPU'}, {choice.cells[1]}")

    def _ask(self) -> None:
        def ask_stages() -> None:
            self.ask("PP", f"{_PP}.", self.state.recipe.pp, lambda text: self.state.change(pp=text or 1))

        self.ask("TP", f"{_TP}.", self.state.recipe.tp, lambda text: self.state.change(tp=text or 1), then=ask_stages)
