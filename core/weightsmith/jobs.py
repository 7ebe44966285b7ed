"""Jobs that outlive their terminal: start one detached, list them, follow one, cancel one.

A job is a folder under $XDG_STATE_HOME/weightsmith. Its process holds the folder's lock while it lives and appends
to its event file, so a free lock with no last event means that it died.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any, Literal

from .api import convert
from .errors import Failed, Refused, WeightsmithError, first_line
from .events import Ended, Event, Listener, from_line, ignore, to_line
from .files import absolute, json_bytes, read_json_object, try_lock, write_atomically
from .planning.output import default_output
from .recipe import Recipe
from .recipe_file import RECIPE_FILE, load_recipe, save_recipe
from .sources.access import DEFAULT_ACCESS, HubAccess

State = Literal["running", "done", "failed", "cancelled", "interrupted"]
_POLL_SECONDS = 0.2
_SECONDS_TO_STOP = 30
_RESUME = "The same command resumes it."


def jobs_folder() -> Path:
    return absolute(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "weightsmith" / "jobs"


@dataclass(frozen=True)
class Job:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def recipe_path(self) -> Path:
        return self.folder / RECIPE_FILE

    @property
    def log_path(self) -> Path:
        return self.folder / "log.txt"

    @property
    def facts(self) -> dict[str, Any]:
        return read_json_object(self.folder / "job.json")

    @property
    def is_alive(self) -> bool:
        probe = try_lock(self.folder / "lock", shared=True)
        if probe:
            probe.close()
        return probe is None

    @property
    def state(self) -> State:
        events = EventReader(self).read()
        return events[-1].state if events and isinstance(events[-1], Ended) else "running"

    def as_json(self) -> dict[str, Any]:
        shown = {key: self.facts[key] for key in ("model", "format", "output", "started")}
        return {"id": self.id, "state": self.state, **shown}

    def follow(self) -> Iterator[Event]:
        """Every event from the first, as they come, up to and including `Ended`."""
        reader = EventReader(self)
        while True:
            for event in reader.read():
                yield event
                if isinstance(event, Ended):
                    return
            time.sleep(_POLL_SECONDS)

    def cancel(self) -> None:
        """Stop the job, and wait until it has. What it finished stays, for the same recipe to resume from."""
        if (state := self.state) != "running":
            raise Refused(f"Job {self.id} is not running: it is {state}.", "See 'weightsmith jobs'.")
        facts = self.facts
        if facts["host"] != socket.gethostname():
            raise Refused(f"Job {self.id} runs on {facts['host']}.", "Cancel it there.")
        (self.folder / "cancelled").touch()
        for stop in (signal.SIGTERM, signal.SIGKILL):
            if self.is_alive:
                os.kill(facts["pid"], stop)
            deadline = time.monotonic() + _SECONDS_TO_STOP
            while self.is_alive and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def stopped(self) -> Ended:
        if (self.folder / "cancelled").exists():
            return Ended("cancelled", 130, f"Cancelled. {_RESUME}")
        return Ended("interrupted", 130, f"Interrupted. {_RESUME}")


class EventReader:
    """Reads a job's events without blocking. A job that died gets the last event that it could not write."""

    def __init__(self, job: Job) -> None:
        self._job, self._position, self._ended = job, 0, False

    def read(self) -> list[Event]:
        was_alive = self._job.is_alive  # asked first: a job may end between the two looks
        with (self._job.folder / "events.jsonl").open("rb") as stream:
            stream.seek(self._position)
            lines = [line for line in stream if line.endswith(b"\n")]
        self._position += sum(map(len, lines))
        events = [from_line(line) for line in lines]
        self._ended |= any(isinstance(event, Ended) for event in events)
        if not (was_alive or self._ended):
            self._ended = True
            events.append(self._job.stopped())
        return events


def list_jobs() -> list[Job]:
    """Oldest first."""
    return sorted((Job(path.parent) for path in jobs_folder().glob("*/job.json")), key=lambda job: job.facts["started"])


