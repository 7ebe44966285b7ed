"""The command `weightsmith push`."""

import sys

import click

import weightsmith
from weightsmith import HubAccess
from weightsmith.wording import listed, size

from ... import options
from ...summaries import labelled
from ..output import print_json, print_rows, print_text, progress_display


@click.command()
@click.argument("folder", metavar="DIR")
@click.argument("repository", metavar="REPO")
@click.option("--public", is_flag=True, help="Let everybody see it. Without this, the repository is private.")
@click.option("--dry-run", is_flag=True, help="List the files, and send nothing.")
@options.token
@options.reporting
def push(folder: str, repository: str, public: bool, dry_run: bool, token: str | None, as_json: bool) -> int:
    """Upload a checkpoint to the Hub. The same command again resumes."""
    upload = weightsmith.plan_upload(folder, repository, public=public)
    if not as_json:
        print_rows(
            [
                ("To", f"{repository} ({'public' if public else 'private'}), {size(sum(upload.files.values()))}"),
                *labelled("Files", [f"{size(count):>9}  {name}" for name, count in upload.files.items()]),
                *([("Left out", listed(upload.left_out, "and"))] if upload.left_out else []),
            ]
        )
        sys.stdout.flush()
    url = None
    if not dry_run:
        with progress_display() as show:
            url = weightsmith.push(folder, repository, public=public, access=HubAccess(token), on_event=show)
    if as_json:
        print_json(upload.as_json() | {"url": url})
    else:
        print_text(f"\nUploaded to {url}" if url else "\nNothing was sent.")
    return 0
