"""Reading text as people save it, and writing files whole or not at all."""

import fcntl
import json
import os
from pathlib import Path
from typing import IO, Any

from .errors import Refused, first_line


def absolute(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def open_text(path: Path) -> IO[str]:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark, and with any line ending."""
    with path.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    return path.open(encoding=encoding)


def unreadable(path: Path, error: OSError | UnicodeError) -> Refused:
    if isinstance(error, UnicodeError):
        return Refused(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.")
    return Refused(f"Cannot read {path}: {error.strerror or first_line(error)}.", "Check the path and its permissions.")


def read_text(path: Path) -> str:
    try:
        with open_text(path) as stream:
            return stream.read()
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        cause = f"{path} is not valid JSON: {error.msg} at line {error.lineno}."
        raise Refused(cause, "Mend it, or get the file again.") from error
    if not isinstance(value, dict):
        raise Refused(f"{path} does not hold a JSON object.", "Mend it, or get the file again.")
    return value


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """The open, locked file, or None if another process holds it. Closing it, or dying, lets go."""
    stream = path.open("a+b")
    try:
        fcntl.flock(stream, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        stream.close()
        return None
    return stream
