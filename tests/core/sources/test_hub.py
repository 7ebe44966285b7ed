"""The Hub's client reads its address when it is imported, so these tests run the command."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.command import weightsmith
from support.families import build_case
from support.hub import COMMIT
from weightsmith import jobs, load_recipe

NAME = "owner/tiny"
QUICKLY = ("--format", "full_prec", "--no-verify")


@pytest.fixture
def served(hub, own_llama):
    shutil.copy(own_llama / "model.safetensors", own_llama / "consolidated.safetensors")
    (own_llama / "pytorch_model.bin").write_bytes(b"a second copy of the weights")
    hub.repositories[NAME] = own_llama
    return hub


def test_the_plan_is_exact_without_weights_and_the_job_fetches_only_what_it_needs(served, out):
    planned = json.loads(weightsmith("plan", NAME, *QUICKLY, "--json").stdout)
    assert served.downloads == ["config.json", "tokenizer_config.json"]

    weightsmith("convert", NAME, "-o", out, *QUICKLY)
    assert planned["files"] == {name: (out / name).stat().st_size for name in planned["files"]}
    assert not {"consolidated.safetensors", "pytorch_model.bin"} & set(served.downloads)
    assert load_recipe(out).revision == COMMIT
    downloaded = [event.done for event in jobs.find_job().follow() if getattr(event, "stage", "") == "download"]
    assert len(downloaded) > 2
    assert downloaded[-1] == planned["download_bytes"] > 0


def test_pickles_in_a_subfolder_are_planned_from_a_few_ranges_of_their_bytes(hub, tmp_path, out):
    hub.repositories[NAME] = folder = build_case("vila", tmp_path / "vila").folder
    torch.save(load_file(folder / "llm/model.safetensors"), folder / "llm/pytorch_model.bin")
    (folder / "llm/model.safetensors").unlink()
    shutil.rmtree(folder / "mm_projector")
    planned = json.loads(weightsmith("plan", NAME, *QUICKLY, "--json").stdout)
    assert hub.downloads == ["config.json", "llm/config.json"]
    assert not any("no weights" in warning for warning in planned["warnings"])

    weightsmith("convert", NAME, "-o", out, *QUICKLY)
    assert planned["files"] == {name: (out / name).stat().st_size for name in planned["files"]}
    assert {"llm/model.safetensors", "vision_tower/model.safetensors"} <= planned["files"].keys()


def test_a_token_opens_a_gated_model_and_is_stored_nowhere(served, out):
    served.tokens[NAME] = token = "a-made-up-token"
    assert "gated" in weightsmith("inspect", NAME, exit_code=2).stderr
    weightsmith("convert", NAME, "-o", out, "--token", token, "--detach", *QUICKLY)
    weightsmith("attach")
    written = [*out.iterdir(), *Path(os.environ["XDG_STATE_HOME"]).rglob("*.*")]
    assert not [path for path in written if token.encode() in path.read_bytes()]


def test_a_hub_dataset_is_streamed_and_pinned(hub, llama, tmp_path, out):
    (folder := tmp_path / "dataset").mkdir()
    rows = (json.dumps({"id": n, "story": f"Story number {n} is about a lighthouse."}) for n in range(200))
    (folder / "validation.jsonl").write_text("\n".join(rows))
    hub.repositories["owner/stories"] = folder
    data = ("--calib", "owner/stories", "--calib-split", "validation", "--calib-column", "story", "--calib-samples", 4)
    report = weightsmith("convert", llama, "-o", out, "--format", "int4_awq", "--no-verify", "--json", *data).stdout
    assert json.loads(report)["calibration_tokens"] == 4 * 64
    assert load_recipe(out).calibration.revision == COMMIT
