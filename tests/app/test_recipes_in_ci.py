import json
import shutil

import pytest

import weightsmith
from support.checkpoints import convert, read_json, recipe_for
from support.models import edit_config, random_tokens, save_tiny, save_tokens
from weightsmith import Failed, Refused
from weightsmith_app.cli.commands import cli


@pytest.fixture
def run(capsys):
    def run(*words):
        capsys.readouterr()
        return cli.main([*map(str, words), "--json"], standalone_mode=False), json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def project(llama, tmp_path):
    """A folder with a model, a text and two recipes, away from the current folder."""
    shutil.copytree(llama, tmp_path / "project" / "model")
    save_tokens(tmp_path / "project" / "rows.jsonl", random_tokens())
    calibration = "calibration:\n  data: rows.jsonl\n  samples: 4\n  length: 64\n"
    (tmp_path / "project" / "a.yaml").write_text(f"model: model\noutput: built/a\nverify: false\n{calibration}")
    (tmp_path / "project" / "b.yaml").write_text("model: model\nformat: int8_wo\nverify: false\n")
    return tmp_path / "project"


def test_plan_takes_a_recipe_with_options_over_it(project, run):
    code, planned = run("plan", project / "a.yaml", "--tp", 2, "--calib-samples", 2)
    recipe = planned["recipe"]
    assert (code, recipe["output"], recipe["tp"], recipe["verify"]) == (0, str(project / "built" / "a"), 2, False)
    assert [recipe["calibration"][key] for key in ("data", "samples", "length")] == [str(project / "rows.jsonl"), 2, 64]
    assert not (project / "built").exists()


def test_several_recipes_go_on_after_a_failure_and_are_not_made_twice(project, run, tmp_path):
    recipes = [project / name for name in ("a.yaml", "missing.yaml", "b.yaml")]
    code, summary = run("run", *recipes)
    assert (code, [one["state"] for one in summary["runs"]]) == (2, ["done", "refused", "done"])
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    code, summary = run("run", *recipes[::2])
    assert (code, [one["state"] for one in summary["runs"]]) == (0, ["up to date"] * 2)
    assert run("plan", recipes[0])[0] == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == written
    moved = project.rename(tmp_path / "checkout")
    assert run("run", moved / "a.yaml")[1]["output"] == str(moved / "built" / "a")


CHANGES = {
    "exclude": lambda folder: (folder / "a.yaml").write_text((folder / "a.yaml").read_text() + "exclude: down_proj"),
    "verify": lambda folder: (folder / "a.yaml").write_text((folder / "a.yaml").read_text().replace("false", "true")),
    "model": lambda folder: edit_config(folder / "model", rms_norm_eps=1e-3),
    "calibration.data": lambda folder: save_tokens(folder / "rows.jsonl", random_tokens(seed=1)),
    "the file model.safetensors": lambda folder: (folder / "built" / "a" / "model.safetensors").write_bytes(b""),
}


@pytest.mark.parametrize("what", CHANGES)
def test_an_output_that_is_out_of_date_is_replaced_only_on_request(what, project, run):
    run("run", project / "a.yaml")
    CHANGES[what](project)
    with pytest.raises(Refused, match=f"differs in {what}"):
        run("run", project / "a.yaml")
    assert run("run", project / "a.yaml", "--update")[0] == 0
    assert not weightsmith.existing_output(weightsmith.load_recipe(project / "a.yaml")).differences


def test_a_saved_recipe_moves_with_its_folder(project, tmp_path):
    weightsmith.save_recipe(weightsmith.load_recipe(project / "a.yaml"), project / "saved.yaml")
    assert str(tmp_path) not in (project / "saved.yaml").read_text()
    moved = project.rename(tmp_path / "checkout")
    assert weightsmith.load_recipe(moved / "saved.yaml") == weightsmith.load_recipe(moved / "a.yaml")


def test_the_limit_holds_for_verify_and_for_an_output_that_is_up_to_date(llama, out, run):
    convert(llama, out, format="int8_wo")
    with pytest.raises(Failed, match="--max-kl allows 1e-09"):
        run("verify", out, "--max-kl", "1e-9")
    kl = read_json(out / "weightsmith-report.json")["quality"]["kl"]
    recipe = recipe_for(llama, format="int8_wo", output=str(out), verify=True)
    assert not weightsmith.existing_output(recipe.changed(max_kl=kl)).differences
    with pytest.raises(Failed, match="above the limit"):
        weightsmith.existing_output(recipe.changed(max_kl=kl / 2))


def test_a_limit_that_cannot_be_checked_is_refused_before_the_work(llama, out, tmp_path):
    with pytest.raises(Refused, match="--no-verify skips"):
        convert(llama, out, format="int8_wo", max_kl=1)
    with pytest.raises(Refused, match="without a tokenizer"):
        convert(save_tiny(tmp_path / "bare", tokenizer=False), out, format="int8_wo", max_kl=1, verify=True)
    assert not out.exists()


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["srve", "out"], "'serve'"),
        (["upload", "out", "me/x"], "'push'"),
        (["xyzzy", "out"], "The commands are attach"),
    ],
)
def test_an_unknown_command_names_the_nearest(words, fix, run):
    with pytest.raises(Refused, match=f"There is no command '{words[0]}'.*{fix}"):
        run(*words)


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "fp8", "kv_cache": "fp8"},
        {"format": "W4A16", "layer_format": "down_proj=int8_wo", "exclude": "layers.0.mlp.*"},
        {"format": "auto", "max_size": 1_300_000},
        {"format": "int8_sq", "runtime": "trtllm-engine", "tp": 2},
    ],
    ids=lambda settings: settings["format"],
)
def test_what_a_job_pins_does_not_make_its_own_output_out_of_date(settings, llama, out):
    recipe = recipe_for(llama, output=str(out), calibration={"samples": 2}, **settings)
    weightsmith.convert(recipe)
    assert weightsmith.existing_output(recipe).differences == []
    assert weightsmith.existing_output(weightsmith.load_recipe(out)).differences == []
