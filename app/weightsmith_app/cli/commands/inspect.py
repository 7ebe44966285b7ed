"""The command `weightsmith inspect`."""

from __future__ import annotations

from typing import Any

import click

import weightsmith
from weightsmith import Notice

from ... import options
from ...summaries import model_rows
from ..output import (
    print_json,
    print_notice,
    print_rows,
)


@click.command()
@click.argument("model")
@options.revision
@options.variant
@options.hub
@options.reporting
def inspect(model: str, revision: str | None, variant: str | None, as_json: bool, **given: Any) -> int:
    """Show what a model is, without downloading its weights."""
    found = weightsmith.inspect(model, revision=revision, variant=variant, access=options.take_access(given))
    if as_json:
        print_json(found.as_json())
    else:
        print_rows(model_rows(found))
    for problem in found.problems:
        print_notice(Notice(problem, warning=True))
    return 0
