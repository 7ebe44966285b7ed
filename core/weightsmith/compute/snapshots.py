"""Saves a stage's intermediate tensors in files, so that a job which was killed need not compute them again."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.torch import load_file, save
from torch import Tensor

from ..files import write_atomically
from .throttle import SaveThrottle
from .transfer import HOST


class Snapshots:
    """A folder of named sets of tensors. A set is either whole or absent."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._throttle = folder, SaveThrottle()

    def __contains__(self, name: str) -> bool:
        return (self._folder / name).exists()

    def load(self, name: str) -> dict[str, Tensor]:
        return load_file(self._folder / name)

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        started = time.monotonic()
        self._folder.mkdir(exist_ok=True)
        write_atomically(
            self._folder / name, save({key: value.to(HOST, copy=True).contiguous() for key, value in tensors.items()})
        )
        self._throttle.rest_after(time.monotonic() - started)

    @property
    def is_rested(self) -> bool:
        """Whether saving something that can be done without would now take only a small share of the time."""
        return self._throttle.is_rested

    def drop(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


@contextmanager
def temporary_snapshots() -> Iterator[Snapshots]:
    """Snapshots for a process that cannot resume."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Snapshots(Path(folder))
