"""The command `weightsmith attach`."""

from __future__ import annotations

import click

from weightsmith import HubAccess, jobs
from weightsmith.frontend import Ended

from ... import options
from ..output import (
    print_outcome,
    progress_display,
)
from ..session import has_terminal, run_wizard


@click.command()
@click.argument("job_id", metavar="[ID]", required=False)
@options.reporting
def attach(job_id: str | None, as_json: bool) -> int:
    """Follow a job; by default the newest running one. Ctrl+C leaves it running."""
    job = jobs.find_job(job_id)
    if has_terminal() and not as_json:
        return run_wizard(job, HubAccess())
    with progress_display() as show:
        for event in job.follow():
            show(event)
    assert isinstance(event, Ended)
    return print_outcome(job, event, as_json=as_json)
