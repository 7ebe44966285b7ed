import asyncio

from support.checkpoints import read_json
from support.models import edit_config
from support.pilot import enter_until, text_on, until
from weightsmith import HubAccess, Recipe, hardware, load_recipe
from weightsmith_app.wizard.app import Wizard


def drive(start, script):
    async def run():
        async with Wizard(start, HubAccess()).run_test(size=(80, 24)) as pilot:
            await script(pilot)

    asyncio.run(run())


def test_enter_alone_leads_to_a_verified_fp8_checkpoint(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "visible_gpus", lambda: [hardware.Memory("GPU 0 H100", 2**30, 80 * 2**30)])

    async def script(pilot):
        await enter_until(pilot, "4 heads of size 64")
        await enter_until(pilot, "The job runs on its own")
        await until(pilot, "1.0 GiB of 80.0 GiB")
        await until(pilot, "The checkpoint is ready")
        report = read_json(tmp_path / f"{llama.name}-fp8" / "weightsmith-report.json")
        assert (report["format"], report["runtime"]) == ("fp8", "trtllm")
        assert f"{report['quality']['kl']:.4f}" in text_on(pilot.app)

    drive(str(llama), script)


def test_a_wrong_path_is_shown_as_typed():
    async def script(pilot):
        await pilot.press("enter")
        await until(pilot, "There is no folder /[/absent]")

    drive("/[/absent]", script)


def test_an_unavailable_row_says_why_and_cannot_be_chosen(gpt2):
    async def script(pilot):
        await enter_until(pilot, "What will serve")
        assert "> vLLM" in text_on(pilot.app)
        await pilot.press("up", "enter")
        await until(pilot, "TensorRT-LLM has no GPT-2 architecture")
        await pilot.press("down", "enter")
        await until(pilot, "Over how many GPUs")
        await pilot.press("end", "enter")
        await until(pilot, "TP sizes that work: 1, 2, 4.")
        assert pilot.app.draft.recipe.tp == 1

    drive(str(gpt2), script)


def test_going_back_keeps_the_answers_and_the_recipe_can_be_saved(llama, tmp_path):
    async def script(pilot):
        await enter_until(pilot, "Over how many GPUs")
        await pilot.press("down")
        await enter_until(pilot, "How should the weights")
        await pilot.press("down")  # a format without calibration, whose step is skipped
        await enter_until(pilot, "Ready to convert")
        for question in ("> FP8, dynamic", "> PP 1", "> TP 2"):
            await pilot.press("escape")
            await until(pilot, question)
        await enter_until(pilot, "Ready to convert")
        await pilot.press("down", "enter")
        await until(pilot, "Saved")

    drive(str(llama), script)
    (saved,) = tmp_path.iterdir()
    assert (load_recipe(saved).format, load_recipe(saved).tp) == ("fp8_dynamic", 2)


def test_a_runtime_that_lacks_a_family_offers_its_native_form(own_llama):
    async def script(pilot):
        await enter_until(pilot, "What will serve")
        assert "> TensorRT-LLM written as Llama" in text_on(pilot.app)
        await enter_until(pilot, "modelopt, as Llama")

    drive(str(edit_config(own_llama, model_type="xverse", architectures=None)), script)


def test_calibration_data_is_checked_before_going_on(llama):
    async def script(pilot):
        await enter_until(pilot, "How much text")
        await pilot.press("tab", *"x.txt", "enter")
        await until(pilot, "There is no file or folder")

    drive(str(llama), script)


def test_a_recipe_opens_at_review_and_its_job_can_be_cancelled(deep_llama, out):
    async def script(pilot):
        await until(pilot, "Ready to convert")
        await enter_until(pilot, "The job runs on its own")
        await pilot.press("c", "c")
        await until(pilot, "The job has stopped: cancelled")
        await pilot.press("escape")
        await until(pilot, "Ready to convert")

    drive(Recipe(model=str(deep_llama), format="int4_awq", output=str(out), calibration={"samples": 600}), script)
    assert not out.exists()
