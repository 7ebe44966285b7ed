"""What the first release stored still opens. That release's own code, taken from git, writes it for each test."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import weightsmith
from support.checkpoints import QUICK, convert, recipe_for, weight_bytes
from support.command import weightsmith as run
from support.interrupting import first_step
from weightsmith import jobs, load_recipe

RELEASE = "c0f3b54"
SETTINGS = {"format": "int4_awq", "kv_cache": "fp8", "calibration": QUICK}
SCRIPT = """
import os, sys, weightsmith
from weightsmith import jobs
assert not hasattr(weightsmith.Recipe, "defaults"), "this is not the release"
recipe = weightsmith.Recipe.model_validate_json(sys.argv[1])
jobs.run_here(recipe.changed(output="whole", verify=True))

def stop(event):
    if (getattr(event, "stage", ""), getattr(event, "done", 0)) == ("convert", 4):
        raise KeyboardInterrupt

for name in ("by-command", "by-record"):
    jobs.run_here(recipe.changed(output=name), on_event=stop)
"""


@pytest.fixture(scope="module")
def stored(deep_llama, tmp_path_factory):
    """A folder with a finished output, two interrupted ones, and their job records."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "core"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone lacks the commit {RELEASE}")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    environment = os.environ | {"PYTHONPATH": str(folder / "core"), "XDG_STATE_HOME": str(folder / "state")}
    recipe = recipe_for(deep_llama, **SETTINGS).model_dump_json(exclude_unset=True)
    subprocess.run([sys.executable, "-c", SCRIPT, recipe], cwd=folder, env=environment, check=True)
    return folder


@pytest.fixture
def records(stored, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(stored / "state"))
    return {Path(job.facts["output"]).name: job for job in reversed(jobs.list_jobs())}


def test_its_interrupted_job_resumes_by_the_same_command_to_the_same_bytes(stored, deep_llama):
    assert first_step(deep_llama, stored / "by-command", **SETTINGS) == 4
    assert weight_bytes(stored / "by-command") == weight_bytes(stored / "whole")


def test_its_interrupted_job_resumes_from_its_record(stored, records):
    assert "Resuming after" in run("run", records["by-record"].recipe_path).stderr
    assert weight_bytes(stored / "by-record") == weight_bytes(stored / "whole")


def test_its_report_and_recipe_open_and_give_the_same_files(stored, records, out):
    assert "trtllm-serve" in run("attach", records["whole"].id).stdout
    weightsmith.convert(load_recipe(stored / "whole"), out)
    assert weight_bytes(out) == weight_bytes(stored / "whole")
    now, then = (json.loads((folder / "config.json").read_text()) for folder in (out, stored / "whole"))
    assert now.pop("transformers_weights").startswith("none")  # it makes transformers raise, where it gave noise
    assert now == then


def test_its_output_can_be_verified_and_overwritten(stored, deep_llama, tmp_path):
    copy = tmp_path / "copy"
    subprocess.run(["cp", "-r", stored / "whole", copy], check=True)
    before = weightsmith.Report.load(copy).quality.kl
    assert weightsmith.verify(copy).quality.kl == pytest.approx(before, rel=1e-3)
    convert(deep_llama, copy, format="int8_wo", overwrite=True)
    assert not (copy / "hf_quant_config.json").exists()
