"""The command `weightsmith eval`."""

from typing import Any

import click

import weightsmith

from ... import options
from ...summaries import task_lines
from ..output import print_json, print_text, progress_display


@click.command("eval")
@click.argument("folder", metavar="DIR")
@click.option("--tasks", metavar="A,B,...", required=True, help="Tasks of lm-evaluation-harness, such as arc_easy.")
@click.option("--include-path", metavar="DIR", help="A folder with task files of your own.")
@click.option("--limit", metavar="N", type=int, help="Ask only the first N questions of each task.")
@options.source
@options.device
@options.hub
@options.reporting
def evaluate(
    folder: str,
    tasks: str,
    include_path: str | None,
    limit: int | None,
    device: str | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Score a checkpoint and its source on tasks, and record that."""
    access, source = options.take_access(given), options.take_source(given)
    with progress_display() as show:
        scores = weightsmith.evaluate(
            folder,
            tasks,
            include_path=include_path,
            limit=limit,
            source=source,
            device=device,
            access=access,
            on_event=show,
        )
    if as_json:
        print_json({"tasks": {name: score.model_dump() for name, score in scores.items()}})
    else:
        print_text("\n".join(task_lines(scores)))
    return 0
