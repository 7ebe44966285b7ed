"""Lets the processes of a job on several devices resume together. Each saves the hidden states of its own samples."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.process_group import ProcessGroup
from ..compute.state_files import StateFile, write_states
from ..compute.throttle import SaveThrottle


class SharedResume:
    """The files in one process's own folder. Every process of the group has to call each method at the same step."""

    def __init__(self, folder: Path, processes: ProcessGroup) -> None:
        self._folder, self._processes, self._throttle = folder, processes, SaveThrottle()

    def latest(self, last: int, offload: OffloadPolicy) -> tuple[int, dict[str, ActivationCache]]:
        """The latest step up to `last` whose inputs every process has, with this process's. Without one it is 0."""
        files = {}
        for step in range(last + 1):
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                files[step] = StateFile(self._path(step))
        holders = self._processes.total([int(step in files) for step in range(last + 1)])
        common = [step for step in files if holders[step] == self._processes.size]
        return (common[-1], files[common[-1]].states(offload)) if common else (0, {})

    def is_due(self) -> bool:
        """Whether saving would now take only a small share of the time. Rank 0 decides, having waited for all."""
        return self._processes.broadcast_object(self._throttle.is_rested)

    def save(self, step: int, states: Mapping[str, ActivationCache]) -> None:
        """Saves the inputs of a step. The earlier files stay until every process has its new one."""
        started = time.monotonic()
        write_states(self._path(step), {}, states)
        self._processes.total([0])
        for path in set(self._folder.glob("states-*")) - {self._path(step)}:
            path.unlink()
        self._throttle.rest_after(time.monotonic() - started)

    def _path(self, step: int) -> Path:
        return self._folder / f"states-{step}"
