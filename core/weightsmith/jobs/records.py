"""Reads the records of jobs, so that any terminal can list, follow and cancel them."""

from __future__ import annotations

import os
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ..errors import Refused
from ..events import Ended, Event, from_line
from ..files import read_json_object, state_folder, try_lock

if TYPE_CHECKING:
    from ..planning.measured import Measured

State = Literal["running", "done", "failed", "cancelled", "interrupted"]
COMPARISON_FILE = "comparison.json"
_POLL_SECONDS = 0.2
_SECONDS_TO_STOP = 30
_TAIL_BYTES = 2**14
_FACTS = {"model", "format", "output", "started", "host", "pid"}


def jobs_folder() -> Path:
    return state_folder() / "jobs"


@dataclass(frozen=True)
class Job:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def recipe_path(self) -> Path:
        return self.folder / "weightsmith.yaml"

    @property
    def log_path(self) -> Path:
        return self.folder / "log.txt"

    @property
    def events_path(self) -> Path:
        return self.folder / "events.jsonl"

    @cached_property
    def facts(self) -> dict[str, Any]:
        return read_json_object(self.folder / "job.json")

    @property
    def is_here(self) -> bool:
        """Whether the job was started on this machine. A home folder may be shared among machines."""
        return bool(self.facts["host"] == socket.gethostname())

    @property
    def is_alive(self) -> bool:
        return is_held(self.folder / "lock")

    @property
    def ending(self) -> Ended | None:
        """The job's last event, or None while it runs."""
        was_alive = self.is_alive  # asked first: a job may end between the two looks
        last = _parsed(self.event_lines()[-1:])
        return last[0] if last and isinstance(last[0], Ended) else None if was_alive else self.stopped()

    @property
    def state(self) -> State:
        return ending.state if (ending := self.ending) else "running"

    @property
    def formats(self) -> list[str]:
        """The formats that the job compares. A conversion has none."""
        return list(self.facts.get("formats", ()))

    def comparison(self) -> list[Measured]:
        from ..planning.measured import Measured

        return [Measured.model_validate(row) for row in read_json_object(self.folder / COMPARISON_FILE)["rows"]]

    def event_lines(self, start: int = 0) -> list[bytes]:
        """The complete lines of the event file from byte `start` on. Another terminal may have deleted the record."""
        with suppress(FileNotFoundError), self.events_path.open("rb") as stream:
            stream.seek(start)
            return [line for line in stream if line.endswith(b"\n")]
        return []

    def log_tail(self) -> list[str]:
        """The last lines of the job's log: what its libraries printed, and the traceback of a failure."""
        with suppress(OSError), self.log_path.open("rb") as stream:
            stream.seek(max(0, self.log_path.stat().st_size - _TAIL_BYTES))
            return [line for line in stream.read().decode(errors="replace").splitlines() if line.strip()]
        return []

    def as_json(self) -> dict[str, Any]:
        shown = {key: self.facts[key] for key in ("model", "format", "output", "started")}
        return {"id": self.id, "state": self.state, **shown}

    def follow(self) -> Iterator[Event]:
        """Yields every event from the first, as they come, up to and including `Ended`."""
        reader = EventReader(self)
        while True:
            for event in reader.read():
                yield event
                if isinstance(event, Ended):
                    return
            time.sleep(_POLL_SECONDS)

    def cancel(self) -> None:
        """Stops the job and waits for it to end. Its finished layers stay, so the same recipe resumes."""
        if (state := self.state) != "running":
            raise Refused(f"Job {self.id} is not running: it is {state}.", "See 'weightsmith jobs'.")
        if not self.is_here:
            raise Refused(f"Job {self.id} runs on {self.facts['host']}.", "Cancel it there.")
        if not _has_open(self.facts["pid"], self.folder / "lock") and self.is_alive:
            raise Refused(f"Job {self.id} runs in another container, or as another user.", "Cancel it there.")
        (self.folder / "cancelled").touch()
        for stop in (signal.SIGTERM, signal.SIGKILL):
            if self.is_alive:
                with suppress(ProcessLookupError):
                    os.kill(self.facts["pid"], stop)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            while self.is_alive and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def forget(self) -> None:
        """Removes the job's record. The output stays."""
        if self.is_alive:
            raise Refused(f"Job {self.id} is running.", "Cancel it first.")
        shutil.rmtree(self.folder, ignore_errors=True)

    def stopped(self) -> Ended:
        state: Literal["cancelled", "interrupted"] = (
            "cancelled" if (self.folder / "cancelled").exists() else "interrupted"
        )
        hint = "" if self.formats else " The same command resumes it."
        return Ended(state, 130, f"{state.capitalize()}.{hint}")


class EventReader:
    """Reads a job's events without blocking. A job that died gets the last event that it could not write."""

    def __init__(self, job: Job) -> None:
        self._job, self._position, self._ended = job, 0, False

    def read(self) -> list[Event]:
        was_alive = self._job.is_alive  # asked first: a job may end between the two looks
        lines = self._job.event_lines(self._position)
        self._position += sum(map(len, lines))
        events = _parsed(lines)
        self._ended |= any(isinstance(event, Ended) for event in events)
        if not (was_alive or self._ended):
            self._ended = True
            events.append(self._job.stopped())
        return events


def _parsed(lines: list[bytes]) -> list[Event]:
    """Parses lines into events, and skips any that it cannot read.

    A crash can leave half a line, and a newer weightsmith can write events that this one does not know.
    """
    events = []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            events.append(from_line(line))
    return events


def list_jobs() -> list[Job]:
    """Lists the recorded jobs, oldest first. A damaged record is skipped, so that it cannot hide the others."""
    found = []
    for job in (Job(path.parent) for path in jobs_folder().glob("*/job.json")):
        with suppress(Refused):
            found += [job] if job.facts.keys() >= _FACTS and job.events_path.is_file() else []
    return sorted(found, key=lambda job: job.facts["started"])


def is_held(lock: Path) -> bool:
    with suppress(FileNotFoundError):
        if (probe := try_lock(lock, shared=True)) is None:
            return True
        probe.close()
    return False


def _has_open(pid: int, file: Path) -> bool:
    """Whether the process has this file open, which shows that it is the job's.

    A pid alone is not enough: containers can share a host name and a home folder, but not their pids.
    """
    import psutil

    with suppress(psutil.Error):
        return any(Path(held.path).parts[-2:] == file.parts[-2:] for held in psutil.Process(pid).open_files())
    return False


def find_job(job_id: str | None = None) -> Job:
    """Finds a job by its id or a prefix of it. With no id, it takes the newest running job, or else the newest."""
    jobs = [job for job in list_jobs() if job.id.startswith((job_id or "").lower())]
    if not jobs:
        raise Refused(f"There is no job {job_id}." if job_id else "There are no jobs yet.", "See 'weightsmith jobs'.")
    if job_id is not None and len(jobs) > 1:
        raise Refused(f"'{job_id}' is the start of {len(jobs)} jobs' ids.", "Give more of the id.")
    return next((job for job in reversed(jobs) if job.is_alive), jobs[-1])
