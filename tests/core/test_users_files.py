"""Nothing of the user's is deleted or overwritten, and no finished layer is thrown away unasked."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import weightsmith
from support.checkpoints import QUICK, convert, plan, read_json, weight_bytes
from support.command import weightsmith as run
from support.interrupting import first_step, interrupted
from support.models import save_tiny
from weightsmith import Failed, Progress, Recipe, Refused, output_folder, save_recipe


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def add_users_files(folder):
    (folder / "finetune").mkdir(parents=True)
    (folder / "thesis.tex").write_text("chapter 1")
    (folder / "finetune" / "model.safetensors").write_text("weeks of training")
    return {"thesis.tex": b"chapter 1", "finetune/model.safetensors": b"weeks of training"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_folder_that_is_no_output_of_ours_is_never_replaced(overwrite, llama, out):
    theirs = add_users_files(out)
    with pytest.raises(Refused, match=r"finetune and thesis.tex, which weightsmith did not write"):
        convert(llama, out, format="int8_wo", overwrite=overwrite)
    assert contents(out) == theirs


def test_overwriting_replaces_only_the_files_that_we_wrote(llama, tmp_path, out):
    convert(llama, out, format="fp8_dynamic", target="modelopt")
    theirs = add_users_files(out)
    assert (out / "hf_quant_config.json").exists()
    convert(llama, out, format="int8_wo", overwrite=True)
    convert(llama, tmp_path / "clean", format="int8_wo")
    assert contents(out).keys() == contents(tmp_path / "clean").keys() | theirs.keys()
    assert contents(out).items() >= theirs.items()
    assert weight_bytes(out) == weight_bytes(tmp_path / "clean")


@pytest.mark.parametrize("name", ["README.md", "generation_config.json", "hf_quant_config.json"])
def test_a_file_that_the_user_edited_or_that_is_in_the_way_stops_the_overwriting(name, llama, out):
    convert(llama, out, format="int8_wo")
    path = out / name
    path.write_bytes(path.read_bytes().swapcase() if path.exists() else b"mine")
    before = contents(out)
    with pytest.raises(Refused, match=f"would lose {name}"):
        convert(llama, out, format="fp8_dynamic", target="modelopt", overwrite=True)
    assert contents(out) == before


def test_a_file_that_arrives_during_the_job_is_kept_and_so_is_the_work(deep_llama, out):
    def listen(event):
        if getattr(event, "detail", "") == "head":
            out.mkdir()
            (out / "config.json").write_text("mine")

    with pytest.raises(Failed, match="finished layers are kept"):
        convert(deep_llama, out, format="int8_wo", overwrite=True, on_event=listen)
    assert contents(out) == {"config.json": b"mine"}
    (out / "config.json").unlink()
    assert first_step(deep_llama, out, format="int8_wo") == 8


def test_a_report_cannot_name_files_outside_its_folder(llama, tmp_path, out):
    convert(llama, out, format="int8_wo")
    (tmp_path / "outside.safetensors").write_text("mine")
    report = read_json(out / "weightsmith-report.json")
    report["files"]["../outside.safetensors"] = 4
    (out / "weightsmith-report.json").write_text(json.dumps(report))
    convert(llama, out, format="fp8_dynamic", overwrite=True)
    assert (tmp_path / "outside.safetensors").read_text() == "mine"


def test_a_source_of_links_into_the_output_is_refused(llama, tmp_path, out):
    convert(llama, out, format="full_prec")
    (links := tmp_path / "links").mkdir()
    for name in ("config.json", "model.safetensors"):
        (links / name).symlink_to(out / name)
    with pytest.raises(Refused, match="would replace the source model"):
        convert(links, out, format="int8_wo", overwrite=True)


def test_a_users_folder_under_the_staging_name_is_left_alone(llama, tmp_path, out):
    theirs = add_users_files(tmp_path / ".out.partial")
    with pytest.raises(Refused, match="in the way"):
        convert(llama, out, format="int8_wo", overwrite=True)
    assert contents(tmp_path / ".out.partial") == theirs


@pytest.mark.parametrize("text", ["learning_rate: 1e-4\nmodel: owner/name\n", "model: owner/name\n", "notes"])
def test_saving_a_recipe_overwrites_no_other_file(text, llama, tmp_path, out):
    (path := tmp_path / "train.yaml").write_text(text)
    assert "is not a recipe" in run("convert", llama, "-o", out, "--save-recipe", path, exit_code=2).stderr
    assert (path.read_text(), out.exists()) == (text, False)


def test_saving_a_recipe_replaces_an_earlier_one():
    save_recipe(Recipe(model="owner/one"), "r.yaml")
    assert weightsmith.load_recipe(save_recipe(Recipe(model="owner/two"), "r.yaml")).model == "owner/two"


@pytest.mark.parametrize("change", [{"gpu": None}, {"runtime": "sglang"}, {"tp": 2}, {"context_length": 32}])
def test_a_job_resumes_under_options_that_change_no_byte(change, deep_llama, tmp_path, out):
    settings = {"format": "int4_awq", "calibration": QUICK, "gpu": "H100"}
    interrupted(deep_llama, out, **settings)
    assert first_step(deep_llama, out, **settings | change) == 4
    convert(deep_llama, tmp_path / "whole", **settings | change)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


def test_a_job_resumes_from_a_copy_of_its_source(deep_llama, tmp_path, out):
    interrupted(deep_llama, out, format="int8_wo")
    assert first_step(shutil.copytree(deep_llama, tmp_path / "moved"), out, format="int8_wo") == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"format": "fp8"}, r"format \(it was int4_awq\)"),
        ({"calibration": QUICK | {"seed": 1}}, "calibration seed"),
        ({"exclude": ["down_proj"]}, "the tensors to write"),
    ],
)
def test_finished_layers_are_discarded_only_on_request(change, named, deep_llama, out):
    settings = {"format": "int4_awq", "calibration": QUICK}
    interrupted(deep_llama, out, **settings)
    before = contents(out.with_name(".out.partial"))
    assert not plan(deep_llama, output=str(out), **settings | change).ok
    with pytest.raises(Refused, match=f"{named}.*--overwrite"):
        convert(deep_llama, out, **settings | change)
    assert contents(out.with_name(".out.partial")) == before
    assert first_step(deep_llama, out, overwrite=True, **settings | change) == 0


def test_a_source_whose_permissions_change_during_the_job_is_the_same_source(own_llama, out):
    def listen(event):
        if isinstance(event, Progress) and event.stage == "convert":
            (own_llama / "model.safetensors").chmod(0o600)
            (own_llama / "model.safetensors").touch()

    assert convert(own_llama, out, format="int8_wo", on_event=listen).format == "int8_wo"


def test_an_empty_mount_point_is_written_into(llama, tmp_path, out, monkeypatch):
    """As on a bind mount, nothing can be renamed onto it, or between it and the folder around it."""
    out.mkdir()
    rename = os.rename

    def confined(old, new):
        if Path(new) == out or Path(old).is_relative_to(out) != Path(new).is_relative_to(out):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        rename(old, new)

    monkeypatch.setattr(os, "rename", confined)
    monkeypatch.setattr(Path, "is_mount", lambda path: path == out)
    interrupted(llama, out, at=2, format="int8_wo")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert first_step(llama, out, format="int8_wo") == 2
    files = {*read_json(out / "weightsmith-report.json")["files"], "weightsmith.yaml", "weightsmith-report.json"}
    assert {path.name for path in out.iterdir()} == files


def test_the_folder_and_its_files_keep_their_permissions(llama, out):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    out.mkdir(0o700)
    interrupted(llama, out, at=2, format="int8_wo")
    assert mode(output_folder.staging_folder(out)) == 0o700
    convert(llama, out, format="int8_wo")
    (out / "model.safetensors").chmod(0o400)
    convert(llama, out, format="fp8_dynamic", overwrite=True)
    assert (mode(out), mode(out / "model.safetensors")) == (0o700, 0o400)


def test_a_job_that_dies_while_its_files_move_in_leaves_nothing_that_loads_and_then_completes(tmp_path, out):
    source, move, moved = save_tiny(tmp_path / "source", hidden_size=64), shutil.move, []

    def dying(*paths):
        if len(moved) == 2:
            raise KeyboardInterrupt
        moved.append(move(*paths))

    convert(source, out, format="full_prec")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", dying)
        convert(source, out, format="int8_wo", overwrite=True)
    assert not (out / "config.json").exists()
    convert(source, out, format="int8_wo", overwrite=True)
    convert(source, tmp_path / "clean", format="int8_wo")
    assert (contents(out).keys(), weight_bytes(out)) == (contents(tmp_path / "clean").keys(), weight_bytes("clean"))
