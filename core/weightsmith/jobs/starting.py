"""Records a job and does its work, in this process or in a detached one."""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING

from ..errors import Failed, Refused, WeightsmithError, first_line
from ..events import Ended, Event, Listener, Notice, ignore, to_line
from ..files import absolute, json_bytes, try_lock, write_atomically
from ..sources.hub.access import DEFAULT_ACCESS, HubAccess
from ..wording import without_secrets
from .records import COMPARISON_FILE, Job, jobs_folder

if TYPE_CHECKING:
    from ..recipe import Recipe

_SHORTEST_TOKEN = 8  # anything shorter would match ordinary words


def start_detached(
    recipe: Recipe,
    *,
    overwrite: bool = False,
    access: HubAccess = DEFAULT_ACCESS,
    formats: Sequence[str] = (),
    save_recipe: str | None = None,
) -> Job:
    """Starts a job in a process session of its own, so that closing the terminal does not stop it.

    With `formats`, the job compares those formats and converts nothing.
    """
    job, recipe, lock = _create(recipe, writes=not formats)
    options = json.dumps(
        asdict(access) | {"token": None, "overwrite": overwrite, "formats": formats, "save_recipe": save_recipe}
    )
    with lock, job.log_path.open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "weightsmith.worker", str(job.folder), options],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | ({"HF_TOKEN": access.token} if access.token else {}),
            pass_fds=[lock.fileno()],  # the child holds the lock from its first instant
            start_new_session=True,
        )
        try:
            _announce(job, recipe, process.pid, access, overwrite=overwrite, formats=formats)
        except Refused:
            process.kill()  # nobody could follow or cancel it
            raise
    return job


def run_here(
    recipe: Recipe,
    *,
    overwrite: bool = False,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
    save_recipe: str | None = None,
) -> tuple[Job, Ended]:
    """Runs a job in this process, and records it so that other terminals can list, follow and cancel it."""
    job, recipe, lock = _create(recipe)
    with lock:
        _announce(job, recipe, os.getpid(), access, overwrite=overwrite)
        return job, work(job, overwrite=overwrite, access=access, on_event=on_event, save_recipe=save_recipe)


def work(
    job: Job,
    *,
    overwrite: bool,
    access: HubAccess,
    on_event: Listener = ignore,
    formats: Sequence[str] = (),
    save_recipe: str | None = None,
) -> Ended:
    """Does a job whose lock this process holds. However it ends, its last event says how."""
    with job.events_path.open("ab", buffering=0) as events, _stop_signals() as received:

        def record(event: Event) -> None:
            if received and not isinstance(event, Ended):  # a library has swallowed the first interruption
                raise KeyboardInterrupt
            if isinstance(event, Notice):
                event = replace(event, text=_without_tokens(event.text, access))
            with suppress(OSError):  # a full disk under the records is no reason to stop the work
                events.write(to_line(event).encode())
            on_event(event)

        try:
            ended = _carry_out(job, formats, access, record, overwrite=overwrite, save_recipe=save_recipe)
        except KeyboardInterrupt:
            ended = job.stopped()
        except Exception as error:
            # An interruption in the middle of an import comes back as some other error.
            ended = job.stopped() if received else _failure(job, error, access)
        record(ended)
    return ended


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    received: list[int] = []

    def interrupt(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    heeded = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        heeded.append(signal.SIGINT)
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _failure(job: Job, error: Exception, access: HubAccess) -> Ended:
    with suppress(OSError), job.log_path.open("a", errors="backslashreplace") as log:
        log.write(_without_tokens(traceback.format_exc(), access))
    cause = f"Unexpected {type(error).__name__}: {first_line(error)}."
    unexpected = Failed(cause, f"Please report it, with the details in {job.log_path}.")
    message = str(error if isinstance(error, WeightsmithError) else unexpected)
    return Ended("failed", 2 if isinstance(error, Refused) else 1, _without_tokens(message, access))


def _carry_out(
    job: Job, formats: Sequence[str], access: HubAccess, listen: Listener, *, overwrite: bool, save_recipe: str | None
) -> Ended:
    from .. import api
    from ..planning.measured import Measured
    from ..recipe_file import load_recipe

    recipe = load_recipe(job.recipe_path)
    if not formats:
        report = api.convert(recipe, overwrite=overwrite, access=access, on_event=listen, save_recipe=save_recipe)
        return Ended("done", 0, report=report.model_dump())
    rows = (Measured.of(row.plan, row.quality) for row in api.compare(recipe, formats, access=access, on_event=listen))
    content = json_bytes({"rows": [row.model_dump() for row in rows]})
    with _recording():
        write_atomically(job.folder / COMPARISON_FILE, content)
    return Ended("done", 0)


def _without_tokens(text: str, access: HubAccess) -> str:
    """Blanks out Hub tokens, which a library's error may quote.

    A private hub's token does not match the usual pattern, so the token in use is also searched for literally.
    """
    text = without_secrets(text)
    for token in filter(None, (access.token, os.environ.get("HF_TOKEN", "").strip())):
        text = text.replace(token, "***") if len(token) >= _SHORTEST_TOKEN else text
    return text


@contextmanager
def _recording() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"Cannot record the job in {jobs_folder()}: {error.strerror}."
        raise Refused(cause, "Set XDG_STATE_HOME to a writable folder, on a disk with free space.") from error


def _create(recipe: Recipe, *, writes: bool = True) -> tuple[Job, Recipe, IO[bytes]]:
    from ..planning.output.folder import default_output
    from ..recipe_file import recipe_to_yaml

    job = Job(jobs_folder() / secrets.token_hex(4))
    output = recipe.output or (default_output(recipe) if writes else None)
    recipe = recipe.with_inputs(_whole_path).changed(output=str(absolute(output)) if output else None)
    with _recording():
        job.folder.mkdir(parents=True)
        write_atomically(job.recipe_path, recipe_to_yaml(recipe).encode())
        job.events_path.touch()
        job.log_path.touch()
        lock = try_lock(job.folder / "lock")
    assert lock, "nobody else knows this folder yet"
    return job, recipe, lock


def _whole_path(name: str) -> str:
    """Makes a local path absolute for the job's record, so that the job can be resumed from another folder."""
    return str(Path(name).absolute()) if os.path.lexists(name) else name


def _announce(
    job: Job, recipe: Recipe, pid: int, access: HubAccess, *, overwrite: bool, formats: Sequence[str] = ()
) -> None:
    """Writes the job's record. From then on the job is listed."""
    facts = recipe.model_dump(include={"model", "format", "output"})
    facts |= {"started": time.time(), "host": socket.gethostname(), "pid": pid, "overwrite": overwrite}
    facts |= {"cache_dir": access.cache_dir, "offline": access.is_offline}
    facts |= {"formats": formats, "format": ",".join(formats), "output": ""} if formats else {}
    with _recording():
        write_atomically(job.folder / "job.json", json_bytes(facts))
