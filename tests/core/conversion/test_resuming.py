import errno
import os

import pytest
import torch

import weightsmith
from support.checkpoints import QUICK, convert, plan, read_json, weight_bytes
from support.interrupting import first_step, interrupted
from support.models import save_tiny
from weightsmith import Batch, Failed, Notice, Refused
from weightsmith.conversion import staging, writer
from weightsmith.conversion.identity import Identity
from weightsmith.models.linear import Linear
from weightsmith.planning import capacity
from weightsmith.planning.estimates.workload import Workload

AWQ = {"format": "int4_awq", "calibration": QUICK}


@pytest.fixture
def deep(tmp_path):
    return save_tiny(tmp_path / "source", num_hidden_layers=5, hidden_size=64, intermediate_size=128)


@pytest.mark.parametrize("format", ["fp8", "int4_awq", "int8_wo"])
def test_an_interrupted_job_goes_on_from_its_last_layer_to_the_same_bytes(format, deep, tmp_path, out):
    whole = convert(deep, tmp_path / "whole", format=format, calibration=QUICK)
    interrupted(deep, out, format=format, calibration=QUICK)
    assert not out.exists()
    assert first_step(deep, out, format=format, calibration=QUICK) == 4
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")
    assert list(read_json(out / "weightsmith-report.json")["layer_errors"].items()) == list(whole.layer_errors.items())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "whole"]


def replace_keeping_size_and_date(source, partial):
    path = source / "model.safetensors"
    stat, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-2] + bytes(2))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda source, partial: (partial / "checkpoint" / "model.safetensors").unlink(),
        lambda source, partial: os.truncate(partial / "checkpoint" / "model.safetensors", 1000),
        lambda source, partial: os.truncate(partial / "bookmark", 2000),
        lambda source, partial: (partial / "bookmark").write_bytes(bytes(100)),
    ],
)
def test_damaged_work_is_never_resumed_into(change, deep, tmp_path, out):
    interrupted(deep, out, **AWQ)
    change(deep, tmp_path / ".out.partial")
    assert first_step(deep, out, **AWQ) == 0


def test_a_changed_source_is_never_resumed_into(deep, out):
    interrupted(deep, out, **AWQ)
    replace_keeping_size_and_date(deep, None)
    with pytest.raises(Refused, match="differs from it in the content of the model"):
        convert(deep, out, **AWQ)
    assert first_step(deep, out, overwrite=True, **AWQ) == 0


def test_a_source_that_changes_while_it_is_read_fails_the_job(deep, out):
    def listen(event):
        if getattr(event, "detail", "") == "head":
            replace_keeping_size_and_date(deep, None)

    with pytest.raises(Failed, match="changed while they were read"):
        convert(deep, out, format="int8_wo", on_event=listen)
    assert not out.exists()


def test_running_out_of_memory_after_the_last_layer_repeats_no_calibration(deep, out, monkeypatch):
    """TRT#1964."""
    with monkeypatch.context() as patch, pytest.raises(Failed, match="ran out of memory"):
        patch.setattr(
            "weightsmith.conversion.convert.write_side_files", lambda *_: torch.empty(2**60, dtype=torch.uint8)
        )
        convert(deep, out, **AWQ)
    events = []
    convert(deep, out, on_event=events.append, **AWQ)
    assert Notice("Resuming after head.") in events
    assert not [event for event in events if isinstance(event, Batch)]


def test_batches_shrink_when_memory_runs_out_and_the_saved_recipe_repeats_that(deep, tmp_path, out, monkeypatch):
    forward, sizes, events = Linear.forward, [], []

    def tight(linear, inputs):
        sizes.append(len(inputs))
        if len(inputs) > 2 and len(sizes) > 14:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(linear, inputs)

    monkeypatch.setattr(Linear, "forward", tight)
    convert(deep, out, on_event=events.append, method="gptq", **AWQ)
    assert weightsmith.load_recipe(out).smaller_batches == {3: 2}
    assert sum("Memory ran out" in getattr(event, "text", "") for event in events) == 2

    taken, sizes[:] = [*sizes[:14], *sizes[16:]], []
    weightsmith.convert(weightsmith.load_recipe(out), tmp_path / "again")
    assert (sizes, weight_bytes(tmp_path / "again")) == (taken, weight_bytes(out))


def test_a_job_resumes_under_a_larger_budget_with_its_first_batch_size(deep, out, monkeypatch):
    monkeypatch.setattr(
        capacity, "estimate_workload", lambda recipe, *_, **__: Workload(recipe.calibration.batch_size, 0, 0)
    )
    interrupted(deep, out, max_memory=2, **AWQ)
    assert first_step(deep, out, max_memory=3, **AWQ) == 4
    assert weightsmith.load_recipe(out).calibration.batch_size == 2


def test_an_earlier_output_survives_until_its_replacement_is_complete(llama, out, monkeypatch):
    convert(llama, out, format="full_prec")
    before = weight_bytes(out)

    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_at", full_disk)
        with pytest.raises(Failed, match="disk is full"):
            convert(llama, out, format="int8_wo", overwrite=True)
    assert weight_bytes(out) == before
    convert(llama, out, format="int8_wo", overwrite=True)
    assert read_json(out / "weightsmith-report.json")["format"] == "int8_wo"


def test_an_output_that_a_killed_job_had_moved_aside_comes_back(llama, tmp_path, out):
    convert(llama, out, format="full_prec")
    before = weight_bytes(out)
    (tmp_path / ".out.partial" / "checkpoint").mkdir(parents=True)
    out.rename(tmp_path / ".out.partial" / "replaced")
    with pytest.raises(Refused, match="already exists"):
        convert(llama, out, format="int8_wo")
    assert weight_bytes(out) == before


def test_a_job_that_was_killed_while_tidying_up_is_done(llama, tmp_path, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(staging.output_folder, "remove_staging", lambda *_: None)
        first = convert(llama, out, format="full_prec")
    with pytest.raises(Refused, match="already exists"):
        convert(llama, out, format="int8_wo")
    assert convert(llama, out, format="full_prec") == first
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_two_jobs_cannot_share_an_output(llama, out):
    with staging.Staging(out, Identity({}, 2)), pytest.raises(Refused, match="Another job is writing"):
        convert(llama, out, format="full_prec")


def test_nothing_is_written_inside_the_source(own_llama, monkeypatch):
    assert "never written to" in str(plan(own_llama, output=str(own_llama / "fp8")).problems)
    monkeypatch.chdir(own_llama)
    assert plan(".").output == own_llama.with_name("source-fp8")
