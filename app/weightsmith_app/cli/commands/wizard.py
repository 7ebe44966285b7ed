"""The command `weightsmith wizard`."""

from __future__ import annotations

from typing import Any

import click

from ... import options
from ..session import open_wizard


@click.command()
@click.argument("subject", metavar="[MODEL | RECIPE]", required=False)
@options.hub
def wizard(subject: str | None, **given: Any) -> int:
    """Choose step by step, and watch the job. The default."""
    return open_wizard(subject, options.take_access(given))
