"""A repository is a set of named files. This file has its interface, and the simplest kind: a local folder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Protocol

from .. import limits
from ..errors import Problem, Refused
from ..files import impostor, read_json_object, too_large, unreadable
from .pickle.index import ENDINGS, PickleIndex
from .safetensors_header import read_safetensors_header


@dataclass(frozen=True)
class TensorHeader:
    file: str
    dtype: str
    shape: tuple[int, ...]
    place: object = None  # equal for two names of one tensor, which a pickle can hold
    stored_name: str | None = None  # where the file has it under a wrapper's name


class Repository(Protocol):
    name: str
    commit: str | None
    files: dict[str, int]  # sizes in bytes
    folders: list[str]

    def local_path(self, file: str) -> Path | None:
        """Where the file is, if it is on this machine already."""

    def fetch(self, file: str, on_bytes: Callable[[int], None] | None = None) -> Path: ...

    def stream(self, file: str) -> IO[bytes]:
        """The file, open and seekable. Only the parts that are read get downloaded."""

    def headers(self, file: str) -> dict[str, TensorHeader]:
        """The tensors of a weight file, without reading their data."""

    def inside(self, folder: str) -> "Repository":
        """The files of a subfolder, under the same name; none, if there is no such folder."""


def matching(repository: Repository, patterns: Iterable[str]) -> list[str]:
    """Lists the files that match a pattern in any letter case, without the hidden ones of editors and macOS."""
    wanted, shown = [pattern.lower() for pattern in patterns], (f for f in repository.files if not f.startswith("."))
    return [file for file in shown if any(fnmatchcase(file.lower(), pattern) for pattern in wanted)]


def read_document(repository: Repository, file: str, limit: int = limits.JSON_BYTES) -> dict[str, Any]:
    """Reads a JSON file. One that is larger than `limit` is refused before it is downloaded."""
    if repository.files[file] > limit:
        raise too_large(f"{file} of {repository.name}", limit)
    return read_json_object(repository.fetch(file), limit)


def why_absent(repository: Repository, file: str) -> Problem | None:
    """Explains why a file that a listing shows cannot be opened, as with a broken link."""
    if isinstance(repository, Folder) and len(file) < 100 and (path := repository.path / file).is_symlink():
        fix = "Copy a folder of the Hub's cache with 'cp -rL', or download the model again."
        return Problem(f"{path} is a link to {path.readlink()}, which is not there.", fix)
    return None


def pickle_headers(stream: IO[bytes], file: str, description: str) -> dict[str, TensorHeader]:
    tensors = PickleIndex(stream, description).tensors
    return {name: TensorHeader(file, tensor.dtype, tensor.shape, (file, tensor)) for name, tensor in tensors.items()}


def stream_headers(stream: IO[bytes], file: str, size: int, description: str) -> dict[str, TensorHeader]:
    if not file.endswith(ENDINGS):
        entries = read_safetensors_header(stream, size, description)
        return {name: TensorHeader(file, entry.dtype, entry.shape) for name, entry in entries.items()}
    start = stream.read(64)
    if not start.startswith(b"PK") and (problem := impostor(description, start)):
        raise Refused.because([problem])
    stream.seek(0)
    return pickle_headers(stream, file, description)


def read_headers(path: Path) -> dict[str, TensorHeader]:
    try:
        with path.open("rb") as stream:
            return stream_headers(stream, path.name, path.stat().st_size, str(path))
    except OSError as error:
        raise unreadable(path, error) from error


class Folder:
    def __init__(self, path: Path, name: str | None = None, commit: str | None = None) -> None:
        self.path, self.name, self.commit = path, name or str(path), commit
        try:
            entries = _listing(path)
            self.files = {file.name: file.stat().st_size for file in entries if file.is_file()}
            self.folders = [entry.name for entry in entries if entry.is_dir()]
        except OSError as error:
            raise unreadable(path, error) from error

    def local_path(self, file: str) -> Path:
        return self.path / file

    def fetch(self, file: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        return self.path / file

    def stream(self, file: str) -> IO[bytes]:
        try:
            return (self.path / file).open("rb")
        except OSError as error:
            raise unreadable(self.path / file, error) from error

    def headers(self, file: str) -> dict[str, TensorHeader]:
        return read_headers(self.path / file)

    def inside(self, folder: str) -> "Folder":
        return Folder(self.path / folder, self.name, self.commit)


def _listing(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.exists() else []
