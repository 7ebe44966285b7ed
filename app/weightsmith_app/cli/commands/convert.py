"""The command `weightsmith convert`."""

from __future__ import annotations

from typing import Any

import click

from ... import options
from ..launch import start


@click.command()
@click.argument("model")
@options.destination
@options.recipe
@options.detach
@options.hub
@options.reporting
def convert(as_json: bool, overwrite: bool, detach: bool, save_recipe: str | None, **given: Any) -> int:
    """Convert a model. The same command again resumes.

    weightsmith does GPTQ and AWQ: by default, int4_awq, w4a8_awq and nvfp4 get AWQ-style scaling and then GPTQ, and
    int8_sq gets SmoothQuant and then GPTQ. See --method.
    """
    access, recipe = options.take_access(given), options.recipe_from(given)
    return start(recipe, access, overwrite=overwrite, detach=detach, as_json=as_json, save_recipe=save_recipe)
