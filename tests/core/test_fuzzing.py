"""Whatever our parsers are given, they return a result or raise our own error."""

import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from support.checkpoints import plan
from support.families import ARCTIC, IN_TRANSFORMERS, QWEN1, REFINED_WEB
from support.models import save_config
from weightsmith import Recipe, Refused, load_recipe
from weightsmith.data.data_files import DataFile, file_documents
from weightsmith.data.documents import Chat, Text, Tokens
from weightsmith.models.declared import FAMILIES
from weightsmith.models.family import Config
from weightsmith.sources.repository import read_headers

WEIGHTS = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.float16)}, {"format": "pt"})
RECIPE = (
    b"model: &m a/b\ntokenizer: *m\ntp: 2\nexclude: ['*.x', \"y\"]\ncalibration:\n  samples: 8\nmade_with: {a: b}\n"
)
DOCUMENTS = {
    "a.jsonl": b'{"text": "a\\u00e9"}\n{"messages": [{"role": "user", "content": [{"text": "b"}]}]}\n[1, 2]\n',
    "a.json": b'{"rows": [\n{"input_ids": [1, 2], "attention_mask": [1, 0]},\n"text"]}',
    "a.csv": b'Title\nid,text,input_ids\n1,"a ""b""\nc",\n2,,"[1, 2]"\n',
    "b.jsonl": b'{"instruction": "a", "output": "b", "history": [["c", "d"]], "tools": "[{}]"}\n'
    b'{"body": {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]}}\n',
    "a.txt": "some\r\nwords".encode("utf-16"),
}
ODD_VALUES = [None, 0, -1, 3, 2**39, 0.5, float("nan"), True, "", "x", [], [None], [[]], {}, {"type": []}]
splinters = st.sampled_from([bytes([byte]) for byte in b"\0\n\r \"',:[]{}&*!\\-9\xff"]) | st.binary(max_size=4)


@st.composite
def mutated(draw, content):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        content = content[:at] + draw(splinters) + content[at + draw(st.sampled_from([0, 1, 1, 5, 1000])) :]
    return content


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def written(path, content):
    path.write_bytes(content)
    return path


@settings(max_examples=200)
@given(mutated(RECIPE))
def test_a_recipe(scratch, content):
    with suppress(Refused):
        assert isinstance(load_recipe(written(scratch / "r.yaml", content)), Recipe)


@pytest.mark.parametrize("name", DOCUMENTS)
@settings(max_examples=100)
@given(st.data())
def test_calibration_data(scratch, name, data):
    with suppress(Refused):
        documents = file_documents(DataFile.at(written(scratch / name, data.draw(mutated(DOCUMENTS[name])))), None)
        assert all(isinstance(document, Text | Chat | Tokens) for document in documents)


@settings(max_examples=200)
@given(mutated(WEIGHTS))
def test_a_header_is_taken_just_where_the_safetensors_library_takes_it(scratch, content):
    path, ours, theirs = written(scratch / "w.safetensors", content), None, None
    with suppress(Refused):
        ours = {name: list(header.shape) for name, header in read_headers(path).items()}
    with suppress(SafetensorError), safe_open(path, "pt") as file:
        theirs = {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    assert ours == theirs


@settings(max_examples=60)
@given(mutated(json.dumps({"weight_map": dict.fromkeys("ab", "s.safetensors")}).encode()))
def test_an_index(scratch, content):
    folder = save_config(scratch / "indexed", {"model_type": "llama", "num_hidden_layers": 1})
    written(folder / "s.safetensors", WEIGHTS)
    written(folder / "model.safetensors.index.json", content)
    with suppress(Refused):
        assert "lack model.embed_tokens" in str(plan(folder).problems[0])


def keys_read(family, config, monkeypatch):
    """Whatever the family asks its config for, so that a new setting is covered too."""
    asked, typed = set(config), Config._typed
    with monkeypatch.context() as patch:
        patch.setattr(
            Config, "_typed", lambda self, keys, *rest: asked.update(keys.split()) or typed(self, keys, *rest)
        )
        family.describe(Config(config))
    return sorted(asked - {"model_type", "architectures"})


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.title)
def test_any_value_of_any_setting(family, monkeypatch):
    known = dict(IN_TRANSFORMERS.values()) | {"arctic": ARCTIC, "qwen": QWEN1, "RefinedWeb": REFINED_WEB}
    config = known.get(family.model_types[0], {}) | {"model_type": family.model_types[0]}
    keys, dice, outcomes = keys_read(family, config, monkeypatch), random.Random(0), set()
    sections = {name: config.get(name, {}) for name in ("text_config", "llm_cfg", "attn_config") if name in keys}
    sections |= {"rope_scaling": {"type": "yarn", "factor": 2}} if "rope_scaling" in keys else {}
    for key in keys:
        for value in dice.sample(ODD_VALUES, 4):
            for change in ({key: value}, *({name: usual | {key: value}} for name, usual in sections.items())):
                try:
                    outcomes.add(family.describe(Config(config | change)).layers > 0)
                except Refused:
                    outcomes.add("refused")
    assert outcomes == {True, "refused"}
