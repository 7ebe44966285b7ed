"""An output gives away nothing about the machine that made it, and its records still do their work."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import weightsmith
from support.checkpoints import QUICK, convert, plan, read_json, weight_bytes
from support.command import weightsmith as run
from support.models import edit_config, random_tokens, save_tokens
from support.tensors import edited
from weightsmith import Notice, Refused, load_recipe


@pytest.fixture
def home(llama, tmp_path):
    """A source and a calibration file under telling names, with the paths that a trainer leaves in them."""
    folder = tmp_path / "home" / "alice"
    source = shutil.copytree(llama, folder / "acme-secret")
    edit_config(source, _name_or_path=str(folder / "base"))
    settings = read_json(source / "tokenizer_config.json") | {"name_or_path": str(source)}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    save_tokens(folder / "patients.jsonl", random_tokens())
    return folder


def convert_at(home, **settings):
    calibration = {"data": str(home / "patients.jsonl"), "samples": 40, "length": 64}  # more than it has
    convert(home / "acme-secret", home / "out", calibration=calibration, **settings)
    return home / "out"


def leaks(folder, *words):
    return {(path.name, word) for path in folder.rglob("*") for word in words if word.encode() in path.read_bytes()}


@pytest.mark.parametrize("settings", [{}, {"runtime": "trtllm-engine"}], ids=["default", "rank files"])
def test_no_file_of_an_output_holds_a_local_path_or_name(settings, home, tmp_path):
    (home / "acme-secret" / "salaries.csv").touch()
    out = convert_at(home, tokenizer=str(home / "acme-secret"), verify=True, **settings)
    private = (str(tmp_path), "alice", "acme-secret", "patients", "salaries")
    assert not leaks(out, *private)
    weightsmith.verify(out, home / "patients.jsonl")
    assert not leaks(out, *private)


def test_only_what_the_model_needs_is_copied_and_the_rest_is_named(own_llama, out):
    files = {
        "modeling_own.py": "from .rope import x\nfrom . import norms\n",
        "rope.py": "",
        "norms.py": "",
        "LICENSE": "",
    }
    stray = ("train.py", "api_tokens.json", "license_key.txt", "chat_template.bak", "notice_to_staff.txt")
    for name, text in (files | dict.fromkeys(stray, "{}")).items():
        (own_llama / name).write_text(text)
    notes = convert(edit_config(own_llama, auto_map={"AutoModel": "modeling_own.Own"}), out, format="int8_wo").notes
    assert {path.name for path in out.iterdir()} & {*files, *stray} == set(files)
    assert "Also copied from the source: modeling_own.py, norms.py and rope.py." in notes
    assert any(note.startswith("Not copied") and all(name in note for name in stray) for note in notes)


def test_an_embedding_model_keeps_its_pooling_files(own_llama, out):
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    files = {"modules.json": json.dumps(modules), "1_Pooling/config.json": '{"pooling_mode_lasttoken": true}'}
    files["config_sentence_transformers.json"] = '{"prompts": {}}'
    (own_llama / "1_Pooling").mkdir()
    for name, text in files.items():
        (own_llama / name).write_text(text)
    convert(own_llama, out, format="int8_wo")
    assert {name: (out / name).read_text() for name in files} == files


def test_the_cards_command_works_as_printed_in_a_copy_of_the_output(home, tmp_path, monkeypatch):
    out = convert_at(home)
    copy, before = shutil.copytree(out, tmp_path / "elsewhere" / "copy"), (out / "weightsmith-report.json").read_text()
    monkeypatch.chdir(copy)
    command = shlex.split(re.search(r"`weightsmith (run [^`]*)`", (copy / "README.md").read_text())[1])
    again = Path(json.loads(run(*command, "--json").stdout)["output"])
    assert (again.parent, weight_bytes(again)) == (copy.parent, weight_bytes(out))
    assert (out / "weightsmith-report.json").read_text() == before

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert "--model" in run(*command, exit_code=2).stderr
    assert "add `--model PATH --calib PATH`" in (copy / "README.md").read_text()
    moved = ("--model", home / "acme-secret", "--calib", home / "patients.jsonl")
    assert "has changed" not in run(*command, *moved, "-o", tmp_path / "there").stderr
    assert weight_bytes(tmp_path / "there") == weight_bytes(out)


def test_a_recipe_saved_with_a_conversion_is_pinned_like_the_outputs_own(llama, tmp_path, out):
    run("convert", llama, "-o", out, "--calib-samples", 4, "--no-verify", "--save-recipe", "saved.yaml")
    saved = load_recipe("saved.yaml")
    assert len(saved.calibration.sha256) == 64
    assert saved.model_dump() == load_recipe(out).model_dump()


def test_a_recipe_whose_source_has_changed_by_one_weight_says_so(own_llama, tmp_path, out):
    def warnings(folder):
        events = []
        weightsmith.convert(load_recipe(out), tmp_path / folder, on_event=events.append)
        return [event.text for event in events if isinstance(event, Notice) and event.warning]

    convert(own_llama, out, format="int8_wo")
    assert warnings("same") == []
    with edited(own_llama) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][77, 5] += 1
    assert "has changed since the recipe was saved" in warnings("changed")[0]
    assert "has changed since" in read_json(tmp_path / "changed" / "weightsmith-report.json")["warnings"][0]


def test_verifying_needs_neither_the_calibration_data_nor_a_record_of_the_source(home, tmp_path, monkeypatch):
    out = convert_at(home)
    (home / "patients.jsonl").unlink()
    kl = weightsmith.verify(out).quality.kl
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(Refused, match="--source"):
        weightsmith.verify(out)
    assert weightsmith.verify(out, source=home / "acme-secret").quality.kl == pytest.approx(kl)


@pytest.mark.parametrize("names_source", [False, True])
def test_verifying_later_updates_the_report_and_the_card(names_source, llama, tmp_path, out):
    convert(llama, out, calibration=QUICK)
    convert(llama, tmp_path / "verified", calibration=QUICK, verify=True)
    assert "not measured" in (out / "README.md").read_text()
    weightsmith.verify(out, source=llama if names_source else None)
    assert (out / "README.md").read_text() == (tmp_path / "verified" / "README.md").read_text()
    found, expected = (read_json(f / "weightsmith-report.json")["quality"] for f in (out, tmp_path / "verified"))
    assert found == pytest.approx(expected)
    assert weightsmith.plan(load_recipe(out), overwrite=True).ok


def test_verifying_keeps_what_the_user_added_to_the_card(llama, out):
    convert(llama, out, format="int8_wo")
    (out / "README.md").write_text((out / "README.md").read_text() + "My own words.\n")
    weightsmith.verify(out)
    card = (out / "README.md").read_text()
    assert card.endswith("My own words.\n") and "not measured" not in card
    assert "README.md" in str(weightsmith.plan(load_recipe(out), overwrite=True).problems)


def test_a_measure_against_another_source_is_not_recorded(llama, own_llama, out):
    convert(llama, out, format="int8_wo")
    with edited(own_llama) as tensors:
        tensors["model.norm.weight"] *= 1.1
    assert weightsmith.verify(out, source=own_llama).quality.kl > 0
    assert read_json(out / "weightsmith-report.json")["quality"] is None


def test_a_stored_recipe_of_version_1_keeps_its_runtime_and_target(llama, tmp_path):
    def route(text):
        (tmp_path / "r.yaml").write_text(f"model: {llama}\n{text}")
        planned = weightsmith.plan(load_recipe("r.yaml"))
        return planned.runtime, planned.recipe.target

    assert route("version: 1") == ("trtllm", "modelopt")
    assert route("version: 1\nruntime: vllm") == ("vllm", "modelopt")
    assert route("") == ("vllm", "compressed-tensors")
    assert plan(llama, runtime="sglang").recipe.target == "compressed-tensors"
