"""Forms a job's process group from several devices in `--device`, or from the processes that torchrun has started."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed

from ..compute.process_group import SINGLE_PROCESS, ProcessGroup
from ..errors import Failed, first_line
from ..planning.capacity import torchrun_place
from ..sources.hub.access import HubAccess

_PATIENCE = timedelta(days=1)  # the others wait while rank 0 downloads, searches or verifies


@contextmanager
def join_group(device: torch.device, rank: int, size: int, meeting: Path | None = None) -> Iterator[ProcessGroup]:
    """Joins the group at a `meeting` file, or without one where torchrun's variables say."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    place = f"file://{meeting}" if meeting else "env://"
    distributed.init_process_group(backend, place, rank=rank, world_size=size, timeout=_PATIENCE)
    try:
        yield ProcessGroup(rank, size)
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error).lower()):
            raise
        cause = f"Another process of this job has stopped ({first_line(error)[-90:]})."
        raise Failed(cause, "The same command goes on from where this one stopped.") from error
    finally:
        distributed.destroy_process_group()


@contextmanager
def lead_group(asked: str | None, device: torch.device, access: HubAccess) -> Iterator[ProcessGroup]:
    """The group of which this process is rank 0. Unless torchrun has started the others, it starts them itself."""
    others = (asked or "").split(",")[1:]
    if place := torchrun_place():
        with join_group(device, *place) as processes:
            yield processes
    elif others:
        with (
            tempfile.TemporaryDirectory() as scratch,
            _workers(others, Path(scratch), access),
            join_group(device, 0, len(others) + 1, Path(scratch) / "meeting") as processes,
        ):
            yield processes
    else:
        yield SINGLE_PROCESS


@contextmanager
def _workers(devices: list[str], scratch: Path, access: HubAccess) -> Iterator[None]:
    processes, logs = [], [scratch / f"{rank}.log" for rank in range(1, len(devices) + 1)]

    def last_words() -> str:
        return " ".join(line for log in logs for line in log.read_text(errors="replace").strip().splitlines()[-1:])

    with ExitStack() as stack:
        for rank, (device, log) in enumerate(zip(devices, logs, strict=True), start=1):
            command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
            stream = stack.enter_context(log.open("wb"))
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=stream, stderr=stream)
            )
            stack.callback(process.kill)
            assert process.stdin
            arguments = {"device": device, "rank": rank, "size": len(devices) + 1, "scratch": str(scratch)}
            process.stdin.write(json.dumps(arguments | {"access": asdict(access)}).encode() + b"\n")
            process.stdin.flush()
            processes.append(process)
        # Joining would wait for ever for one that cannot use its device.
        while not all(log.with_suffix(".ready").exists() for log in logs):
            if any(process.poll() is not None for process in processes):
                raise Failed(f"A further device could not start: {last_words()}", "Check --device.")
            time.sleep(0.05)
        try:
            yield
        except Failed as error:
            if isinstance(error.__cause__, RuntimeError) and (words := last_words()):
                raise Failed(f"A further device failed: {words}", error.problems[0].fix) from error
            raise
