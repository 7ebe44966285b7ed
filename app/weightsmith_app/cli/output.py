"""Prints for the commands. Results go to stdout; progress, warnings and errors go to stderr."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich.console import Console

import weightsmith
from weightsmith import Event, Notice, frontend
from weightsmith.frontend import Ended, Listener, Stage
from weightsmith.jobs import Job
from weightsmith.wording import printable

from .. import scoreboard
from ..drawing import joined, lines, plain, table_rows
from ..summaries import Rows, as_table, next_step, report_rows
from ..tracker import Tracker

_PLAIN_LINES_PER_STAGE = 10
_errors = Console(stderr=True, highlight=False, soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_text(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file)


def print_rows(rows: Rows) -> None:
    console = Console()
    if console.is_terminal:
        console.print(as_table(rows))
    else:  # a pipe has no width to wrap paths at
        width = max(len(label) for label, _ in rows)
        print_text("\n".join(f"{label:{width}}  {value}" for label, value in rows))


def print_notice(notice: Notice) -> None:
    _errors.print(joined(("warning: ", "yellow") if notice.warning else ("note: ", "dim"), notice.text))


def print_error(message: str) -> None:
    for line in message.splitlines():
        _errors.print(joined(("error: ", "bold red"), line))


def print_report(report: weightsmith.Report, *, as_json: bool = False) -> None:
    if as_json:
        print_json(report.model_dump())
        return
    print_rows(report_rows(report))
    if report.command:
        print_text(f"\n{next_step(report)}\n  {report.command}")


def print_comparison(rows: Sequence[frontend.Measured], *, as_json: bool = False) -> None:
    if as_json:
        print_json({"formats": [row.as_json() for row in rows]})
        return
    table = table_rows([scoreboard.HEADING, *scoreboard.cells_of(rows)], scoreboard.RIGHT)
    legend = f"Lower is closer to the source, and left is smaller. {scoreboard.scored_on(rows)}"
    Console(highlight=False, soft_wrap=True).print(lines([*table, "", scoreboard.plot(rows, 50, 8), "", legend]))
    for row in (row for row in rows if row.quality.warning):
        print_text(f"Warning, {row.format}: {row.quality.warning}")


def print_outcome(job: Job, ended: Ended, *, as_json: bool = False) -> int:
    if job.formats and ended.state == "done":
        print_comparison(job.comparison(), as_json=as_json)
        return 0
    return print_ending(ended, as_json=as_json)


def print_ending(ended: Ended, *, as_json: bool = False) -> int:
    if ended.report:
        print_report(weightsmith.Report.model_validate(ended.report), as_json=as_json)
    elif ended.state == "failed":
        print_error(ended.message)
    else:
        _errors.print(plain(ended.message))
    return ended.exit_code


@contextmanager
def progress_display() -> Iterator[Listener]:
    """Yield a listener that shows a job's events: as bars on a terminal, and as occasional lines elsewhere."""
    from rich.progress import BarColumn, TaskID, TextColumn
    from rich.progress import Progress as Bars

    tracker = Tracker()
    tasks: dict[Stage, TaskID] = {}
    printed: set[tuple[Stage, int]] = set()
    columns = (TextColumn("{task.description:8}"), BarColumn(28), TextColumn("{task.fields[status]}", markup=False))
    bars = Bars(*columns, console=_errors, refresh_per_second=4, redirect_stdout=False)

    def show(event: Event) -> None:
        if isinstance(event, Notice):
            print_notice(event)
        if not (state := tracker.add(event)):
            return
        if _errors.is_terminal:
            if state.last.stage not in tasks:
                tasks[state.last.stage] = bars.add_task(state.title, total=1, status="")
            speed = f", {tracker.batch.tokens_per_second:,.0f} tokens/s" if tracker.batch else ""
            bars.update(tasks[state.last.stage], completed=state.fraction, status=printable(state.status + speed))
        elif (mark := (state.last.stage, int(state.fraction * _PLAIN_LINES_PER_STAGE))) not in printed:
            printed.add(mark)
            _errors.print(plain(f"{state.title:8} {state.fraction:4.0%}  {state.status}"))

    if _errors.is_terminal:
        with bars:
            yield show
    else:
        yield show
