"""Measuring formats on the user's own model: which ones, and then how each did."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from weightsmith import Plan, Refused, hardware, jobs
from weightsmith.planning.advice import Adviser, Offer, title_of
from weightsmith.planning.compared_formats import plans_to_compare
from weightsmith.planning.estimates.machine import converting_gpu
from weightsmith.planning.estimates.workload import estimate_workload
from weightsmith.planning.measured import Measured

from .. import comparison
from ..drawing import FAINT, GOOD, Words, joined, plain, roughly
from ..summaries import as_table, quality_rows
from .draft import Draft
from .format import FormatStep
from .menu import Menu
from .pictures import brief
from .step import Step
from .widgets import Choice, Keys

_SHARE_OF_CONVERTING = 0.6  # the formats share one pass over the weights, and its statistics
_WHAT = (
    "Runs your model in each ticked format, on text that calibration did not see, and shows how far each is from the "
    "original. It writes no weights. Afterwards you choose one."
)


class CompareStep(Step):
    NAME = "Format"
    QUESTION = "Which formats should be measured?"
    TERMS = ("KL", "Perplexity", "Top-1", "Calibration")
    TAKES_KEYS_AHEAD = False

    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self._ticked: set[str] | None = None
        self._cursor = ""

    def choices(self) -> list[Choice]:
        adviser = Adviser(self.draft.recipe.changed(max_size=None, layer_formats={}), self.draft.model)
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
        if "choices" not in self.background:  # or else the ticks have changed
            self.start_job(adviser.recipe, formats=names)


def _time_for(plans: list[Plan]) -> str:
    gpu = converting_gpu(plans[0].recipe, hardware.visible_gpus())
    each = [estimate_workload(plan.recipe, plan.model, on_gpu=gpu is not None).seconds for plan in plans]
    return f"{roughly(max(*each, _SHARE_OF_CONVERTING * sum(each)))} on {gpu.name if gpu else 'the CPU'}"


class ComparisonScreen(Menu):
    NAME = "Comparison"
    QUESTION = "Measured on your model. Which one do you want?"
    TERMS = ("KL", "Perplexity", "Top-1", "Fits, tight, too big")
    RIGHT = comparison.RIGHT
    TAKES_KEYS_AHEAD = False
    ROWS_ELSEWHERE = 15

    def __init__(self, job: jobs.Job, draft: Draft) -> None:
        super().__init__()
        self._job, self._draft = job, draft

    def context(self) -> str:
        return str(self._job.facts["model"])

    def keys(self) -> Keys:
        return [("enter", "Review its recipe"), ("esc", "All formats")]

    def heading(self) -> Sequence[str]:
        return comparison.HEADING

    def choices(self) -> list[Choice]:
        rows = self._job.comparison()
        best = min(rows, key=lambda row: (row.fit == "too big", row.fit == "tight", row.quality.kl))
        return [self._choice(rows, n, cells, best) for n, cells in enumerate(comparison.cells_of(rows))]

    def _choice(self, rows: list[Measured], index: int, cells: list[Words], best: Measured) -> Choice:
        row = rows[index]
        closest = f" The closest of those measured{' that fit' * (row.fit == 'fits')}." * (row is best)
        explanation = [
            joined((f"{title_of(row.format)}: ", "bold"), row.quality.verdict, closest),
            comparison.plot(rows, 46, 5, index),
            plain(f"Lower is closer, and left is smaller. {comparison.scored_on(rows)}", FAINT),
        ]
        detail = ("Beside the source", as_table(quality_rows(row.quality)))
        return Choice(cells, partial(self._choose, row), explanation, detail=detail, is_default=row is best)

    def _choose(self, row: Measured) -> None:
        self._draft.choose_format(row.format)
        self.wizard.review(self._draft)

    def action_back(self) -> None:
        self.wizard.review(self._draft, at=FormatStep)
