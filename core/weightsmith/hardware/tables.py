"""Loads the TOML tables of facts that go out of date, and applies the user's overrides to them."""

import json
import os
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from ..errors import Refused, nearest
from ..wording import listed

Row = TypeVar("Row")
STRICT = ConfigDict(extra="forbid")
_SECTIONS = ("gpus", "runtimes", "limits", "classes", "formats", "sources")
_SEE_DOCS = "Correct it as docs/serving.md shows, or move the file away."


def overrides_path() -> Path | None:
    if named := os.environ.get("WEIGHTSMITH_TABLES"):
        return Path(named).expanduser()
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "weightsmith" / "tables.toml"
    return usual if usual.exists() else None


def table(builtin: Path, section: str, row: type[Row]) -> dict[str, Row]:
    rows: dict[str, Row] = _table(builtin, section, row, overrides_path())  # type: ignore[arg-type]
    return rows


@cache
def _table(builtin: Path, section: str, row: Any, overrides: Path | None) -> Any:
    own = _read(builtin)[section]
    rows = _laid_over(own, _read(overrides).get(section, {}) if overrides else {})
    if isinstance(rows, dict):
        rows = dict.fromkeys(own) | rows  # a whole row cannot be taken away, since others name it
        rows = {name: {"name": name} | values if isinstance(values, dict) else values for name, values in rows.items()}
    try:
        return TypeAdapter(dict[str, row]).validate_python(rows)
    except ValidationError as error:
        detail = error.errors()[0]
        place = ".".join(map(str, (section, *detail["loc"])))
        raise Refused(f"{overrides or builtin}: {place}: {detail['msg']}.", _SEE_DOCS) from None


@cache
def _read(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        sections = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.", "Check WEIGHTSMITH_TABLES.") from error
    except (ValueError, RecursionError) as error:
        raise Refused(f"{path} is not valid TOML: {error}.", _SEE_DOCS) from error
    for name in sections.keys() - _SECTIONS:
        fix = f"Did you mean '{close}'?" if (close := nearest(name, _SECTIONS)) else f"Use {listed(_SECTIONS)}."
        raise Refused(f"{path} has an unknown section '{name}'.", fix)
    return sections


def _laid_over(below: Any, above: Any) -> Any:
    """Merges `above` into `below` key by key, in any letter case. A value of `false` removes a whole entry."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    merged, spellings = dict(below), {key.lower(): key for key in below}
    for given, value in above.items():
        key = spellings.get(given.lower(), given)
        if value is False and isinstance(below.get(key), dict):
            del merged[key]
        else:
            merged[key] = _laid_over(below.get(key), value)
    return merged
