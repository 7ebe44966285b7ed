"""Downloads weight files in the order of their use, while the job works on those that have arrived."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Self

from ...errors import Failed, Refused
from ...events import Listener, Progress
from ..source import StoredFile

SHARDS_HELD = 3  # where they are discarded; more only if one block needs more


class _Stopped(Exception):
    pass


def _discard(file: Path) -> None:
    """Deletes a downloaded file, but leaves its bytes to any other revision or repository that has come to share them.

    In the Hub's cache a snapshot's file links to a blob of its repository, which may link to a blob of the whole cache.
    The Hub's client keeps track of who uses those, and deletes one only with its last user.
    """
    from huggingface_hub import DeleteCacheStrategy

    blob = Path(os.path.normpath(file.parent / file.readlink())) if file.is_symlink() else None
    file.unlink(missing_ok=True)
    if blob is None or blob.parent.name != "blobs":
        return
    repository, content, nothing = blob.parent.parent, blob.resolve(), frozenset[Path]()
    if not any(other.resolve() == content for other in (repository / "snapshots").rglob("*")):
        DeleteCacheStrategy(0, frozenset([blob]), nothing, nothing, nothing, cache_dir=repository.parent).execute()


class Downloads:
    def __init__(self, needs: Mapping[int, list[StoredFile]], listen: Listener, *, discard: bool = False) -> None:
        """`needs` lists the files of each step, in order. Only files that this object downloads are ever discarded."""
        self._needs, self._listen, self._discard = dict(needs), listen, discard
        files = dict.fromkeys(file for own in needs.values() for file in own)
        self._awaited = [file for file in files if not file.is_here]
        self._total = sum(file.size for file in self._awaited)
        self._held: dict[StoredFile, Path] = {}
        self._changed = threading.Condition()
        self._asked: set[StoredFile] = set()
        self._error: BaseException | None = None
        self._is_stopped = False

    def __enter__(self) -> Self:
        if self._awaited:
            threading.Thread(target=self._download_all, daemon=True).start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            if self._discard:  # a later run could not tell these from the user's own
                self._needs.clear()
                self._drop_unneeded()

    def path(self, file: StoredFile) -> Path:
        """The file's local path, once it has arrived."""
        with self._changed:
            self._asked.add(file)
            self._changed.notify_all()
            self._changed.wait_for(lambda: file not in self._awaited or self._error or self._is_stopped)
            if file in self._awaited and isinstance(self._error, Refused):
                problem = self._error.problems[0]
                raise Failed(problem.cause, f"{problem.fix} Then run the same command again.") from self._error
            if file in self._awaited:
                raise self._error or _Stopped()
        return file.repository.local_path(file.name) or file.repository.fetch(file.name)

    def finish(self, step: int) -> None:
        with self._changed:
            self._needs.pop(step, None)
            if self._discard:
                self._drop_unneeded()
            self._changed.notify_all()

    def _drop_unneeded(self) -> None:
        for file in self._held.keys() - {file for own in self._needs.values() for file in own}:
            _discard(self._held.pop(file))

    def _may_go_on(self) -> bool:
        has_room = not self._discard or len(self._held) < SHARDS_HELD
        return has_room or self._is_stopped or not self._asked.isdisjoint(self._awaited)

    def _download_all(self) -> None:
        done, shown, downloaded = 0, -1, set[StoredFile]()

        def show(received: int) -> None:
            nonlocal shown
            if self._is_stopped:
                raise _Stopped
            count = done + min(received, file.size)
            if (thousandths := 1000 * count // self._total) > shown:
                shown = thousandths
                self._listen(Progress("download", min(count, self._total - 1), self._total, file.name))

        def receive(received: int) -> None:
            downloaded.add(file)  # nothing is received of a file whose bytes the cache had under another name
            show(received)

        try:
            for file in list(self._awaited):
                with self._changed:
                    self._changed.wait_for(self._may_go_on)
                show(0)
                path = file.repository.fetch(file.name, receive)
                if (done := done + file.size) == self._total:
                    self._listen(Progress("download", done, done))
                with self._changed:
                    self._awaited.remove(file)
                    if file in downloaded:
                        self._held[file] = path
                    if self._discard and self._is_stopped:  # it arrived just as the job ended
                        self._drop_unneeded()
                    self._changed.notify_all()
        except BaseException as error:  # raised again by whoever waits for the file
            with self._changed:
                self._error = error
                self._changed.notify_all()
