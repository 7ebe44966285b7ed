"""The check itself: each kind of damage to a good folder has to fail it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import read_json
from support.models import edit_config
from weightsmith.report import Report

from .check import check, simulate
from .process import RUNTIME_NAMES

LINEAR = "model.layers.1.mlp.down_proj"


def with_tensors(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors", backend="pread")
        change(tensors)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    return damage


def unlist_the_excluded(folder):
    settings = read_json(folder / "config.json")["quantization_config"]
    edit_config(folder, quantization_config=settings | {"ignore": ["lm_head"]})


DAMAGE = {
    "missing": (with_tensors(lambda t: t.pop(f"{LINEAR}.weight_scale")), "kept their initial values"),
    "unread": (with_tensors(lambda t: t.update({"model.rotary_emb.inv_freq": torch.ones(4)})), "reached no parameter"),
    "rescaled": (with_tensors(lambda t: t[f"{LINEAR}.weight_scale"].mul_(1.1)), "KL is not the report's"),
    "unlisted": (unlist_the_excluded, "kept their initial values"),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_a_damaged_folder_fails(runtime, kind, loader_of, converted, out):
    loader, (damage, expected) = loader_of(runtime), DAMAGE[kind]
    plan = converted(runtime, "dense", format="fp8_dynamic", exclude=["layers.0.mlp"])
    simulated = simulate(plan, out)
    damage(out)
    faults = check(loader, out, plan, simulated=simulated).faults
    assert any(expected in fault for fault in faults), faults


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_a_command_that_the_runtime_does_not_take_fails(runtime, loader_of, converted, out):
    loader, plan = loader_of(runtime), converted(runtime, "dense", format="int8_wo")
    report = Report.load(out)
    report.model_copy(update={"command": f"{report.command} --no-such-flag"}).save(out)
    assert check(loader, out, plan).faults == ["It did not load: The runtime's argument parser rejected the command."]
