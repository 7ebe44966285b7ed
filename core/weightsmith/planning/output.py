"""Where the output goes, and whether it can."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from ..errors import Problem
from ..files import absolute
from ..recipe import Recipe
from ..sources.model import Model
from ..wording import size


def staging_folder(output: Path) -> Path:
    """Beside the output, so that finishing is a rename within one volume."""
    return output.with_name(f".{output.name}.partial")


def default_output(recipe: Recipe) -> Path:
    """A name under the current folder that is not taken."""
    name = re.sub(r"[^\w.-]+", "-", absolute(recipe.model).name) + f"-{recipe.format}"
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(path for path in map(absolute, names) if not path.exists())


def output_problems(output: Path, recipe: Recipe, model: Model, needed: int, *, overwrite: bool) -> Iterator[Problem]:
    elsewhere = "Choose another folder with -o."
    config = model.repository.local_path("config.json")
    inputs = {
        "the source model": config and (config.parent.parent if model.outer else config.parent),
        "the tokenizer": recipe.tokenizer and absolute(recipe.tokenizer),
        "the calibration data": absolute(recipe.calibration.data)
        if absolute(recipe.calibration.data).exists()
        else None,
        "the current folder": Path.cwd(),
        "your home folder": Path.home(),
    }
    parent = _existing(output.parent)
    if held := next((what for what, path in inputs.items() if path and path.resolve().is_relative_to(output)), None):
        yield Problem(f"The output {output} would replace {held}.", elsewhere)
    elif output.exists() and not output.is_dir():
        yield Problem(f"The output {output} is a file.", elsewhere)
    elif output.is_mount():
        yield Problem(f"The output {output} is a mount point, which cannot be replaced.", "Choose a folder inside it.")
    elif output.exists() and any(output.iterdir()) and not overwrite:
        yield Problem(f"The output {output} already exists.", "Choose another folder with -o, or add --overwrite.")
    elif not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        yield Problem(f"Cannot create {output}: {parent} is not a folder that you may write to.", elsewhere)
    else:
        staged = sum(file.stat().st_blocks * 512 for file in staging_folder(output).rglob("*.safetensors"))
        if config and model.download_size:
            shared = config.stat().st_dev == parent.stat().st_dev
            needed += model.download_size * shared
            if not shared and model.download_size > (free := shutil.disk_usage(config).free):
                cause = f"The download needs {size(model.download_size)}, and the cache has {size(free)} free."
                yield Problem(cause, "Free some space, or move the cache with --cache-dir.")
        if needed - staged > (free := shutil.disk_usage(parent).free):
            cause = f"The job needs {size(needed - staged)} on the disk of {parent}, which has {size(free)} free."
            yield Problem(cause, "Free some space, or choose a folder on another disk with -o.")


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
