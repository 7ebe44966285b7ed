import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import convert, plan, weight_bytes
from weightsmith import Refused


class Trap:
    def __reduce__(self):
        return os.mkdir, (str(Path("sprung").absolute()),)


def sharded(state, folder):
    files = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def as_views(state, folder):
    """Column-major, and partway into a larger storage."""
    views = {name: torch.stack([t.t() * 0, t.t()])[1].t() for name, t in state.items() if name != "lm_head.weight"}
    torch.save(views, folder / "weights.pt")


SAVERS = {
    "plain": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "before-1.6": lambda state, folder: torch.save(
        state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
    "sharded": sharded,
    "views": as_views,
    "from-a-trainer": lambda state, folder: torch.save(
        {"state_dict": state, "args": argparse.Namespace(lr=[1]), "hook": Trap()}, folder / "last.ckpt"
    ),
}


@pytest.fixture
def pickled(deep_llama, tmp_path):
    def save(saver):
        folder = shutil.copytree(deep_llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(argparse.Namespace(), folder / "training_args.bin")
        state = AutoModelForCausalLM.from_pretrained(deep_llama).state_dict()
        if saver is sharded:  # two files cannot share a tensor
            del state["lm_head.weight"]
        saver(state, folder)
        return folder

    return save


@pytest.mark.parametrize("kind", SAVERS)
def test_a_pickle_converts_to_the_bytes_of_its_safetensors_twin_and_runs_nothing(kind, pickled, deep_llama):
    convert(pickled(SAVERS[kind]), "pickled", format="int8_wo")
    convert(deep_llama, "twin", format="int8_wo")
    assert weight_bytes("pickled") == weight_bytes("twin")
    assert not Path("sprung").exists()


@pytest.mark.parametrize("kind", ["plain", "before-1.6"])
def test_a_cut_off_pickle_is_refused_by_the_plan(kind, pickled):
    path = pickled(SAVERS[kind]) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(Refused, match="not a whole PyTorch checkpoint"):
        plan(path.parent)


def test_a_pickled_model_object_and_a_choice_of_checkpoints_are_explained(pickled):
    folder = pickled(lambda state, folder: torch.save(torch.nn.Linear(1, 1), folder / "a.pt"))
    with pytest.raises(Refused, match="holds no state dict"):
        plan(folder)
    shutil.copy(folder / "a.pt", folder / "b.pt")
    with pytest.raises(Refused, match=r"several checkpoints: a\.pt and b\.pt"):
        plan(folder)
