"""The command `weightsmith run`."""

from __future__ import annotations

from typing import Any

import click

import weightsmith
from weightsmith.frontend import REPORT_FILE, absolute

from ... import options
from ..launch import start


@click.command()
@click.argument("recipe")
@options.destination
@options.moved_inputs
@options.device
@options.detach
@options.hub
@options.reporting
def run(
    recipe: str, output: str | None, device: str | None, as_json: bool, overwrite: bool, detach: bool, **given: Any
) -> int:
    """Convert as a recipe file says."""
    access, saved = options.take_access(given), weightsmith.load_recipe(recipe)
    data, moved = given.pop("calib"), {key: path for key, path in given.items() if path}
    if data:
        moved["calibration"] = saved.calibration.model_dump() | {"data": data}
    # An output's own recipe makes the files again in a new folder, unless the user asks to replace that output.
    is_its_own = saved.output and absolute(saved.output) in (absolute(recipe), absolute(recipe).parent)
    is_its_own = is_its_own and (absolute(str(saved.output)) / REPORT_FILE).exists()
    output = output or (None if is_its_own and not overwrite else saved.output)
    changed = saved.changed(output=output, device=device or saved.device, **moved)
    return start(changed, access, overwrite=overwrite, detach=detach, as_json=as_json)
