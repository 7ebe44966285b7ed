"""What keeps memory at about one layer: pieces, states on disk, budgets, and shards that come and go."""

import threading

import pytest
import torch

from support.checkpoints import QUICK, convert, plan, weight_bytes
from support.models import save_tiny
from support.remote import Remote, connection_lost
from weightsmith import Failed, Progress
from weightsmith.conversion import copying
from weightsmith.formats import methods, quantize
from weightsmith.models import linear
from weightsmith.planning.estimates import workload
from weightsmith.sources import opening, tensors


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "full_prec", "dtype": "bfloat16", "target": "trtllm-ranks", "tp": 2, "parallel_embedding": True},
        {"format": "int4_awq", "lm_head": "int4_awq", "method": "gptq", "target": "modelopt"},
        {"format": "nvfp4", "lm_head": "fp8", "method": "gptq", "target": "compressed-tensors"},
    ],
)
def test_the_size_of_the_pieces_changes_no_byte(settings, llama, monkeypatch):
    convert(llama, "whole", calibration=QUICK, **settings)
    monkeypatch.setattr(copying, "_WEIGHTS_AT_A_TIME", 5000)
    for table, size in ((quantize._WEIGHTS_AT_A_TIME, 5000), (linear._PIECE, 2**16), (workload.STATES_IN_MEMORY, 0)):
        monkeypatch.setitem(table, "cpu", size)
    convert(llama, "pieces", calibration=QUICK, **settings)
    assert weight_bytes("pieces") == weight_bytes("whole")


def test_error_feedback_in_pieces_gives_the_same_codes_but_for_near_ties(llama, monkeypatch):
    convert(llama, "whole", format="int4_awq", calibration=QUICK)
    monkeypatch.setitem(methods.GPTQ_WEIGHTS_AT_ONCE, "cpu", 50_000)
    convert(llama, "pieces", format="int4_awq", calibration=QUICK)
    one, other = (torch.tensor(list(weight_bytes(name)["model.safetensors"])) for name in ("whole", "pieces"))
    assert (one != other).float().mean() < 0.005


def test_no_table_or_head_is_ever_read_whole(llama, out, monkeypatch):
    read_at, heights = tensors.read_at, []
    monkeypatch.setattr(copying, "_WEIGHTS_AT_A_TIME", 5000)
    monkeypatch.setattr(tensors, "read_at", lambda *given: heights.append(given[1][0]) or read_at(*given))
    convert(llama, out, calibration=QUICK)
    assert 512 in heights
    assert 384 not in heights


def test_a_budget_picks_a_smaller_batch_or_refuses_with_both_figures(tmp_path):
    """TRT#1849: the model is 15 GiB, and one layer fits."""
    (tmp_path / "config.json").write_text('{"model_type": "llama", "intermediate_size": 14336, "dtype": "bfloat16"}')
    usual = workload.estimate_workload((free := plan(tmp_path)).recipe, free.model, on_gpu=False).ram_bytes
    assert usual < free.model.size / 5
    assert plan(tmp_path, max_memory=usual).recipe.calibration.batch_size == 4
    assert "needs about 1." in str(plan(tmp_path, max_memory="1GiB").problems)
    assert plan(tmp_path, max_memory=usual, calibration={"batch_size": 16}).problems


@pytest.fixture
def remote(tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "tie_word_embeddings": True}
    remote = Remote(save_tiny(tmp_path / "far", shard="70KB", **sizes), tmp_path / "cache")
    monkeypatch.setattr(opening, "open_repository", lambda name, *_: (remote, None))
    return remote


def test_layers_are_converted_while_later_shards_download(remote, out):
    converting, waited = threading.Event(), []
    remote.before_fetch = lambda file: len(remote.fetched) == 5 and waited.append(converting.wait(60))
    convert("owner/model", out, on_event=lambda event: getattr(event, "name", "") and converting.set(), format="mxfp8")
    assert waited == [True]


def test_a_lost_download_keeps_the_finished_layers(remote, out):
    def lose(file):
        if len(remote.fetched) == 5:
            raise connection_lost()

    remote.before_fetch, events = lose, []
    with pytest.raises(Failed, match=r"Could not reach the Hub.*same command"):
        convert("owner/model", out, calibration=QUICK)
    remote.before_fetch = lambda file: None
    convert("owner/model", out, calibration=QUICK, on_event=events.append)
    assert next(event.done for event in events if isinstance(event, Progress) and event.stage == "convert") > 2


def test_only_the_shards_in_use_are_kept_on_request(remote, tmp_path):
    settings = {"target": "trtllm-ranks", "calibration": QUICK, "verify": True}
    report = convert("owner/model", "few", discard_shards=True, **settings)
    assert (remote.most_held <= 4 < len(set(remote.fetched)), list(remote.cache.iterdir())) == (True, [])
    assert convert("owner/model", "all", **settings).quality == report.quality
    assert weight_bytes("few") == weight_bytes("all")
    convert("owner/model", "again", discard_shards=True, **settings)
    assert len(list(remote.cache.iterdir())) == len(set(remote.fetched))  # they were there before that job
