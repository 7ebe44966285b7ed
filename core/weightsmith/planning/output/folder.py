"""Where the output goes, and whether it can."""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path

from ...errors import Problem
from ...files import absolute
from ...output_folder import ELSEWHERE, replacement_problems, staging_folder, was_just_published
from ...recipe import Recipe
from ...recipe_file import RECIPE_FILE
from ...report import REPORT_FILE
from ...sources.hub.downloads import SHARDS_HELD
from ...sources.model import Model
from ...sources.repository import Repository
from ...wording import size


def staged_bytes(output: Path) -> int:
    """What an interrupted job has already written of it."""
    return sum(file.stat().st_blocks * 512 for file in staging_folder(output).rglob("*.safetensors"))


def default_output(recipe: Recipe) -> Path:
    """A free name in the current folder; or beside that folder, where it is the model's or an earlier output."""
    return next(path for path in default_outputs(recipe) if not path.exists() or was_just_published(path))


def default_outputs(recipe: Recipe) -> Iterator[Path]:
    """The names that `default_output` tries, without end."""
    model = absolute(recipe.model)
    folder = model.parent if Path.cwd().is_relative_to(model) else Path.cwd()
    folder = folder.parent if (folder / REPORT_FILE).exists() else folder
    name = re.sub(r"[^\w.-]+", "-", model.stem if model.is_file() else model.name)
    keeps_its_format = "format" not in recipe.model_fields_set and os.access(model / RECIPE_FILE, os.R_OK)
    name += f"-tp{recipe.tp}" if keeps_its_format else f"-{recipe.format}"
    return (folder / (name if number == 1 else f"{name}-{number}") for number in count(1))


def output_problems(
    output: Path, recipe: Recipe, model: Model, files: Collection[str], needed: int, *, overwrite: bool
) -> Iterator[Problem]:
    """Why these `files`, which take `needed` bytes with the job's scratch space, cannot be written to `output`."""
    sources = filter(None, (_place_of(source.repository) for source in model.sources))
    if held := next((what for what, path in _inputs(recipe, model) if path.resolve().is_relative_to(output)), None):
        yield Problem(f"The output {output} would replace {held}.", ELSEWHERE)
    elif any(output.is_relative_to(place) for place in sources):
        yield Problem(f"The output {output} is inside the source model, which is never written to.", ELSEWHERE)
    elif output.exists() and not output.is_dir():
        yield Problem(f"The output {output} is a file.", ELSEWHERE)
    elif not ((folder := nearest_existing(output)).is_dir() and os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
        yield Problem(f"Cannot create {output}: {folder} is not a folder that you may write to.", ELSEWHERE)
    elif was_just_published(output):
        return
    elif problems := list(replacement_problems(output, files, overwrite=overwrite)):
        yield from problems
    else:
        yield from _space_problems(output, recipe, model, needed)


def _inputs(recipe: Recipe, model: Model) -> Iterator[tuple[str, Path]]:
    """Every path that the job reads, with what it is. A model's files count one by one, since they may be links."""
    repositories = [("the source model", source.repository) for source in model.sources]
    for what, repository in (*repositories, ("the tokenizer", model.tokenizer_repository)):
        paths = (_place_of(repository), *map(repository.local_path, repository.files))
        yield from ((what, path) for path in paths if path)
    for what, name in (("the scales", recipe.scales), ("the calibration data", recipe.calibration.data)):
        if name and absolute(name).exists():
            yield what, absolute(name)


def _space_problems(output: Path, recipe: Recipe, model: Model, needed: int) -> Iterator[Problem]:
    parent, download = nearest_existing(output), download_space(recipe, model)
    needed -= staged_bytes(output)
    cached = (_place_of(source.repository) for source in model.sources if source.repository.commit)
    if download and (cache := next(filter(None, cached), None)):
        if cache.stat().st_dev == parent.stat().st_dev:
            needed += download
        elif download > (free := shutil.disk_usage(cache).free):
            cause = f"The download needs {size(download)}, and the cache has {size(free)} free."
            yield Problem(cause, "Free some space, move the cache with --cache-dir, or add --discard-shards.")
    if needed > (free := shutil.disk_usage(parent).free):
        cause = f"The job needs {size(needed)} on the disk of {parent}, which has {size(free)} free."
        yield Problem(cause, "Free some space, or choose a folder on another disk with -o.")


def download_space(recipe: Recipe, model: Model) -> int:
    """The most that downloads take on disk at one time."""
    sizes = sorted(file.size for file in model.stored_files if not file.is_here)
    discards = recipe.discard_shards and not any(source.open for source in model.sources)
    return sum(sizes[-SHARDS_HELD - 1 :] if discards else sizes)


def _place_of(repository: Repository) -> Path | None:
    """The folder or the one file that the user named, or the Hub's copy in the cache."""
    if repository.commit is None:
        return Path(repository.name)
    return next((path.parent for path in map(repository.local_path, repository.files) if path), None)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
