"""The two screens that compare formats on the user's own model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from weightsmith import Plan, Refused, jobs
from weightsmith.frontend import Adviser, Measured, Offer, plans_to_compare, title_of

from ... import scoreboard
from ...drawing import FAINT, GOOD, Words, joined, plain, roughly
from ...summaries import as_table, quality_rows
from ..messages import Resume
from ..state import WizardState
from ..timing import device_name, job_seconds
from ..widgets.choices import Choice
from ..widgets.panels import Keys
from ..widgets.pictures import brief
from .menu import Menu
from .step import Step

_SHARE_OF_CONVERTING = 0.6  # the formats share one pass over the weights, and its statistics
_WHAT = (
    "Runs your model in each ticked format, on text that calibration did not see, and shows how far each is from the "
    "original. It writes no weights. Afterwards you choose one."
)


class MeasureStep(Step):
    """The step that asks which formats to measure, and starts the job."""

    NAME = "Format"
    QUESTION = "Which formats should be measured?"
    TERMS = ("KL", "Perplexity", "Top-1", "Calibration")
    TAKES_KEYS_AHEAD = False

    def __init__(self, state: WizardState) -> None:
        super().__init__(state)
        self._ticked: set[str] | None = None
        self._cursor = ""

    def choices(self) -> list[Choice]:
        adviser = Adviser(self.state.recipe.changed(max_size=None, layer_formats={}), self.state.model)
        ticked = self._ticked = set(adviser.worth_comparing()) if self._ticked is None else self._ticked
        offers = [offer for offer in adviser.formats() if offer.recipe.format != "full_prec"]
        names = [offer.recipe.format for offer in offers if offer.recipe.format in ticked]
        start = plain("Measure them", f"bold {GOOD}")
        try:
            time = _time_for(plans_to_compare(adviser.recipe, names, adviser.model))
            first = Choice((start, time), partial(self._start, adviser, names), [_WHAT])
        except Refused as error:
            first = Choice((start, error.problems[0].cause), self.reload, [_WHAT], error.problems)
        return [replace(first, is_default=not self._cursor), *(self._choice(offer, ticked) for offer in offers)]

    def _choice(self, offer: Offer, ticked: set[str]) -> Choice:
        name = offer.recipe.format

        def toggle() -> None:
            ticked.symmetric_difference_update({name})
            self._cursor = name
            self.reload()

        cells = (f"[{'x' if name in ticked else ' '}] {offer.title}", brief(offer) if offer.problems else "")
        return Choice(
            cells, toggle, ["Enter ticks it, or unticks it."], offer.problems, is_default=name == self._cursor
        )

    def _start(self, adviser: Adviser, names: Sequence[str]) -> None:
        if "choices" not in self.background:  # while the rows are being rebuilt, `names` is out of date
            self.start_job(adviser.recipe, formats=names)


def _time_for(plans: list[Plan]) -> str:
    each = [job_seconds(plan.recipe, plan.model) for plan in plans]
    return f"{roughly(max(*each, _SHARE_OF_CONVERTING * sum(each)))} on {device_name(plans[0].recipe)}"


class ComparisonScreen(Menu):
    """The screen that shows the results, and asks which format to convert to."""

    NAME = "Comparison"
    QUESTION = "Measured on your model. Which one do you want?"
    TERMS = ("KL", "Perplexity", "Top-1", "Fits, tight, too big")
    RIGHT = scoreboard.RIGHT
    TAKES_KEYS_AHEAD = False
    ROWS_ELSEWHERE = 15

    def __init__(self, job: jobs.Job, state: WizardState) -> None:
        super().__init__()
        self._job, self._state = job, state

    def context(self) -> str:
        return str(self._job.facts["model"])

    def keys(self) -> Keys:
        return [("enter", "Review its recipe"), ("esc", "All formats")]

    def heading(self) -> Sequence[str]:
        return scoreboard.HEADING

    def choices(self) -> list[Choice]:
        rows = self._job.comparison()
        best = min(rows, key=lambda row: (row.fit == "too big", row.fit == "tight", row.quality.kl))
        return [self._choice(rows, n, cells, best) for n, cells in enumerate(scoreboard.cells_of(rows))]

    def _choice(self, rows: list[Measured], index: int, cells: list[Words], best: Measured) -> Choice:
        row = rows[index]
        among = "those measured that fit" if row.fit == "fits" else "those measured"
        closest = f" The closest of {among}." if row is best else ""
        explanation = [
            joined((f"{title_of(row.format)}: ", "bold"), row.quality.verdict, closest),
            scoreboard.plot(rows, 46, 4, index),
            plain(f"Lower is closer, and left is smaller. {scoreboard.scored_on(rows)}", FAINT),
        ]
        detail = ("Beside the source", as_table(quality_rows(row.quality)))
        return Choice(cells, partial(self._choose, row), explanation, detail=detail, is_default=row is best)

    def _choose(self, row: Measured) -> None:
        self._state.choose_format(row.format)
        self.go(Resume(self._state))

    def action_back(self) -> None:
        self.go(Resume(self._state, "format"))
