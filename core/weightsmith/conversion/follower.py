"""A team's member other than the leader. As a program, it reads its orders from stdin, and dies when that closes."""

import json
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..calibration.team import Team
from ..errors import WeightsmithError
from ..events import ignore
from ..planning.plan import plan_files, require_workable
from ..recipe import Recipe
from ..report import Report
from ..sources.access import HubAccess
from ..sources.opening import open_model
from .arithmetic import fastest_products
from .bookmark import Bookmark
from .calibrator import Calibrator
from .device import choose_device, room_for_states, working_on
from .failures import explained_failures
from .layer_loop import LayerLoop
from .teamwork import joined, own_device


@dataclass(frozen=True)
class Orders:
    recipe: Recipe
    tokens: Tensor
    start: Bookmark
    scratch: Path  # the leader's, which another machine may lack


def follow(team: Team, device: torch.device, access: HubAccess) -> Report:
    orders: Orders | None = team.leaders(None)
    if orders:
        plan = require_workable(plan_files(orders.recipe, open_model(orders.recipe, access)))
        plan.recipe = orders.recipe
        with (
            torch.no_grad(),
            explained_failures(),
            working_on(device, plan.recipe.max_memory),
            fastest_products(device),
        ):
            room = room_for_states(device, orders.scratch if orders.scratch.is_dir() else None)
            calibrator = Calibrator(plan, orders.tokens, device, room, ignore, team)
            LayerLoop(plan, device, calibrator, ignore, team).run(orders.start, None)
    return Report.model_validate(team.leaders({}))


def follow_torchrun(recipe: Recipe, access: HubAccess, rank: int, size: int) -> Report:
    device = choose_device(own_device(recipe.device), ignore)
    with working_on(device, None), joined(device, rank, size) as team:
        return follow(team, device, access)


def _main() -> None:
    orders = json.loads(sys.stdin.readline())
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    device, scratch = choose_device(orders["device"], ignore), Path(orders["scratch"])
    (scratch / f"{orders['rank']}.ready").touch()
    with working_on(device, None), joined(device, orders["rank"], orders["size"], scratch / "meeting") as team:
        try:
            follow(team, device, HubAccess(**orders["access"]))
        except WeightsmithError as error:  # said before the leader can notice that this process is gone
            sys.stderr.write(f"{error}\n")
            sys.stderr.flush()
            os._exit(1)


if __name__ == "__main__":
    _main()
