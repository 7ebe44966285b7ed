"""Names for local inputs that give nothing away.

An output folder is meant to be published, so it calls a local model or data file `local:<checksum>`. An index in the
user's state folder leads from that name back to the path, on the machine that did the conversion.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from .errors import Refused
from .files import json_bytes, state_folder, write_atomically

CHECKSUM_LENGTH = 32
_ALIAS = re.compile(rf"local:([0-9a-f]{{{CHECKSUM_LENGTH}}})")


def alias_for(checksum: str) -> str:
    return f"local:{checksum[:CHECKSUM_LENGTH]}"


def checksum_in(name: str | None) -> str | None:
    """The checksum in an alias, or None for any other name."""
    return found[1] if (found := _ALIAS.fullmatch(name or "")) else None


def remember(alias: str, path: str) -> None:
    """Record where an input lies. Without a writable state folder, the user names the input again instead."""
    with suppress(OSError):
        _entry(alias).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_entry(alias), json_bytes(list(dict.fromkeys([path, *_known_paths(alias)]))))


def path_of(name: str) -> str:
    """The newest path of an aliased input that still exists. Any other name, and an unknown alias, stays as it is."""
    paths = _known_paths(name) if checksum_in(name) else []
    return next((path for path in paths if os.path.lexists(path)), name)


def require_found(name: str, what: str, flag: str) -> None:
    """Refuse an alias that `path_of` could not resolve."""
    if checksum_in(name):
        was = next((f"{path}, which is gone" for path in _known_paths(name)), "a local path on another machine")
        raise Refused(f"The {what} was {was} ({name}).", f"Say where it is now with {flag}.")


def _entry(alias: str) -> Path:
    return state_folder() / "inputs" / f"{checksum_in(alias)}.json"


def _known_paths(alias: str) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads(_entry(alias).read_bytes())))
    return []
