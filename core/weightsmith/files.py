"""Reads text in whatever encoding it was saved in, and writes files atomically."""

import errno
import fcntl
import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from . import limits
from .errors import Problem, Refused, first_line
from .wording import size

GET_IT_AGAIN = "Download or copy it again."
FINISH_COPYING = "Finish downloading or copying the model."
_UNPACK = "Unpack it, or save it as plain text."
# The first bytes of the files that often turn up in place of the wanted one.
_IMPOSTORS = {
    rb"\Z": ("is empty", GET_IT_AGAIN),
    rb"version https://git-lfs": ("is only a Git LFS pointer", "Install git-lfs, and run 'git lfs pull' in its clone."),
    rb"\s*<(!doctype html|html|\?xml)": ("is a web page", "Download the file itself, with 'hf download'."),
    rb"\0{32}": ("starts with nothing but zeros, as an unfinished download does", GET_IT_AGAIN),
    rb"PK\x03\x04": ("is a ZIP archive, such as a spreadsheet or a PyTorch pickle", _UNPACK),
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": ("is compressed", _UNPACK),
}
_TEXT_ENDINGS = (".json", ".jinja")


def absolute(path: str | Path) -> Path:
    """Makes a path absolute and expands `~`. A `~name` that names no user is kept as an ordinary name."""
    try:
        resolved = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        resolved.stat()
    except ValueError as error:
        raise Refused(f"{str(path)!r} cannot be a path.", "Check it for stray characters.") from error
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise unreadable(Path(path), error) from error
    return resolved


def open_text(path: Path) -> IO[str]:
    """Opens a text file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ending."""
    return as_text(path.open("rb"))


def as_text(stream: Any) -> IO[str]:
    """The text of a buffered stream of bytes, decoded as `open_text` decodes a file."""
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]))


def impostor(name: str | Path, start: bytes) -> Problem | None:
    """Recognises a wrong kind of file by its first bytes, such as a Git LFS pointer or a web page."""
    found = (words for pattern, words in _IMPOSTORS.items() if re.match(pattern, start, re.IGNORECASE))
    return next((Problem(f"{name} {what}.", fix) for what, fix in found), None)


def damaged(path: Path, cause: str, fix: str) -> Refused:
    """The refusal for a file that did not parse. If it is really another kind of file, the refusal says so."""
    with path.open("rb") as stream:
        return Refused.because([impostor(path, stream.read(64)) or Problem(cause, fix)])


def unreadable(path: Path, error: OSError | UnicodeError) -> Refused:
    if isinstance(error, UnicodeError):
        return damaged(path, f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.")
    return Refused(f"Cannot read {path}: {error.strerror or first_line(error)}.", "Check the path and its permissions.")


def too_large(name: str | Path, limit: int) -> Refused:
    return Refused(
        f"{name} is larger than {size(limit)}, the limit for such a file.", "Check that it is the right one."
    )


def read_text(path: Path, limit: int = limits.JSON_BYTES) -> str:
    try:
        with open_text(path) as stream:
            text = stream.read(limit + 1)
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error
    if len(text) > limit:
        raise too_large(path, limit)
    return text


def read_json_object(path: Path, limit: int = limits.JSON_BYTES) -> dict[str, Any]:
    fix = "Correct it, or get the file again."
    too_deep = Refused(f"{path} is nested more than {limits.NESTING} deep.", fix)
    try:
        value = json.loads(read_text(path, limit))
    except json.JSONDecodeError as error:
        raise damaged(path, f"{path} is not valid JSON: {error.msg} at line {error.lineno}.", fix) from error
    except ValueError as error:
        raise Refused(f"{path} holds a number with thousands of digits.", fix) from error
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise Refused(f"{path} does not hold a JSON object.", fix)
    level: list[Any] = [value]
    for _ in range(limits.NESTING):
        inside = (item for part in level for item in (part.values() if isinstance(part, dict) else part))
        level = [item for item in inside if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def as_plain_utf8(path: Path) -> bytes | None:
    """Re-encodes a model's text file as plain UTF-8 for transformers. None if it already is, or is not text."""
    if path.suffix not in _TEXT_ENDINGS and path.name not in ("merges.txt", "vocab.txt"):
        return None
    try:
        with open_text(path) as stream:
            is_plain = isinstance(stream, io.TextIOWrapper) and stream.encoding == "utf-8"
            return None if is_plain else stream.read().encode()
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


@contextmanager
def readable_folder(files: Mapping[str, Path]) -> Iterator[Path]:
    """Gives the folder of these files, or a temporary stand-in if one has an encoding that transformers rejects."""
    folder = next(iter(files.values())).parent
    recoded = {name: content for name, path in files.items() if (content := as_plain_utf8(path)) is not None}
    if not recoded:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name in recoded:
                Path(scratch, path.name).write_bytes(recoded[path.name])
            else:
                Path(scratch, path.name).symlink_to(path)
        yield Path(scratch)


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """Opens and locks a file, or returns None if another process holds the lock.

    The lock is released when the file is closed or the process dies.
    """
    stream = path.open("a+b")
    try:
        fcntl.flock(stream, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        stream.close()
        return None
    return stream


def state_folder() -> Path:
    """The folder of this user's job records and of the index of local inputs."""
    return absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "weightsmith"


def sync(*paths: Path) -> None:
    """Waits until these files or folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
