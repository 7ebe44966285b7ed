"""The step that asks for the quantization format, and plots the size of each against its usual loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_uppercase
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widget import Widget

from weightsmith import Refused
from weightsmith.frontend import FORMATS, MANY_REQUESTS, Adviser, Mixing, Offer, Recommendation, share_problems
from weightsmith.wording import size

from ...drawing import ACCENT, FAINT, Words, joined, lines, plain, verdict
from ...scoreboard import Point, loss_plot
from ..messages import Open
from ..widgets.choices import Choice
from ..widgets.panels import Keys, TextPanel
from ..widgets.pictures import memory_breakdown, memory_needed, recommended, weight_bits
from .page import remarks
from .step import Step

_MIX = "The job measures each matrix, and gives more bits to those that suffer most, within a size that you set."
_SPEEDS = {"same": "as fast", "fastest": "much faster"}
_LOSSES = {word: rank for rank, word in enumerate(("none", "tiny", "small", "medium", "large"))}
_PLOT_WIDTH = 23
_SCALES_SHARE = 0.08  # of the 16-bit size: more than any format's scales take


class FormatStep(Step):
    NAME = "Format"
    QUESTION = "How should the weights be stored?"
    TERMS = (
        *("Quantization", "FP8, FP4, INT8, INT4", "Activations", "AWQ", "GPTQ", "SmoothQuant", "Loss", "Speed"),
        *("Fits, tight, too big", "Measured mix", "Linear", "Kernel", "Group size", "Head (lm_head)", "Draft heads"),
    )
    RIGHT = (1,)
    ROWS_ELSEWHERE = 14
    BINDINGS: ClassVar[list[BindingType]] = [Binding("m", "compare"), Binding("r", "refine")]

    def more_keys(self) -> Keys:
        return [("m", "Measure"), ("r", "Refine")]

    def action_compare(self) -> None:
        self.go(Open("measure"))

    def action_refine(self) -> None:
        if row := self.list.current:
            if row.value.recipe.format != "auto":
                self.state.choose_format(row.value.recipe.format)
            self.go(Open("refine"))

    def question(self) -> Widget:
        return Horizontal(super().question(), TextPanel("Size against loss", id="plot"), classes="pair")

    def heading(self) -> Sequence[str]:
        return ("  Format", "Size", "Loss", "On GPU" if self.state.recipe.gpu else "")

    def choices(self) -> list[Choice]:
        # The method is asked for afterwards, since each format has its own.
        adviser = Adviser(self.state.recipe.changed(method=None), self.state.model)
        best = adviser.recommended_format()
        wanted = self.state.recipe if "format" in self.state.answered or not best else best.offer.recipe
        stuck = [str(p) for p in share_problems(adviser.model.architecture, adviser.recipe.changed(format="fp8"))]
        offers = sorted(
            adviser.formats(), key=lambda offer: (_LOSSES.get(offer.tradeoff.loss, 0), offer.tradeoff.kl or 1)
        )
        rows = [self._choice(offer, best, stuck, is_default=offer.recipe.format == wanted.format) for offer in offers]
        rows = sorted([*rows, self._mix_choice(adviser)], key=lambda row: bool(row.problems))
        letters = iter(ascii_uppercase)
        return [_lettered(row, next(letters) if _is_plotted(row) else " ") for row in rows]

    def _choice(self, offer: Offer, best: Recommendation | None, stuck: list[str], *, is_default: bool) -> Choice:
        format = FORMATS[offer.recipe.plain_format]
        is_best, advice = bool(best and best.offer is offer and offer.shortfall < 2), []
        if best and best.offer is offer:
            advice = [recommended(best.reason)] if is_best else remarks(warnings=[best.reason])
        # A recommendation says what the format saves on this model, which its general description need not match.
        row = _row(offer, partial(self._choose, format.name), advice or [format.explanation + _small_saving(offer)])
        warnings = [*stuck, *row.warnings] if format.scheme else row.warnings
        return replace(row, warnings=warnings, is_default=is_default, is_recommended=is_best)

    def _choose(self, name: str) -> None:
        self.state.choose_format(name)
        self.advance()

    def _mix_choice(self, adviser: Adviser) -> Choice:
        mixing = adviser.mix()
        act = partial(self._choose, "auto") if adviser.kept else partial(self._ask_budget, mixing)
        row = _row(mixing.offer, act, [_MIX, *([] if adviser.kept else filter(None, [_budget_advice(mixing)]))])
        return replace(row, is_default=adviser.recipe.format == "auto")

    def describe(self, choice: Choice) -> None:
        super().describe(choice)
        self.explain(self.explanation, choice.value.title)
        self._draw_plot()

    def on_resize(self) -> None:
        super().on_resize()
        self.call_after_refresh(self._draw_plot)

    def _draw_plot(self) -> None:
        rows = list(filter(_is_plotted, self.list.choices))
        points = [Point(row.value.weight_bytes, row.value.tradeoff.kl, row.value.tradeoff.loss) for row in rows]
        marked = next((index for index, row in enumerate(rows) if row is self.list.current), None)
        for panel in self.query("#plot").results(TextPanel):
            panel.styles.height = height = self.query_one("#question").outer_size.height
            panel.retitle("Size against loss", "best is low and left")
            panel.show(loss_plot(points, _PLOT_WIDTH, max(height - 4, 2), marked) if points else "")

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


def _small_saving(offer: Offer) -> str:
    """Say so if the model shrinks much less than the format's bits suggest."""
    if offer.problems:
        return ""
    share = offer.weight_bytes / (2 * offer.plan.model.architecture.parameters)
    if not weight_bits(offer.recipe.format) / 16 + _SCALES_SHARE < share < 1:
        return ""
    return f" This model gets only {1 - share:.0%} smaller, since parts of it keep more bits."


