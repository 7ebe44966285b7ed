"""Choosing by measurement, from the command line and in the wizard."""

import json

import pytest

from support.pilot import drive
from support.published import llama_shaped
from support.simulated import RecordedJob
from weightsmith import HubAccess, Progress, Recipe, Refused, jobs, load_recipe, plan
from weightsmith.planning.estimates.serving_memory import estimate_footprint
from weightsmith_app.cli.commands import cli
from weightsmith_app.tracker import Tracker

pytestmark = pytest.mark.usefixtures("bare_machine")


def test_compare_prints_a_row_and_saves_a_recipe_for_each_format(llama, capsys):
    words = ["compare", str(llama), "--formats", "INT8-wo, int4_wo", "--runtime", "vllm", "--save-recipe", "r.yaml"]
    assert cli.main([*words, "--json"], standalone_mode=False) == 0
    finer, coarser = json.loads(capsys.readouterr().out)["formats"]
    assert 0 < finer["kl"] < coarser["kl"]
    assert finer["memory_per_gpu"] > coarser["memory_per_gpu"] > coarser["weight_bytes"]
    assert load_recipe("r-int4_wo.yaml") == Recipe.of(coarser["recipe"])
    assert plan(load_recipe("r-int4_wo.yaml")).weight_bytes == coarser["weight_bytes"]

    cli.main(words, standalone_mode=False)
    table, drawn, *_, command = capsys.readouterr().out.split("\n\n")
    assert f"{coarser['kl']:.4f}" in table.splitlines()[2]
    top, *_, bottom, _, _ = drawn.splitlines()
    assert top.index("B") < bottom.index("A")  # smaller, and with more loss
    assert "--runtime vllm --format NAME" in command


def test_the_wizard_compares_the_ticked_formats_and_a_row_gives_its_recipe(llama, monkeypatch):
    started = []

    def start_here(recipe, *, formats, **settings):
        started.append(RecordedJob(formats=formats, **recipe.model_dump(exclude_unset=True)))
        started[0].tells(Progress("compare", 1, 4, "layer 1 of 2"))
        return started[0].job

    monkeypatch.setattr(jobs, "start_detached", start_here)

    async def script(user):
        await user.sees("Save the recipe only")
        await user.chooses("Format")
        await user.presses("m")
        for row in ("[x] FP8", "[x] NVFP4", "[x] INT4 AWQ", "[x] W4A8", "[x] INT8 SmoothQuant", "[ ] INT4 weights"):
            await user.chooses(row)
        await user.chooses("Measure them")
        await user.sees("Comparing", "layer 1 of 2")
        job = started[0].job
        jobs.work(job, overwrite=False, access=HubAccess(), formats=job.formats)
        await user.sees("> A int8_wo", "B int4_wo", "The closest of those measured")
        await user.chooses("int4_wo")
        await user.sees("Ready to convert", "Format INT4 weights")

    drive(Recipe(model=str(llama), runtime="vllm"), script)


def test_the_best_mix_that_fits_becomes_a_budget(tmp_path):
    async def script(user):
        await user.sees("Save the recipe only")
        await user.chooses("Format")
        await user.chooses("Measured mix")
        await user.sees("GiB fits these GPUs")
        await user.answers("1GiB")
        await user.sees("at the least")
        await user.presses("escape", "enter", "enter")
        await user.sees("Ready to convert", "Measured mix")
        mixed.append(user.recipe)
        await user.chooses("Format")
        await user.chooses("INT4 AWQ")
        assert user.recipe.max_size is None

    mixed = []
    drive(Recipe(model=str(llama_shaped(tmp_path, "8B")), runtime="vllm", gpu="sm89 14GB"), script)
    planned = plan(mixed[0])
    searched = estimate_footprint(
        planned.recipe.changed(layer_formats=planned.spec.request.recipe.layer_formats), planned.model
    )
    assert 0.89 * searched.capacity < searched.fullest.total <= 0.9 * searched.capacity
    assert searched.fullest.weights == pytest.approx(planned.weight_bytes, rel=0.002)


def test_the_time_left_is_paced_by_the_layers():
    tracker, names = Tracker(), ["embeddings", *(f"layer {n} of 10" for n in (1, 2, 3))]
    for step, (name, at) in enumerate(zip(names, (0, 1, 31, 41), strict=True)):  # the first layer warms up
        state = tracker.add(Progress("convert", step, 12, name, at))
    assert state.status == "layer 3 of 10, 1:20 left"
    assert tracker.add(Progress("convert", 11, 12, "head", 121)).status == "head"


def test_verify_takes_the_source_of_a_checkpoint_that_is_not_ours(llama, own_llama, capsys):
    with pytest.raises(Refused, match="Add --source"):
        cli.main(["verify", str(own_llama), "--variant", "glm4"], standalone_mode=False)
    cli.main(["verify", str(own_llama), "--source", str(llama)], standalone_mode=False)
    assert "Practically identical" in capsys.readouterr().out
