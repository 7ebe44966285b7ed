"""The steps and the job screens at both sizes. After a change that is meant, pass --snapshot-update."""

import shutil
from types import SimpleNamespace

import pytest

from support.pilot import LARGE, SMALL, User
from support.published import llama_shaped
from support.simulated import GIB, RecordedJob, example_report, install_gpus
from weightsmith import HubAccess, Recipe
from weightsmith.events import Ended
from weightsmith.planning.estimates import machine
from weightsmith.planning.estimates.duration import Duration
from weightsmith.planning.estimates.workload import Workload
from weightsmith_app.wizard import timing
from weightsmith_app.wizard.app import ORDER, Wizard, step_class
from weightsmith_app.wizard.screens import run, start

NOW = 1_800_000_000
sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["small", "large"])


@pytest.fixture(autouse=True)
def _steady_machine(bare_machine, monkeypatch):
    """Nothing that differs between machines, or that a better estimate would change, reaches a picture."""
    install_gpus(monkeypatch)[0] = 14 * GIB
    workload = Workload(ram_bytes=9 * GIB, gpu_bytes=14 * GIB, duration=Duration(840, 0, (), 0))
    for module in (machine, timing):
        monkeypatch.setattr(module, "estimate_workload", lambda *arguments, **settings: workload)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=900 * GIB))
    for module in (run, start):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: NOW))
    monkeypatch.setattr(run, "_SECONDS_BETWEEN_READINGS", 1000)


@sizes
@pytest.mark.parametrize("name", ORDER)
def test_step(name, size, snap_compare, searchable_hub, tmp_path):
    searchable_hub.repositories["acme/Llama-70B"] = llama_shaped(tmp_path, "70B")
    searchable_hub.offer("acme/Llama-70B", 1_200_000, 70_553_706_496)
    searchable_hub.offer("acme/Llama-70B-Instruct", 830_000, 70_553_706_496, gated=True)
    app = Wizard("acme/Llama-70B", HubAccess())
    app.state.recipe = Recipe(model="acme/Llama-70B", runtime="vllm", gpu="H100", tp=2, output="/tmp/llama-fp8")
    if name == "method":
        app.state.choose_format("int4_awq")
    app.state.open("acme/Llama-70B")

    async def arrive(pilot):
        await app.switch_screen(step_class(name)(app.state))
        await User(pilot).settles()

    assert snap_compare(app, terminal_size=size, run_before=arrive)


@sizes
@pytest.mark.parametrize("name", ["start", "run", "report"])
def test_job(name, size, snap_compare):
    record = RecordedJob(started=NOW - 400, model="acme/Llama-70B", output="/models/out").converts(36, 80)
    if name == "report":
        record.tells(Ended("done", 0, report=example_report("/models/out").model_dump()))

    async def arrive(pilot):
        await User(pilot).sees({"start": "running", "run": "GPU 7", "report": "Very close"}[name])
        await User(pilot).settles()

    app = Wizard(None if name == "start" else record.job, HubAccess())
    assert snap_compare(app, terminal_size=size, run_before=arrive)
