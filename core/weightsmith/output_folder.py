"""The output folder on disk: which of its files are ours, where a job works beside it, and how new files move in.

weightsmith deletes or replaces only what it wrote itself. A folder that exists is never swapped for another, so it
keeps its permissions, its owner and the user's own files, and may be a mount point.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from .errors import Problem, Refused
from .files import json_bytes, sync, write_atomically
from .recipe_file import RECIPE_FILE
from .report import REPORT_FILE, Report
from .wording import listed

# The names within a staging folder.
STAGED = "checkpoint"  # the new files
RESUME_FILE = "bookmark"
LOCK = "lock"
PUBLISHED = "published"  # says that the new files are complete, and of which job
_MOVING = "moving"  # says that they are on their way into an existing folder, and lists the old files still to remove
_REPLACED = "replaced"  # an earlier output, where a job of recipe version 1 had moved it aside
_STAGING_NAMES = (STAGED, RESUME_FILE, LOCK, PUBLISHED, _MOVING, _REPLACED)
ELSEWHERE = "Choose another folder with -o."


def staging_folder(output: Path) -> Path:
    """The hidden folder in which a job works: beside the output, or inside it where files could not be moved across."""
    beside = output.with_name(f".{output.name}.partial")
    inside = output / beside.name
    if beside.exists() or not output.is_dir():
        return beside
    return inside if inside.exists() or _is_mount_point(output) or not os.access(output.parent, os.W_OK) else beside


def _is_mount_point(folder: Path) -> bool:
    """`Path.is_mount` misses a bind mount from the same disk, which is what `docker run -v` often makes."""
    import psutil

    return folder.is_mount() or str(folder) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}


def was_just_published(output: Path) -> bool:
    """Whether a job had completed this output, and died while it moved the files in or tidied up."""
    staging = staging_folder(output)
    is_moved = (staging / _MOVING).exists() or not (staging / STAGED).exists()
    return (staging / PUBLISHED).is_file() and is_moved and output.is_dir()


def digest_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def replacement_problems(output: Path, new_files: Collection[str], *, overwrite: bool) -> Iterator[Problem]:
    """Why the files named in `new_files` may not go into this folder."""
    staging = staging_folder(output)
    if staging.is_symlink() or staging.is_file() or not all(map(_is_of_staging, _entries(staging))):
        yield Problem(f"{staging} is in the way, and holds files that are not weightsmith's.", "Move it away.")
    ignored = (staging.name, "lost+found", f"{output.name}.broken")
    if not (present := [name for name in _entries(output) if not name.startswith(ignored)]):
        return
    if (report := _report_in(output)) is None:
        cause = f"{output} already exists, and holds {listed(present, 'and', most=3)}, which weightsmith did not write."
        yield Problem(cause, "Choose a new or empty folder with -o; --overwrite replaces only an earlier output.")
    elif not overwrite:
        yield Problem(f"The output {output} already exists.", "Choose another folder with -o, or add --overwrite.")
    else:
        own = _own_files(output, report)
        edited = [name for name in own if was_edited(output, name, report)]
        in_the_way = [name for name in new_files if name not in own and _is_taken(output, name)]
        if theirs := [*edited, *in_the_way]:
            cause = f"--overwrite would lose {listed(theirs, 'and', most=3)} in {output}, which you changed or added."
            yield Problem(cause, "Move that away first, or choose another folder with -o.")


def was_edited(output: Path, name: str, report: Report) -> bool:
    """Whether a file that we wrote has changed since. Weights that differ count as damaged, not as edited."""
    if name not in report.files or name.endswith(".safetensors"):
        return False
    if name in report.digests:
        return digest_of(output / name) != report.digests[name]
    return (output / name).stat().st_size != report.files[name]


def damaged_files(folder: Path, report: Report) -> list[str]:
    """The report's files that are gone, and the weights that have another size. The card may have been deleted."""

    def is_whole(path: Path, size: int) -> bool:
        return path.is_file() and (path.suffix != ".safetensors" or path.stat().st_size == size)

    return [name for name, size in report.files.items() if name != "README.md" and not is_whole(folder / name, size)]


def publish(output: Path, staging: Path) -> None:
    """Make the staged files the output: by one rename where the folder is new, and otherwise file by file."""
    if not output.exists():
        (staging / STAGED).rename(output)
        sync(output.parent)
        return
    old = _own_files(output, report) if (report := _report_in(output)) else []
    for name in (name for name in old if (staging / STAGED / name).is_file()):
        shutil.copymode(output / name, staging / STAGED / name)
    write_atomically(staging / _MOVING, json_bytes(old))
    sync(staging)
    finish_publishing(output, staging)


def finish_publishing(output: Path, staging: Path) -> None:
    """Complete a move that was begun, so that the output is one whole checkpoint. It may be called again at any time.

    config.json leaves first and arrives last, so no runtime loads the folder in between.
    """
    staged, moving, replaced = staging / STAGED, staging / _MOVING, staging / _REPLACED
    if replaced.exists() and staged.exists() and not _entries(output):
        replaced.rename(output)
    if not moving.exists():
        return
    output.mkdir(exist_ok=True)
    for name in sorted(set(json.loads(moving.read_bytes())) & set(_files_in(output)), key=_is_config, reverse=True):
        (output / name).unlink()
        for folder in Path(name).parents[:-1]:
            with suppress(OSError):  # it still holds something
                (output / folder).rmdir()
    sync(output)
    write_atomically(moving, json_bytes([]))
    sync(staging)
    for name in sorted(_files_in(staged), key=_is_config):
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged / name, output / name)
    sync(output)
    shutil.rmtree(staged, ignore_errors=True)
    moving.unlink()


def remove_staging(output: Path, staging: Path) -> None:
    """Delete a job's unfinished work, without losing an output that it was in the middle of replacing."""
    finish_publishing(output, staging)
    if (staging / _REPLACED).exists() and (staging / STAGED).exists():
        cause = f"{staging / _REPLACED} is an earlier output, which its job never replaced."
        raise Refused(cause, "Move or delete that folder first.")
    shutil.rmtree(staging / _REPLACED, ignore_errors=True)
    shutil.rmtree(staging)


def _is_of_staging(name: str) -> bool:
    return name.removeprefix(".").removesuffix(".draft") in _STAGING_NAMES or name.startswith(".nfs")


def _is_config(name: str) -> bool:
    return Path(name).name == "config.json"


def _is_taken(output: Path, name: str) -> bool:
    """A link on the way would lead the new file out of the output."""
    folders = (output / folder for folder in Path(name).parents[:-1])
    return os.path.lexists(output / name) or any(folder.is_symlink() or folder.is_file() for folder in folders)


def _entries(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []


def _files_in(folder: Path) -> list[str]:
    """All files below a folder, by their relative paths. Links to folders are not followed."""
    return [str(Path(root, name).relative_to(folder)) for root, _, names in os.walk(folder) for name in names]


def _report_in(output: Path) -> Report | None:
    with suppress(Refused):
        return Report.load(output)
    return None


def _own_files(output: Path, report: Report) -> list[str]:
    own = {*report.files, RECIPE_FILE, REPORT_FILE}
    return [name for name in _files_in(output) if name in own and (output / name).exists()]