def _is_plotted(row: Choice) -> bool:
    return not row.problems and row.value.tradeoff.kl is not None


def _lettered(row: Choice, letter: str) -> Choice:
    return replace(row, cells=[joined((letter, f"bold {ACCENT}"), " ", row.cells[0]), *row.cells[1:]])


def _row(offer: Offer, act: Callable[[], None], explanation: Sequence[Words]) -> Choice:
    if offer.problems:
        return Choice((offer.title, "unavailable here"), act, explanation, offer.problems, value=offer)
    cells = (offer.title, size(offer.weight_bytes), offer.tradeoff.loss, verdict(offer.footprint.verdict))
    detail: list[Words] = [memory_breakdown(offer, 34)]
    if offer.tradeoff.kl:
        detail += ["", f"The plot shows its loss on a small test model, SmolLM2-135M: KL {offer.tradeoff.kl:g}."]
    elif offer.tradeoff.kl is None:
        detail += ["", "It is not in the plot, since its loss has not been measured on the test model."]
    if offer.tradeoff.evidence:
        detail += ["", plain(offer.tradeoff.evidence, FAINT)]
    facts = f"To serve it, {memory_needed(offer)}"
    text = [*explanation, *filter(None, [_speed(offer)]), facts]
    return Choice(cells, act, text, (), offer.plan.warnings, ("On the fullest GPU", lines(detail)), value=offer)


def _speed(offer: Offer) -> str:
    """Say how fast the format is served. Where the GPU has no kernel for it, the plan's warning says so."""
    if offer.recipe.format in ("auto", "full_prec") or offer.kernel != "yes":
        return ""
    few, many = (_SPEEDS.get(word, word) for word in offer.tradeoff.speed)
    if few == many:
        return f"Speed beside the original: {few}, under any load."
    return f"Speed beside the original: {few} with few requests, {many} with {MANY_REQUESTS} or more."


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
    return f"{span} Up to {size(mixing.fitting)} fits these GPUs."


def _typable(budget: int | None) -> str:
    """Write a size as the user would type it, rounded down so that it still fits."""
    if not budget:
        return ""
    unit, name = (2**30, "GiB") if budget >= 2**30 else (2**20, "MiB")
    return f"{budget * 100 // unit / 100:g}{name}"