def find_job(job_id: str | None = None) -> Job:
    """By id, or by the start of one. With none: the newest job that is running, or else the newest."""
    jobs = [job for job in list_jobs() if job.id.startswith((job_id or "").lower())]
    if not jobs:
        raise Refused(f"There is no job {job_id}." if job_id else "There are no jobs yet.", "See 'weightsmith jobs'.")
    if job_id is not None and len(jobs) > 1:
        raise Refused(f"'{job_id}' is the start of {len(jobs)} jobs' ids.", "Give more of the id.")
    return next((job for job in reversed(jobs) if job.is_alive), jobs[-1])


def start_detached(recipe: Recipe, *, overwrite: bool = False, access: HubAccess = DEFAULT_ACCESS) -> Job:
    """Run in a session of its own, so that closing the terminal does not stop it."""
    job, recipe, lock = _create(recipe)
    options = json.dumps(asdict(access) | {"token": None, "overwrite": overwrite})
    with lock, job.log_path.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.worker", str(job.folder), options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | ({"HF_TOKEN": access.token} if access.token else {}),
            pass_fds=[lock.fileno()],  # the child holds the lock from its first instant
            start_new_session=True,
        )
        _announce(job, recipe, process.pid)
    return job


def run_here(
    recipe: Recipe, *, overwrite: bool = False, access: HubAccess = DEFAULT_ACCESS, on_event: Listener = ignore
) -> tuple[Job, Ended]:
    """Run in this process, recorded so that other terminals can list, follow and cancel it."""
    job, recipe, lock = _create(recipe)
    with lock:
        _announce(job, recipe, os.getpid())
        return job, work(job, overwrite=overwrite, access=access, on_event=on_event)


def work(job: Job, *, overwrite: bool, access: HubAccess, on_event: Listener = ignore) -> Ended:
    """Do a job whose lock this process holds. Whatever happens, its last event says so."""
    with (job.folder / "events.jsonl").open("a", buffering=1) as events:

        def record(event: Event) -> None:
            events.write(to_line(event))
            on_event(event)

        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            report = convert(load_recipe(job.recipe_path), overwrite=overwrite, access=access, on_event=record)
            ended = Ended("done", 0, report=report.model_dump())
        except KeyboardInterrupt:
            ended = job.stopped()
        except Exception as error:
            with job.log_path.open("a") as log:
                traceback.print_exc(file=log)
            known = error if isinstance(error, WeightsmithError) else _unexpected(error, job)
            ended = Ended("failed", 2 if isinstance(error, Refused) else 1, str(known))
        finally:
            signal.signal(signal.SIGTERM, previous)
        record(ended)
    return ended


def _unexpected(error: Exception, job: Job) -> Failed:
    cause = f"Unexpected {type(error).__name__}: {first_line(error)}."
    return Failed(cause, f"Please report it, with the details in {job.log_path}.")


def _create(recipe: Recipe) -> tuple[Job, Recipe, IO[bytes]]:
    job = Job(jobs_folder() / secrets.token_hex(4))
    recipe = recipe.changed(output=str(absolute(recipe.output or default_output(recipe))))
    try:
        job.folder.mkdir(parents=True)
    except OSError as error:
        cause = f"Cannot record the job in {jobs_folder()}: {error.strerror}."
        raise Refused(cause, "Set XDG_STATE_HOME to a folder that you may write to.") from error
    save_recipe(recipe, job.recipe_path)
    (job.folder / "events.jsonl").touch()
    lock = try_lock(job.folder / "lock")
    assert lock, "nobody else knows this folder yet"
    return job, recipe, lock


def _announce(job: Job, recipe: Recipe, pid: int) -> None:
    """From here on the job is listed."""
    facts = recipe.model_dump(include={"model", "format", "output"})
    facts |= {"started": time.time(), "host": socket.gethostname(), "pid": pid}
    write_atomically(job.folder / "job.json", json_bytes(facts))
