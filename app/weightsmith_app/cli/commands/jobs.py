"""The command `weightsmith jobs`."""

from __future__ import annotations

import time

import click

from weightsmith import jobs

from ... import options
from ..output import (
    print_json,
    print_text,
)


@click.command("jobs")
@options.reporting
def list_jobs(as_json: bool) -> int:
    """List running and past jobs."""
    found = [job.as_json() for job in jobs.list_jobs()]
    if as_json:
        print_json({"jobs": found})
        return 0
    for job in found:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["started"]))
        print_text(f"{job['id']}  {job['state']:11}  {started}  {job['output'] or 'compares ' + job['format']}")
    if not found:
        print("No jobs yet.")
    return 0
