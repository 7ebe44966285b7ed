"""The screens that follow jobs. They only read a job's record, so most of these tests write one."""

import random

import pytest

from support.pilot import LARGE, drive
from support.simulated import GIB, RecordedJob, example_report, install_gpus
from weightsmith import HubAccess, Notice, Recipe, hardware, jobs, plan
from weightsmith.events import Ended
from weightsmith.output_folder import staging_folder
from weightsmith.planning.estimates.machine import check_machine
from weightsmith_app.wizard.state import WizardState
from weightsmith_app.wizard.themes import first_theme
from weightsmith_app.wizard.widgets.meters import MemoryHistory

pytestmark = pytest.mark.usefixtures("bare_machine")


def test_a_job_is_followed_to_its_report(out, monkeypatch):
    install_gpus(monkeypatch)[5] = 40 * GIB
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,5,6,7")
    record = RecordedJob(model="acme/[b]ig", output=str(out)).converts(36, 80).tells(Notice("[/odd] \x1b[2J"))

    async def script(user):
        await user.sees("45% layer 37 of 80, 7:20 left", "batch 3 of 8, 18,400 tokens/s", "None stands out")
        await user.sees("GPU 7", "40.0/79.6", "[b]ig", r"[/odd] \x1b[2J")
        assert "GPU 4" not in user.text
        record.tells(Ended("done", 0, report=example_report(out).model_dump()))
        await user.sees("Very close to the source", "about 1 time in 21", "68.0 GiB")
        await user.presses("end")
        await user.sees("calm today", "vllm serve")

    drive(record.job, script)


def test_memory_is_drawn_from_zero_to_the_total():
    history = MemoryHistory()
    for used in (0, 70.0, 70.2, 40, 80):
        history.add([hardware.Memory("GPU 0", round(used * GIB), 80 * GIB)])
    assert "▁▇▇▄█·" in history.draw(76, 0).plain


def test_leaving_detaches(out):
    record = RecordedJob(model="acme/big", output=str(out)).converts(1, 8)

    async def script(user):
        await user.sees("layer 2 of 8")
        await user.presses("ctrl+c")
        await user.sees("> Detach")
        await user.pilot.press("enter")
        await user.waits(lambda: user.app._exit)

    assert drive(record.job, script).job.state == "running"


def test_a_real_job_is_cancelled_and_its_answers_are_still_there(deep_llama, out):
    async def script(user):
        await user.sees("> Convert")
        await user.pilot.press("enter")
        await user.sees("loading libraries")
        await user.presses("c", "down", "enter")
        await user.sees("The job was cancelled")
        await user.presses("enter")
        await user.sees("Ready to convert", "600 x 64 tokens")

    drive(Recipe(model=str(deep_llama), format="int4_awq", output=str(out), calibration={"samples": 600}), script)
    assert not out.exists()


def test_the_start_screen_lists_jobs_shows_a_failure_resumes_and_clears(llama, tmp_path):
    running = RecordedJob("aaaa", 1, model="acme/one", output=str(tmp_path / "one")).converts(1, 8)
    failed = RecordedJob("bbbb", 3, model="acme/two", output=str(tmp_path / "two"))
    failed.tells(Ended("failed", 1, "The disk is [/full]. Free some space.")).dies()
    failed.job.log_path.write_text("OSError: no space\n")
    RecordedJob("cccc", 2, model=str(llama), format="int8_wo", output=str(tmp_path / "three")).converts(1, 8).dies()
    RecordedJob("dddd", 1.5, model=str(llama), output=str(tmp_path / "three")).dies()  # which cccc resumed
    owned, partial = (staging_folder(tmp_path / name) for name in ("three", "unowned"))
    for folder in (owned, partial):
        folder.mkdir()
        (folder / "lock").touch()

    async def script(user):
        await user.settles()
        states = [row.split()[1] for row in user.rows[4:8]]
        assert states == ["running", "failed", "interrupted", "partial"]
        assert "partial unowned" in user.text
        await user.chooses("failed")
        await user.sees("The job failed", "The disk is [/full].")
        await user.presses("l")
        await user.sees("OSError: no space")
        await user.presses("escape", "escape")
        await user.chooses("interrupted")
        await user.sees("INT8 weights", "A stopped job left finished layers")
        user.app.on_show_jobs()
        await user.settles()
        await user.chooses("partial")
        await user.presses("enter")
        assert partial.exists()  # the first answer keeps it
        await user.presses("enter", "down", "enter")
        assert not partial.exists()
        await user.points_at("failed")
        await user.presses("x", "down", "enter")
        assert not failed.job.folder.exists()
        await user.points_at("interrupted")
        await user.presses("x")
        await user.chooses("delete its finished layers")
        assert not owned.exists()
        assert jobs.list_jobs() == [running.job]
        await user.chooses("New conversion")
        await user.sees("Which model")
        assert (user.recipe.format, user.recipe.output) == ("fp8", None)

    drive(None, script, LARGE)
    assert running.job.state == "running"


@pytest.mark.parametrize(
    ("environment", "theme"),
    [
        ({"TERM": "xterm-256color"}, "dark"),
        ({"TERM": "xterm-256color", "COLORFGBG": "0;15"}, "light"),
        ({"TERM": "xterm-256color", "NO_COLOR": "1"}, "terminal"),
        ({"TERM": "screen"}, "terminal"),
        ({"TERM": "screen", "WEIGHTSMITH_THEME": "Light"}, "light"),
    ],
)
def test_the_theme_follows_the_terminal(environment, theme, monkeypatch):
    monkeypatch.delenv("COLORTERM")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert first_theme() == theme


def test_a_report_of_another_version_does_not_hide_the_jobs(out):
    RecordedJob(model="acme/old", output=str(out)).tells(Ended("done", 0, report={"quality": {"kl": 1}})).dies()
    drive(None, lambda user: user.sees("New conversion", "done old"))


def test_a_job_resumes_with_the_cache_that_it_had(own_llama, tmp_path):
    access = HubAccess(cache_dir=str(tmp_path / "big disk"))
    job, _ = jobs.run_here(Recipe(model=str(own_llama), tp=3), access=access)
    assert WizardState.of_job(job, HubAccess()).access == access


def test_a_job_that_resumes_needs_no_room_for_what_it_has_written(llama, out):
    planned = plan(Recipe(model=str(llama), output=str(out)))

    def needed():
        return next(check.needed for check in check_machine(planned, HubAccess()).checks if check.name == "Disk")

    afresh = needed()
    staging_folder(out).mkdir()
    (staging_folder(out) / "model.safetensors").write_bytes(random.Random(0).randbytes(2**20))
    assert afresh - needed() == pytest.approx(2**20, rel=0.1)
