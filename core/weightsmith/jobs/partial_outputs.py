"""Finds the partial outputs that stopped jobs left on the disk."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import Refused
from ..files import try_lock
from .records import is_held, list_jobs

PARTIAL_PATTERN = ".?*.partial"


@dataclass(frozen=True)
class Leftover:
    """The hidden folder of an output that no job is writing. The same recipe would resume from it."""

    output: Path
    folder: Path
    size: int

    def clear(self) -> None:
        from ..output_folder import remove_staging

        try:
            if self.output in _outputs_in_work() or (lock := try_lock(self.folder / "lock")) is None:
                raise Refused(f"A job is writing {self.output} again.", "Cancel it first.")
            with lock:
                remove_staging(self.output, self.folder)
        except OSError as error:
            raise Refused(f"Cannot remove {self.folder}: {error.strerror}.", "Check its permissions.") from error


def leftovers() -> list[Leftover]:
    """Lists the partial outputs of the recorded jobs, and any in the current folder."""
    from ..output_folder import staging_folder

    recorded = (Path(job.facts["output"]) for job in list_jobs())
    nearby = (path.with_name(path.stem[1:]) for path in Path.cwd().glob(PARTIAL_PATTERN))
    found = []
    for output in sorted({output for output in (*recorded, *nearby) if output.name} - _outputs_in_work()):
        folder = staging_folder(output)
        with suppress(OSError):
            if (folder / "lock").is_file() and not folder.is_symlink() and not is_held(folder / "lock"):
                found.append(Leftover(output, folder, sum(file.lstat().st_blocks * 512 for file in folder.rglob("*"))))
    return found


def _outputs_in_work() -> set[Path]:
    """The outputs of the jobs that are running.

    Their locks are not enough to tell: a job that resumes takes its lock only after planning and loading its libraries.
    """
    return {Path(job.facts["output"]) for job in list_jobs() if job.is_alive}
