"""The screen that lists jobs and the partial outputs that they left. It comes first whenever there are any."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any, ClassVar

from textual.binding import Binding, BindingType

import weightsmith
from weightsmith import HubAccess, Refused, jobs
from weightsmith.wording import size

from ...drawing import ACCENT, BAD, FAINT, GOOD, WARY, Words, lines, plain, short_path
from ..messages import Checkpoint, Follow, NewConversion, Resume, ShowJobs, Use, UseName
from ..state import WizardState, access_of
from ..uses import USE_BINDINGS, use_rows
from ..widgets.choices import Choice
from ..widgets.panels import Keys
from .menu import Menu

_STATES = {
    "running": (ACCENT, "Enter shows its progress."),
    "done": (GOOD, "Enter shows its report."),
    "failed": (BAD, "Enter shows why, and lets you change the recipe."),
    "cancelled": (WARY, "Enter reviews it; converting again goes on from the last finished layer."),
    "interrupted": (WARY, "Enter reviews it; converting again goes on from the last finished layer."),
}
_LONGEST_NAME, _LOG_LINES = 33, 20


class StartScreen(Menu):
    NAME = "Jobs"
    QUESTION = "Start a new conversion, or come back to one?"
    ROWS_ELSEWHERE = 15
    TERMS = ("Job", "Detach", "Partial output", "Recipe")
    BINDINGS: ClassVar[list[BindingType]] = [Binding("e", "edit"), Binding("x,delete", "remove"), *USE_BINDINGS]

    def __init__(self, access: HubAccess, cursor: jobs.Job | None = None) -> None:
        super().__init__()
        self._access, self._cursor = access, cursor
        self._leftovers: dict[Path, jobs.Leftover] = {}  # by their output

    def context(self) -> str:
        return "Jobs go on when their terminal closes, and resume where they stopped."

    def keys(self) -> Keys:
        subject = self.list.current and self.list.current.value
        if isinstance(subject, jobs.Job):
            return [("enter", "Open"), ("e", "Edit its recipe"), *([] if subject.is_alive else [("x", "Forget")])]
        return [("enter", "Clear" if subject else "Choose")]

    def choices(self) -> Sequence[Choice]:
        new = Choice(
            (plain("New conversion", "bold"),),
            partial(self.go, NewConversion()),
            ["Choose a model, say where it will be served, and get a checkpoint that fits there."],
        )
        recorded = sorted(jobs.list_jobs(), key=lambda job: (not job.is_alive, -job.facts["started"]))
        shown = [job for job in recorded if not any(_replaces(other, job) for other in recorded)]
        self._leftovers = {leftover.output: leftover for leftover in jobs.leftovers()}
        owned = [self._leftover_of(job) for job in shown]
        unowned = (leftover for leftover in self._leftovers.values() if leftover not in owned)
        return [new, *map(self._job_row, shown), *map(self._leftover_row, unowned)]

    def _leftover_of(self, job: jobs.Job) -> jobs.Leftover | None:
        leftover = self._leftovers.get(Path(job.facts["output"]))
        return leftover if leftover and job.state != "done" else None

    def _job_row(self, job: jobs.Job) -> Choice:
        facts, ending = job.facts, job.ending
        state = ending.state if ending else "running"
        style, hint = _STATES[state]
        what = f"comparing {facts['format']}" if job.formats else f"written to {short_path(facts['output'])}"
        explanation: list[Words] = [f"Job {job.id}{'' if job.is_here else ' on ' + facts['host']}, {what}"]
        hint = "Enter shows it." if job.formats else hint
        if report := _report_of(job):
            if quality := report.quality:
                explanation.append(plain(quality.warning, BAD) if quality.warning else quality.verdict)
            explanation.insert(0, lines(use_rows()))
        elif ending and state == "failed":
            explanation.append(plain(ending.message, BAD))
        if leftover := self._leftover_of(job):
            explanation.append(f"Its finished layers take {size(leftover.size)} of the disk; x offers to delete them.")
        cells = (
            plain(state, style),
            _shortened(PurePath(facts["model"]).name),
            "comparison" if job.formats else facts["format"],
            _ago(facts["started"]),
        )
        tail = job.log_tail()[-_LOG_LINES:]
        detail = ("The end of its log", lines(tail)) if tail else None
        resumes = state in ("cancelled", "interrupted") and not job.formats
        act = partial(self._edit, job) if resumes else partial(self.go, Follow(job))
        return Choice(
            cells, act, [*explanation, plain(hint, FAINT)], detail=detail, is_default=job == self._cursor, value=job
        )

    def _leftover_row(self, leftover: jobs.Leftover) -> Choice:
        text = (
            f"{short_path(leftover.folder)} holds the finished layers of a job that stopped. The same recipe would "
            "resume from it. If you will not run that again, Enter frees the space."
        )
        cells = (
            plain("partial", WARY),
            _shortened(leftover.output.name),
            f"{size(leftover.size)} left on the disk",
        )
        return Choice(cells, partial(self._confirm_clearing, leftover), [text], value=leftover)

    def describe(self, choice: Choice) -> None:
        super().describe(choice)
        self.refresh_frame()

    def _confirm_clearing(self, leftover: jobs.Leftover) -> None:
        clear = partial(self.later, "clear", leftover.clear, lambda _: self.reload())
        rows = [Choice(("Keep it",), lambda: None), Choice((f"Clear it, and free {size(leftover.size)}",), clear)]
        self.pick(
            "Clear the partial output?", f"{leftover.folder}\nIts job would then start from the first layer.", rows
        )

    def _edit(self, job: jobs.Job) -> None:
        try:
            self.go(Resume(WizardState.of_job(job, self._access)))
        except Refused as error:
            self.refuse(error)

    def action_use(self, name: UseName) -> None:
        job = self.list.current and self.list.current.value
        if isinstance(job, jobs.Job) and (report := _report_of(job)):
            self.go(Use(name, Checkpoint(report, access_of(job, self._access), partial(ShowJobs, job))))

    def action_edit(self) -> None:
        if self.list.current and isinstance(job := self.list.current.value, jobs.Job):
            self._edit(job)

    def action_remove(self) -> None:
        subject = self.list.current and self.list.current.value
        if isinstance(subject, jobs.Leftover):
            self._confirm_clearing(subject)
        elif isinstance(subject, jobs.Job):
            self._confirm_forgetting(subject)

    def _confirm_forgetting(self, job: jobs.Job) -> None:
        def forget(*first: Callable[[], Any]) -> None:
            earlier = [other for other in jobs.list_jobs() if _replaces(job, other)]
            for step in (*first, job.forget, *(other.forget for other in earlier)):
                step()

        def row(text: str, *first: Callable[[], Any]) -> Choice:
            return Choice((text,), partial(self.later, "forget", partial(forget, *first), lambda _: self.reload()))

        rows = [Choice(("Keep it",), lambda: None), row("Forget it")]
        if leftover := self._leftover_of(job):
            rows.append(row(f"Forget it, and delete its finished layers ({size(leftover.size)})", leftover.clear))
        self.pick("Forget this job?", "Its record and log go. A finished model stays.", rows)


def _report_of(job: jobs.Job) -> "weightsmith.Report | None":
    with suppress(ValueError):  # another version wrote it
        if (ending := job.ending) and ending.report:
            return weightsmith.Report.model_validate(ending.report)
    return None


def _replaces(later: jobs.Job, earlier: jobs.Job) -> bool:
    """Tell whether a job resumed or repeated an earlier one, so that the list needs only the later."""
    if not (later.facts["output"] == earlier.facts["output"] != ""):
        return False
    is_later = later.facts["started"] > earlier.facts["started"]
    return is_later and not earlier.is_alive and (earlier.state != "done" or later.state == "done")


def _shortened(name: str) -> str:
    """Shorten a name in its middle, since names often differ only at their ends."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for limit, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= limit:
            return f"{int(seconds // limit)} {unit} ago"
    return "just now"
