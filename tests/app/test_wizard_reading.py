"""What a newcomer has to be able to read at 80x24, and the simulated GPUs that the wizard can be tried with."""

import shutil

import pytest

from support.pilot import drive
from support.published import llama_shaped
from support.simulated import RecordedJob
from weightsmith import HubAccess, Progress, Recipe, Refused, hardware
from weightsmith_app.wizard.app import ORDER, Wizard
from weightsmith_app.wizard.screens.page import remarks

pytestmark = pytest.mark.usefixtures("bare_machine")
LONG_NAME = "granite-3.1-1b-a400m-instruct-tuned"


def test_simulated_gpus_are_labelled_and_planned_for_but_no_job_is_given_one(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSMITH_SIMULATE_GPUS", "2xh100")

    async def script(user):
        await user.enters_until("Which kind of GPU")
        await user.sees("SIMULATED GPUs", "> H100 79.6 GiB Hopper (sm90) 2 simulated")
        await user.enters_until("Over how many GPUs")
        assert [row.cells[0] for row in user.app.screen.list.choices] == ["1", "2", "2", "Other sizes ..."]
        await user.enters_until("Ready to convert")
        await user.points_at("Convert on")
        await user.sees("SIMULATED GPUs", "Convert on the CPU")
        assert (user.recipe.gpu, user.recipe.tp, user.recipe.device) == ("H100", 2, None)

    drive(str(llama_shaped(tmp_path, "70B")), script)
    assert hardware.visible_gpus() == []


@pytest.mark.parametrize("text", ["0xH100", "2xZ9000", "8", "2x sm89"])
def test_gpus_that_cannot_be_simulated_are_refused_before_the_wizard_opens(text, monkeypatch):
    monkeypatch.setenv("WEIGHTSMITH_SIMULATE_GPUS", text)
    with pytest.raises(Refused, match="as in 8xH100"):
        Wizard(None, HubAccess())


def test_no_step_cuts_a_line(searchable_hub, llama, tmp_path):
    searchable_hub.repositories[f"acme/{LONG_NAME}"] = llama
    seen = []

    async def script(user):
        await user.sees("attention heads")
        for name in ORDER:
            if name == "format":
                await user.points_at("INT4 AWQ")
            for key in ("end", "home") if name not in ("model", "format") else ():
                cursor = user.app.screen.list.highlighted
                await user.presses(key)
                seen.extend(user.rows)
                user.app.screen.list.highlighted = cursor
            await user.settles()
            seen.extend(user.rows)
            if name != "review":
                await user.presses("enter")
        await user.sees("Ready to convert", "after a download of 2.6 MiB", "^c Quit")
        await user.presses("o")
        seen.extend(user.rows)

    drive(f"acme/{LONG_NAME}", script)
    assert [row for row in seen if "…" in row] == []


def test_all_warnings_are_in_view_on_the_review(own_llama, tmp_path):
    source = shutil.move(own_llama, tmp_path / LONG_NAME)
    recipe = Recipe(model=str(source), format="int8_wo", gpu="Z9", context_length=999, alpha=0.5, revision="v2", ep=2)

    async def script(user):
        await user.sees("Ready to convert", "> Convert")
        await user.settles()
        warnings = user.app.screen.list.current.warnings
        assert len(warnings) >= 5
        assert [text.plain for text in remarks(warnings=warnings) if text.plain not in user.text] == []

    drive(recipe.changed(group_size=64, parallel_embedding=True), script)


def test_a_running_job_always_has_a_stage_under_way_and_never_shows_100_percent(out):
    record = RecordedJob(model="acme/big", output=str(out)).tells(Progress("prepare", 1, 1))

    async def script(user):
        await user.sees("now Convert")
        record.tells(Progress("convert", 999, 1000, "head"))
        await user.sees("■· 99% output layer")
        record.tells(Progress("convert", 1000, 1000), Progress("verify", 4, 4))
        await user.sees("done Verify", "now Finish")
        assert "100%" not in user.text

    drive(record.job, script)
