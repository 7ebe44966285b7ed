"""Two processes on gloo, against one."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import QUICK, convert, distance, our_logits, plan, weight_bytes
from support.children import running_children
from support.command import WEIGHTSMITH
from support.families import VOCABULARY, build_case
from support.models import random_tokens, save_tokens
from weightsmith import Failed, Progress


def test_two_devices_reach_the_one_process_result_also_when_resumed(tmp_path):
    case = build_case("qwen2-moe", tmp_path / "model")
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(25, 32, VOCABULARY))
    settings = {"format": "int8_sq", "target": "compressed-tensors", "kv_cache": "fp8", "calibration": calibration}
    convert(case.folder, "one", **settings)

    def lose_the_worker(event):
        if isinstance(event, Progress) and (event.stage, event.done) == ("convert", 2):
            running_children("conversion.worker")[0].kill()

    with pytest.raises(Failed, match="same command goes on"):
        convert(case.folder, "two", device="cpu,cpu", on_event=lose_the_worker, **settings)
    events = []
    convert(case.folder, "two", device="cpu,cpu", on_event=events.append, **settings)
    assert any("Resuming after layer 1" in getattr(event, "text", "") for event in events)

    one, two = (load_file(f"{name}/model.safetensors") for name in ("one", "two"))
    codes = [(one[name] == two[name]).float().mean() for name in one if one[name].dtype == torch.int8]
    assert torch.stack(codes).median() > 0.98
    errors = [distance(*reversed(our_logits(name, case.tokens))) for name in ("one", "two")]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)


def test_torchrun_gives_the_bytes_of_one_process_in_fp8(llama, out):
    convert(llama, "one", calibration=QUICK | {"batch_size": 4})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--calib-samples=8", "--calib-length=64", "--calib-batch-size=4", "--device=cpu", "--no-verify"]
    command = [*launcher, "--nproc-per-node=2", "--no-python", WEIGHTSMITH, "convert", llama, "-o", out, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert weight_bytes(out) == weight_bytes("one")


def test_what_a_team_cannot_share_is_said_beforehand(llama):
    assert "one device" in str(plan(llama, device="cpu,cpu", format="int4_awq", method="modelopt").problems)
    assert "only the first device" in str(plan(llama, device="cpu,cpu", format="int8_wo").warnings)
