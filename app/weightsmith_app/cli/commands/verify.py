"""The command `weightsmith verify`."""

from typing import Any

import click

import weightsmith

from ... import options
from ..output import print_report, progress_display


@click.command()
@click.argument("folder", metavar="DIR")
@options.scoring_text
@options.limit_on_loss
@options.source
@options.device
@options.hub
@options.reporting
def verify(folder: str, text: str | None, device: str | None, as_json: bool, **given: Any) -> int:
    """Measure a checkpoint against its source."""
    access, source = options.take_access(given), options.take_source(given)
    with progress_display() as show:
        report = weightsmith.verify(folder, text, source=source, device=device, access=access, on_event=show, **given)
    print_report(report, as_json=as_json)
    return 0
