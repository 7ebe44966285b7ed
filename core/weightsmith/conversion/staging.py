"""The hidden folder in which an output grows. It lets a job resume, and becomes the output only when complete."""

import json
import os
import shutil
import time
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import Refused
from ..files import try_lock
from ..planning.output import staging_folder

# A bookmark costs at most a twentieth of the job's time.
_SECONDS_BETWEEN_BOOKMARKS, _BOOKMARK_SHARE = 2.0, 20


@dataclass(frozen=True)
class Bookmark:
    """The first block that is not safely on disk, and the hidden states that go into it."""

    block: int = 0
    hidden: Tensor | None = None
    starved_experts: dict[str, list[int]] = field(default_factory=dict)  # so far, by layer


class Staging:
    def __init__(self, output: Path, fingerprint: str) -> None:
        self._output, self._fingerprint = output, fingerprint
        self._root = staging_folder(output)
        self._bookmark = self._root / "bookmark"
        self._next_bookmark_at = time.monotonic() + _SECONDS_BETWEEN_BOOKMARKS
        self.folder = self._root / "checkpoint"

    def __enter__(self) -> Self:
        self._root.mkdir(parents=True, exist_ok=True)
        if (lock := try_lock(self._root / "lock")) is None:
            cause = f"Another job is writing {self._output}."
            raise Refused(cause, "Wait for it (see 'weightsmith jobs'), or choose another folder with -o.")
        self._lock = lock
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not (self._bookmark.exists() and self.folder.exists()):  # nothing to resume from
            shutil.rmtree(self._root, ignore_errors=True)
        self._lock.close()

    def resume(self) -> Bookmark:
        """Where the same job stopped; or, having cleared whatever another one left, the start."""
        if self._bookmark.exists() and self.folder.exists():
            with safe_open(self._bookmark, framework="pt", backend="pread") as saved:
                if (facts := saved.metadata())["fingerprint"] == self._fingerprint:
                    hidden = saved.get_tensor("hidden") if saved.keys() else None
                    return Bookmark(int(facts["block"]), hidden, json.loads(facts["starved_experts"]))
        self._bookmark.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        return Bookmark()

    @property
    def bookmark_due(self) -> bool:
        return time.monotonic() >= self._next_bookmark_at

    def save(self, bookmark: Bookmark) -> None:
        """The weights reach the disk before the bookmark that vouches for them."""
        started, draft = time.monotonic(), self._bookmark.with_suffix(".draft")
        facts = {"fingerprint": self._fingerprint, "block": str(bookmark.block)}
        facts["starved_experts"] = json.dumps(bookmark.starved_experts)
        save_file({} if bookmark.hidden is None else {"hidden": bookmark.hidden}, draft, facts)
        _sync(*self.folder.rglob("*"), draft)
        draft.replace(self._bookmark)
        now = time.monotonic()
        self._next_bookmark_at = now + max(_SECONDS_BETWEEN_BOOKMARKS, _BOOKMARK_SHARE * (now - started))

    def publish(self, *, overwrite: bool) -> None:
        """An earlier output is removed only once this one has taken its place."""
        _sync(*self.folder.rglob("*"), self.folder)
        replaced = self._root / "replaced"
        if overwrite and self._output.exists():
            shutil.rmtree(replaced, ignore_errors=True)
            self._output.rename(replaced)
        try:
            self.folder.rename(self._output)
        except BaseException:
            if replaced.exists() and not self._output.exists():
                replaced.rename(self._output)
            raise
        _sync(self._output.parent)

    def set_aside(self) -> Path:
        """Keep a broken result where it can be looked at, under a name that nobody would serve."""
        names = (f"{self._output.name}.broken{number or ''}" for number in count())
        return self.folder.rename(next(path for path in map(self._output.with_name, names) if not path.exists()))


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
