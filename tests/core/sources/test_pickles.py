import argparse
import io
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.checkpoints import convert, plan, weight_bytes
from weightsmith import Refused
from weightsmith.sources.pickle import unpickling
from weightsmith.sources.pickle.index import PickleIndex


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


def as_parameter(tensor):
    parameter = torch.nn.Parameter(tensor)
    parameter.tensor_model_parallel = True
    return parameter


SAVERS = {
    "plain": lambda state, folder: torch.save(state, folder / "pytorch_model.bin"),
    "before-1.6": lambda state, folder: torch.save(
        state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False
    ),
    "before-1.6-beside-other-types": lambda state, folder: torch.save(
        {"model": state, "more": [torch.ones(3, dtype=kind) for kind in (torch.int16, torch.complex64) * 4]},
        folder / "model.pt",
        _use_new_zipfile_serialization=False,
    ),
    "wrapped-parameters-in-protocol-5": lambda state, folder: torch.save(
        {f"module._orig_mod.{name}": as_parameter(t) for name, t in state.items() if name != "lm_head.weight"},
        folder / "model.pth",
        pickle_protocol=5,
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


def test_a_file_that_is_named_is_the_one_that_is_read(pickled, deep_llama):
    folder = pickled(sharded)
    torch.save(AutoModelForCausalLM.from_pretrained(deep_llama).state_dict(), folder / "best.pt")
    shutil.copy(deep_llama / "model.safetensors", folder / "step-9.safetensors")
    for file in ("best.pt", "step-9.safetensors"):
        assert list(plan(folder / file).model.weight_files) == [file]
    convert(folder / "best.pt", "named", format="full_prec")
    convert(deep_llama, "twin", format="full_prec")
    assert weight_bytes("named") == weight_bytes("twin")
    (folder / "step-9.safetensors").unlink()
    assert len(plan(folder / "pytorch_model-1.bin").model.weight_files) == 2
    with pytest.raises(Refused, match="not a checkpoint of any kind"):
        plan(folder / "tokenizer.json")
    with pytest.raises(Refused, match=r"no config\.json beside it"):
        plan(shutil.copy(folder / "best.pt", "alone.pt"))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\x8e" + (2**60).to_bytes(8, "little"), "longer than the limit"),  # asks for that much memory
        (b"N" * 2**20, "longer than the limit"),
        (b"Nr\xff\xff\xff\xff.", "does not start as one"),  # a memo of four billion places
        (b"}N" + b"\x85" * 200_000 + b"Ns.", "does not start as one"),  # hashing this key overflows the stack
        (b"(ios\nmkdir\n.", "instruction INST"),
    ],
    ids=range(5),
)
def test_a_pickle_made_to_exhaust_its_reader_is_refused(content, said, monkeypatch):
    monkeypatch.setattr(unpickling, "LARGEST_PICKLE", 2**18)
    with pytest.raises(Refused, match=said):
        PickleIndex(io.BytesIO(content), "x.pt")


@pytest.mark.parametrize("protocol", [2, 5])
def test_fuzzing_gives_tensors_within_the_file_or_a_refusal(protocol):
    saved, chance, refused = io.BytesIO(), random.Random(protocol), 0
    state = torch.nn.Linear(3, 2).state_dict()
    torch.save(state, saved, pickle_protocol=protocol, _use_new_zipfile_serialization=False)  # it has no checksum
    for _ in range(1500):
        content = bytearray(saved.getvalue())
        content[chance.randrange(len(content))] = chance.choice((chance.randrange(256), chance.choice(content)))
        try:
            index = PickleIndex(stream := io.BytesIO(content), "x.pt")
        except Refused:
            refused += 1
        else:
            floats = [tensor for tensor in index.tensors.values() if tensor.dtype == "F32"]
            assert all(index.start(stream, tensor) + tensor.span <= len(content) for tensor in floats)
    assert 0 < refused < 1500
