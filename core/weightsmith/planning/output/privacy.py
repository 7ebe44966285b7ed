"""What is taken out of the files that go into an output, so that it can be published as it is."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...local_inputs import CHECKSUM_LENGTH, alias_for
from ...recipe import INPUTS, Recipe

# Trainers and tokenizers note in these keys where they were loaded from. Nothing reads them back.
_ORIGIN_KEY = re.compile(r"(name_or_path|_file|_dir)$")
_LOCAL_PATH = re.compile(r"/|~|\.\.?[/\\]|[A-Za-z]:[/\\]|[^/]*/[^/]*/")


class PrivateNote(str):
    """A note that names the user's files. It is shown to the user, and left out of the output's report."""


def without_origins(value: Any) -> Any:
    """A JSON value without the keys that record a local path."""
    if not isinstance(value, Mapping):
        return value
    return {
        key: without_origins(item)
        for key, item in value.items()
        if not (isinstance(item, str) and _ORIGIN_KEY.search(key) and _LOCAL_PATH.match(item))
    }


def aliases(recipe: Recipe) -> dict[str, str]:
    """The public name of each local input of a planned recipe, by its path. A plan has no checksums yet, so zeros."""
    checksums = {getattr(recipe, key): recipe.checksums.get(key) for key in INPUTS}
    checksums[recipe.calibration.data] = recipe.calibration.sha256
    local = {path: checksum for path, checksum in checksums.items() if path and Path(path).is_absolute()}
    return {path: alias_for(checksum or "0" * CHECKSUM_LENGTH) for path, checksum in local.items()}


def public_recipe(recipe: Recipe) -> Recipe:
    """The recipe as an output holds it: local inputs go by their checksums, and it names no output folder."""
    names = aliases(recipe)
    return recipe.with_inputs(lambda name: names.get(name, name)).changed(output=None, checksums={})


def public_text(text: str, recipe: Recipe) -> str:
    names = aliases(recipe) | ({recipe.output: "."} if recipe.output else {})
    for path in sorted(names, key=len, reverse=True):
        text = text.replace(path, names[path])
    return text
