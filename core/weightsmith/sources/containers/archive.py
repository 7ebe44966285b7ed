"""A tar archive, plain or gzip, read in place. No member is ever written anywhere."""

import shlex
import tarfile
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, cast

from ...errors import Refused
from ..pickle.index import parsing
from ..repository import Repository
from ..streams import window
from .inflating import Inflated
from .place import GZIP_MAGIC, Place

MOST_MEMBERS, _DEEPEST, _LONGEST_HEADER = 500_000, 16, 2**14
_KIND = "tar archive"


class _Folder:
    def __init__(self, whole: Callable[[], IO[bytes]]) -> None:
        self._whole = whole
        self._starts: dict[str, int] = {}
        self._inner: dict[str, _Folder] = {}
        self.files: dict[str, int] = {}
        self.folders: list[str] = []

    def add(self, path: tuple[str, ...], start: int, size: int) -> None:
        name = path[0]
        if len(path) == 1:
            self._starts[name], self.files[name] = start, size
            return
        if name not in self._inner:
            self._inner[name] = _Folder(self._whole)
            self.folders.append(name)
        self._inner[name].add(path[1:], start, size)

    def stream(self, file: str) -> IO[bytes]:
        return window(self._whole(), self._starts[file], self.files[file])

    def inside(self, folder: str) -> "_Folder":
        return self._inner[folder]


class _HeadersOnly:
    """A stream that refuses long reads. tarfile would otherwise read as many bytes as an extended header claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER:
            raise ValueError("a member's header is too long")
        return self._stream.read(count)


def open_archive(repository: Repository, file: str, name: str) -> Place:
    with parsing(name, _KIND):
        with repository.stream(file) as stream:
            is_gzip = stream.read(2) == GZIP_MAGIC
        if not is_gzip:
            return Place(_index(partial(repository.stream, file), name), name)
        if (path := repository.local_path(file)) is None:
            command = shlex.join(["hf", "download", repository.name, file, "--local-dir", "."])
            cause = f"{name} is compressed, so even a plan has to read all of it."
            raise Refused(cause, f"Download it ({command}), and give that file.")
        return Place(_index_gzip(path, name, (path.stat().st_size, path.stat().st_mtime_ns)), name)


@lru_cache(maxsize=1)  # a wizard opens its model again and again
def _index_gzip(path: Path, name: str, version: object) -> _Folder:
    inflated = Inflated(path)
    root = _index(inflated.open, name)
    inflated.check_the_rest()
    return root


def _index(whole: Callable[[], IO[bytes]], name: str) -> _Folder:
    root, fix = _Folder(whole), "Get the model from a source that you trust."
    with whole() as stream, tarfile.open(fileobj=cast(IO[bytes], _HeadersOnly(stream)), mode="r:") as archive:
        for count, member in enumerate(archive):
            path = PurePosixPath(member.name)
            if count >= MOST_MEMBERS:
                raise Refused(f"{name} has more than the limit of {MOST_MEMBERS:,} members.", fix)
            if path.is_absolute() or ".." in path.parts or len(path.parts) > _DEEPEST:
                raise Refused(f"{name} has a member whose path leads outside it or too deep: {member.name}.", fix)
            if member.size < 0 or member.issparse() or not (member.isfile() or member.isdir()):
                raise Refused(f"{name} has a member that is a link or a special file: {member.name}.", fix)
            if member.isfile():
                root.add(path.parts, member.offset_data, member.size)
    return root
