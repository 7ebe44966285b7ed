"""Finds a runtime's program. Runtimes pin their own torch, so it is often in another Python environment."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def find_program(name: str, *, outside: Path) -> Path | None:
    """The program on PATH, or else in an environment in one of the usual places. None within `outside` is taken."""
    found = (shutil.which(name, path=folder) for folder in (None, *(path / "bin" for path in _environments())))
    paths = (Path(path).absolute() for path in found if path)
    return next((path for path in paths if not path.resolve().is_relative_to(outside)), None)


def _environments() -> Iterator[Path]:
    home = Path.home()
    yield Path(sys.prefix)
    yield from (Path(path) for key in ("VIRTUAL_ENV", "CONDA_PREFIX") if (path := os.environ.get(key)))
    yield home / ".local"  # where pipx and uv put their tools
    for parent in (Path.cwd(), Path(sys.prefix).parent, home, home / ".virtualenvs", home / ".venvs", home / "venvs"):
        with suppress(OSError):
            yield from filter(_is_own_environment, sorted(parent.iterdir()))
    with suppress(OSError, ValueError):
        yield from map(Path, filter(None, (home / ".conda" / "environments.txt").read_text().splitlines()))


def _is_own_environment(path: Path) -> bool:
    """In a shared folder such as /tmp, anybody could have left a program of that name."""
    with suppress(OSError):
        return (path / "pyvenv.cfg").is_file() and path.stat().st_uid in (0, os.getuid())
    return False
