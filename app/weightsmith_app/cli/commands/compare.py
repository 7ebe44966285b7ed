"""The command `weightsmith compare`."""

from __future__ import annotations

from typing import Any

import click

import weightsmith
from weightsmith import Refused, frontend
from weightsmith.frontend import absolute

from ... import options
from ...command_line import equivalent_command
from ..launch import save
from ..output import (
    print_comparison,
    print_text,
    progress_display,
)


@click.command()
@click.argument("model")
@click.option("--formats", metavar="A,B,...", required=True, help="The formats to measure, such as fp8,int4_awq.")
@options.scoring_text
@options.recipe
@options.hub
@options.reporting
def compare(formats: str, text: str | None, as_json: bool, save_recipe: str | None, **given: Any) -> int:
    """Measure several formats in one pass, writing no weights. --save-recipe saves a recipe for each."""

    if given["format"]:
        raise Refused("compare takes --formats, and no --format.", f"Add {given['format']} to --formats.")
    access, recipe = options.take_access(given), options.recipe_from(given)
    with progress_display() as show:
        found = weightsmith.compare(recipe, formats.replace(",", " ").split(), text, access=access, on_event=show)
    rows = [frontend.Measured.of(row.plan, row.quality) for row in found]
    print_comparison(rows, as_json=as_json)
    if not as_json:
        command = equivalent_command(recipe, access)
        print_text(f"\nTo convert to one of them:\n  {command} --format NAME")
    for row in rows if save_recipe else ():
        path = absolute(save_recipe or "")
        save(row.recipe, str(path.with_name(f"{path.stem}-{row.format}{path.suffix or '.yaml'}")))
    return 0
