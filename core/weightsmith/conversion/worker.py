"""A process of a conversion other than rank 0. As a program, it reads its settings from stdin, and ends with that."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from ..compute.process_group import ProcessGroup
from ..errors import WeightsmithError
from ..events import ignore
from ..pipeline.device import choose_device, own_device, plan_placement, working_on
from ..pipeline.failures import explained_failures
from ..planning.resolve import resolve
from ..recipe import Recipe
from ..report import Report
from ..sources.hub.access import HubAccess
from ..sources.opening import open_model
from .distributed import join_group
from .quantizing import QuantizingRun
from .resume import ResumeState


@dataclass(frozen=True)
class WorkerArgs:
    """What rank 0 sends to the other processes when calibration begins."""

    recipe: Recipe
    tokens: Tensor
    start: ResumeState
    scratch: Path  # rank 0's, which another machine may lack


def assist(processes: ProcessGroup, device: torch.device, access: HubAccess) -> Report:
    """Takes this process's share of the calibration, and returns the report that rank 0 sends at the end."""
    args: WorkerArgs | None = processes.broadcast_object(None)
    if args:
        spec = replace(resolve(args.recipe, open_model(args.recipe, access)).require_spec(), recipe=args.recipe)
        with torch.no_grad(), explained_failures(), working_on(device, args.recipe.max_memory):
            placement = plan_placement(args.recipe, spec.model, device, args.scratch if args.scratch.is_dir() else None)
            with _own_scratch(args.scratch, processes) as scratch:
                QuantizingRun(spec, args.tokens, placement, processes, ignore).assist(args.start, scratch)
    return Report.model_validate(processes.broadcast_object({}))


@contextmanager
def _own_scratch(shared: Path, processes: ProcessGroup) -> Iterator[Path]:
    """A folder that a resumed job finds again, or a temporary one on a machine that cannot see rank 0's."""
    if shared.is_dir():
        (own := shared / f"rank-{processes.rank}-of-{processes.size}").mkdir(exist_ok=True)
        yield own
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def assist_under_torchrun(recipe: Recipe, access: HubAccess, rank: int, size: int) -> Report:
    device = choose_device(own_device(recipe.device), ignore)
    with working_on(device, None), join_group(device, rank, size) as processes:
        return assist(processes, device, access)


def _main() -> None:
    given = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    device, scratch = choose_device(given["device"], ignore), Path(given["scratch"])
    (scratch / f"{given['rank']}.ready").touch()
    with working_on(device, None), join_group(device, given["rank"], given["size"], scratch / "meeting") as processes:
        try:
            assist(processes, device, HubAccess(**given["access"]))
        except WeightsmithError as error:  # said before rank 0 can notice that this process is gone
            sys.stderr.write(f"{error}\n")
            sys.stderr.flush()
            os._exit(1)


if __name__ == "__main__":
    _main()
