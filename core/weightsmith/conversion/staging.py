"""The hidden folder in which an output grows. It lets a job resume, and becomes the output only when complete."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Self

from .. import output_folder
from ..compute.activations import OffloadPolicy
from ..compute.snapshots import Snapshots
from ..errors import Failed, Refused
from ..events import Listener, Notice
from ..files import sync, try_lock, write_atomically
from ..output_folder import LOCK, PUBLISHED, RESUME_FILE, STAGED, staging_folder, was_just_published
from ..planning.output.unfinished import differs, other_work_problem, unfinished_work
from ..targets.layout import Layout
from .identity import Identity
from .resume import ResumeFile, ResumeState

_SNAPSHOTS = ".snapshots"


class Staging:
    """A job's staging folder, which it holds a lock on from entering to leaving."""

    def __init__(self, output: Path, identity: Identity, *, overwrite: bool = False) -> None:
        self._output, self._identity, self._overwrite = output, identity, overwrite
        self.root = staging_folder(output)
        self.folder = self.root / STAGED
        self.resume_file = ResumeFile(self.root / RESUME_FILE, self.folder, identity)
        self.snapshots = Snapshots(self.folder / _SNAPSHOTS)
        self._is_over = False

    def __enter__(self) -> Self:
        # The work is as private as the folder that it is for.
        self.root.mkdir(self._output.stat().st_mode & 0o777 if self._output.exists() else 0o777, True, exist_ok=True)
        with suppress(FileNotFoundError):  # a job that has just ended takes its lock file with it
            lock = try_lock(self.root / LOCK)
            if lock and os.path.samestat(os.fstat(lock.fileno()), (self.root / LOCK).stat()):
                self._lock = lock
                return self
        cause = f"Another job is writing {self._output}."
        raise Refused(cause, "Wait for it (see 'weightsmith jobs'), or choose another folder with -o.")

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            can_resume = self.resume_file.path.exists() and self.folder.exists()
            if self._is_over or not (can_resume or was_just_published(self._output)):
                with suppress(OSError, Refused):
                    output_folder.remove_staging(self._output, self.root)
        finally:
            self._lock.close()

    def was_finished(self, files: Collection[str]) -> bool:
        """Whether this very job had completed its output when it died. If not, checks that `files` may be written."""
        output_folder.finish_publishing(self._output, self.root)
        self._is_over = was_just_published(self._output) and self._identity.matches((self.root / PUBLISHED).read_text())
        if not self._is_over:
            if problems := list(output_folder.replacement_problems(self._output, files, overwrite=self._overwrite)):
                raise Refused.because(problems)
            (self.root / PUBLISHED).unlink(missing_ok=True)
        return self._is_over

    def resume(self, offload: OffloadPolicy, listen: Listener, *, may_discard: bool) -> ResumeState:
        """Where the same job stopped, or else the start. Another job's layers go only if the caller allows that."""
        if self.folder.exists() and (state := self.resume_file.load(offload)):
            return state
        work = unfinished_work(self._output)
        is_another_jobs = work is not None and not self._identity.matches(str(work.get("fingerprint")))
        if is_another_jobs and not may_discard:
            problem = other_work_problem(self._output, self._identity.settings)
            problem = problem or differs(self._output, "its recipe, its source or its libraries")
            raise Refused.because([problem])
        if self.resume_file.path.exists():
            listen(
                Notice(f"Starting afresh: the unfinished work is {'of another job' if is_another_jobs else 'damaged'}.")
            )
        self.resume_file.path.unlink(missing_ok=True)
        sync(self.root)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        return ResumeState()

    def holds(self, layout: Layout) -> bool:
        """Whether the staged weight files have this layout's tensors at its offsets."""
        with suppress(FileNotFoundError):
            for name, file in layout.files.items():
                with (self.folder / name).open("rb") as stream:
                    if stream.read(len(file.header)) != file.header:
                        return False
            return True
        return False

    @property
    def scratch(self) -> Path:
        """A folder for other processes' temporary files, which goes with the snapshots."""
        (self.folder / _SNAPSHOTS).mkdir(exist_ok=True)
        return self.folder / _SNAPSHOTS

    def drop_snapshots(self) -> None:
        shutil.rmtree(self.folder / _SNAPSHOTS, ignore_errors=True)

    def publish(self, files: Collection[str]) -> None:
        """Put the finished files in place. The folder is checked again, since the user may have added to it."""
        for problem in output_folder.replacement_problems(self._output, files, overwrite=self._overwrite):
            raise Failed(problem.cause, "Move that away, and run the same command again: the finished layers are kept.")
        sync(*self.folder.rglob("*"), self.folder)
        write_atomically(self.root / PUBLISHED, self._identity.fingerprint.encode())
        output_folder.publish(self._output, self.root)
        self._is_over = True

    def set_aside(self, ending: str) -> Path:
        """Keeps a broken or rejected result where it can be looked at, under a name that nobody would serve."""
        names = (f"{self._output.name}.{ending}{number or ''}" for number in count())
        shutil.copymode(self.root, self.folder)
        return self.folder.rename(next(path for path in map(self.root.with_name, names) if not path.exists()))
