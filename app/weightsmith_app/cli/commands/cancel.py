"""The command `weightsmith cancel`."""

from __future__ import annotations

import click

from weightsmith import jobs

from ... import options
from ..output import (
    print_json,
)


@click.command()
@click.argument("job_id", metavar="ID")
@options.reporting
def cancel(job_id: str, as_json: bool) -> int:
    """Stop a job. Its finished layers are kept for a rerun."""
    job = jobs.find_job(job_id)
    job.cancel()
    if as_json:
        print_json(job.as_json())
    else:
        print(f"Job {job.id} is {job.state}.")
    return 0
