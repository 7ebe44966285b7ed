"""The step that asks for the quantization format, and shows the size, loss and speed of each."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from textual.binding import Binding, BindingType

from weightsmith import Refused
from weightsmith.frontend import FORMATS, RUNTIMES, Adviser, Mixing, Offer, Recommendation
from weightsmith.wording import size

from ...drawing import FAINT, Words, lines, plain
from ..messages import Open
from ..widgets.choices import Choice
from ..widgets.panels import Keys
from ..widgets.pictures import brief, memory_breakdown, memory_cells, recommended
from .page import remarks
from .step import Step

_MIX = "The job measures each linear, and gives more bits to those that suffer most, within a size that you set."


class FormatStep(Step):
    NAME = "Format"
    QUESTION = "How should the weights be stored?"
    TERMS = (
        *("Quantization", "FP8, FP4, INT8, INT4", "Activations", "AWQ", "GPTQ", "SmoothQuant", "Loss", "Speed"),
        *("Fits, tight, too big", "Measured mix", "Linear", "Kernel", "Group size", "Head (lm_head)", "Draft heads"),
    )
    RIGHT = (1, 3)
    BINDINGS: ClassVar[list[BindingType]] = [Binding("m", "compare")]

    def more_keys(self) -> Keys:
        return [("m", "Measure and compare")]

    def action_compare(self) -> None:
        self.go(Open("measure"))

    def heading(self) -> Sequence[str]:
        return ("Format", "Weights", "", "Per GPU", "", "Loss", "Speed")

    def choices(self) -> list[Choice]:
        adviser = Adviser(self.state.recipe, self.state.model)
        offers, best = adviser.formats(), adviser.recommended_format()
        wanted = self.state.recipe if "format" in self.state.answered or not best else best.offer.recipe
        rows = [self._choice(offer, best, offers, is_default=offer.recipe.format == wanted.format) for offer in offers]
        return [*rows, self._mix_choice(adviser, offers)]

    def _choice(self, offer: Offer, best: Recommendation | None, offers: list[Offer], *, is_default: bool) -> Choice:
        format = FORMATS[offer.recipe.plain_format]
        is_best, advice = bool(best and best.offer is offer and offer.shortfall < 2), []
        if best and best.offer is offer:
            advice = [recommended(best.reason)] if is_best else remarks(warnings=[best.reason])
        what = f"{format.explanation} {'It is calibrated on text.' if format.methods else 'It needs no calibration.'}"
        row = _row(offer, offers, partial(self._choose, format.name), advice, what)
        return replace(row, is_default=is_default, is_recommended=is_best)

    def _choose(self, name: str) -> None:
        self.state.choose_format(name)
        self.advance()

    def _mix_choice(self, adviser: Adviser, offers: list[Offer]) -> Choice:
        mixing = adviser.mix()
        act = partial(self._choose, "auto") if adviser.kept else partial(self._ask_budget, mixing)
        row = _row(mixing.offer, [*offers, mixing.offer], act, [_MIX], "" if adviser.kept else _budget_advice(mixing))
        return replace(row, is_default=adviser.recipe.format == "auto")

    def _ask_budget(self, mixing: Mixing) -> None:
        offered = _typable(mixing.offer.recipe.max_size)

        def accept(text: str) -> None:
            if text == offered and self.state.recipe.format == "auto":
                return  # keep the layer formats that an earlier search chose
            budget = self.state.recipe.changed(max_size=text).max_size
            if budget is None or budget < 0.99 * mixing.least:
                raise Refused(f"The weights take about {size(mixing.least)} at the least.", "Give that much or more.")
            self.state.choose_format("auto", max_size=budget, layer_formats={})

        text = f"The most that the weight files may take. {_budget_advice(mixing)}"
        self.ask("Size of the mix", text, offered, accept, then=self.advance)


def _row(offer: Offer, offers: list[Offer], act: Callable[[], None], before: Sequence[Words], after: str) -> Choice:
    if offer.problems:
        return Choice((offer.title, brief(offer)), act, [*before, after], offer.problems)
    cells = [offer.title, size(offer.weight_bytes), *memory_cells(offer, offers, 6), offer.tradeoff.loss, offer.speed]
    detail: list[Words] = [memory_breakdown(offer, 34)]
    if offer.tradeoff.evidence:
        detail += ["", offer.tradeoff.evidence]
    if offer.plan.runtime and offer.support:
        runtime = RUNTIMES[offer.plan.runtime]
        detail += [
            "",
            plain(f"That {runtime.title} loads it was read in {runtime.checked}: {offer.support.citation}", FAINT),
        ]
    return Choice(
        cells, act, [*before, offer.memory, after], (), offer.plan.warnings, ("On the fullest GPU", lines(detail))
    )


def _budget_advice(mixing: Mixing) -> str:
    if mixing.offer.problems:
        return ""
    span = f"Any size from about {size(mixing.least)} to {size(mixing.most)} works."
    if mixing.fitting is None:
        return f"{span} Name a GPU to be told the most that fits."
    if mixing.fitting < mixing.least:
        return f"{span} None of them fits these GPUs with room."
    if mixing.fitting >= mixing.most:
        return f"{span} All of them fit these GPUs."
    return f"{size(mixing.fitting)} is the best that fits these GPUs at this context length. {span}"


def _typable(budget: int | None) -> str:
    """Write a size as the user would type it, rounded down so that it still fits."""
    if not budget:
        return ""
    unit, name = (2**30, "GiB") if budget >= 2**30 else (2**20, "MiB")
    return f"{budget * 100 // unit / 100:g}{name}"
