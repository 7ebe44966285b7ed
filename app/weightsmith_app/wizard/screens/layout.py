"""The step that asks for the tensor-parallel and pipeline-parallel sizes, and shows what each GPU would hold."""

from collections.abc import Sequence
from functools import partial

from weightsmith.frontend import GPUS_IN_A_MACHINE, Adviser, Offer, Recommendation, served_here

from ...drawing import FAINT, Words, lines, plain
from ..widgets.choices import Choice
from ..widgets.pictures import brief, layer_map, memory_breakdown, memory_cells, recommended
from .step import Step

_TP = "TP (tensor parallel) splits every layer across GPUs"
_PP = "PP (pipeline parallel) deals runs of layers out to them"


class LayoutStep(Step):
    NAME, PLACE = "Serving", "4/4"
    QUESTION = "Over how many GPUs, and split how?"
    TERMS = ("TP", "PP", "Heads", "KV cache", "Reserve", "Fits, tight, too big")
    RIGHT = (4,)
    ROWS_ELSEWHERE = 15

    def heading(self) -> Sequence[str]:
        return ("GPUs", "Layout", "Format", "", "Per GPU", "")

    def choices(self) -> list[Choice]:
        recipe, answered = self.state.recipe, self.state.answered
        adviser, count = Adviser(recipe, self.state.model), served_here(recipe.gpu)[1] if recipe.gpu else None
        is_settled = "format" in answered and not adviser.offer(tp=recipe.ep, pp=1).problems
        format = recipe.format if is_settled else None
        offers, best = adviser.layouts(format, count), adviser.recommended_layout(format, count)
        wanted = recipe if "tp" in answered or not best else best.offer.recipe
        rows = [
            self._choice(
                offer, best, offers, count, is_default=(offer.recipe.tp, offer.recipe.pp) == (wanted.tp, wanted.pp)
            )
            for offer in offers
        ]
        return [*rows, Choice(("Other sizes ...",), self._ask, [f"{_TP}; {_PP}."])]

    def _choice(
        self, offer: Offer, best: Recommendation | None, offers: list[Offer], count: int | None, *, is_default: bool
    ) -> Choice:
        act, start = partial(self.answer, tp=offer.recipe.tp, pp=offer.recipe.pp), [str(offer.gpus), offer.layout]
        if offer.problems:
            why = brief(offer)
            return Choice((*start, why), act, [f"{_TP}; {_PP}."], offer.problems, is_default=is_default)
        is_best = best is not None and best.offer is offer
        cells: list[Words] = [*start, offer.title, *memory_cells(offer, offers, 8)]
        warnings = []
        if count and offer.gpus > count:
            cells.append(plain(f"only {count} here", FAINT))
            warnings.append(f"This machine has only {count} of these GPUs.")
        if offer.recipe.tp > GPUS_IN_A_MACHINE:
            warnings.append("TP over more than one machine is slow without a very fast network.")
        explanation: list[Words] = [
            *([recommended(best.reason)] if best and is_best else []),
            layer_map(offer, 24),
            offer.memory,
            f"{_TP}; {_PP}. The format is chosen next.",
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
