"""Turns a recipe into the equivalent `weightsmith convert` command."""

import os
import shlex
from collections.abc import Iterator

from weightsmith import Calibration, HubAccess, Recipe
from weightsmith.frontend import RECIPE_FILE, absolute

_NOT_OPTIONS = (
    *("version", "model", "calibration", "verify"),
    *("made_with", "checksums", "sha256", "layer_formats", "smaller_batches"),
)
_CALIBRATION_FLAGS = {"data": "--calib", "seed": "--seed"}


def equivalent_command(recipe: Recipe, access: HubAccess | None = None, *, overwrite: bool = False) -> str:
    """Return the shell command that does what the recipe says. A Hub token is never included."""
    words = ["weightsmith", "convert", f"./{recipe.model}" if recipe.model.startswith("-") else recipe.model]
    for key in _asked(recipe):
        words += _option("-o" if key == "output" else "--" + key.replace("_", "-"), getattr(recipe, key))
    is_our_output = os.access(absolute(recipe.model) / RECIPE_FILE, os.F_OK)
    if is_our_output and "format" in recipe.model_fields_set and not recipe.asked("format"):
        words += ["--format", recipe.format]  # without it, such a source keeps the format that it has
    for key in _asked(recipe.calibration):
        flag = _CALIBRATION_FLAGS.get(key, "--calib-" + key.replace("_", "-"))
        words += _option(flag, getattr(recipe.calibration, key))
    access = access or HubAccess()
    others = {
        "--no-verify": not recipe.verify,
        "--overwrite": overwrite,
        "--cache-dir": access.cache_dir,
        "--offline": access.offline,
        "--trust-remote-code": access.trust_remote_code,
    }
    return shlex.join(words + [word for flag, value in others.items() if value for word in _option(flag, value)])


def _asked(settings: Recipe | Calibration) -> Iterator[str]:
    return (key for key in type(settings).model_fields if key not in _NOT_OPTIONS and settings.asked(key))


def _option(flag: str, value: object) -> list[str]:
    if value is True:
        return [flag]
    return [word for item in (value if isinstance(value, tuple) else (value,)) for word in (flag, str(item))]
