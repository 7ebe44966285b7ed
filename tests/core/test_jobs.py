import signal
import subprocess

import pytest

from support.simulated import RecordedJob
from weightsmith import HubAccess, Notice, Recipe, Refused, api, jobs, load_recipe
from weightsmith.files import try_lock
from weightsmith.output_folder import staging_folder

TOKEN = "a-private-hubs-secret"


def test_a_token_reaches_no_record_and_the_recipe_works_from_any_folder(own_llama, monkeypatch):
    def leak(recipe, *, access, on_event, **settings):
        on_event(Notice(f"Sending {access.token}"))
        raise ValueError(f"Bad header: Bearer {access.token}")

    monkeypatch.setattr(api, "convert", leak)
    job, ended = jobs.run_here(Recipe(model=own_llama.name), access=HubAccess(TOKEN))
    records = "".join(file.read_text() for file in job.folder.iterdir())
    assert "Bad header" in ended.message
    assert "Sending ***" in records
    assert TOKEN not in records + ended.message
    assert load_recipe(job.recipe_path).model == str(own_llama)


def test_a_damaged_record_hides_nothing(out):
    torn, broken = (RecordedJob(name, model="a/b", output=str(out)).converts(1, 4).dies().job for name in "ab")
    with torn.events_path.open("ab") as stream:
        stream.write(b'\0\0\0\n{"event": "Later"}\n{"event": "Prog')
    (broken.folder / "job.json").write_text("{")
    assert jobs.list_jobs() == [torn]
    assert torn.state == list(torn.follow())[-1].state == "interrupted"


def test_only_abandoned_partial_outputs_are_cleared(tmp_path):
    for name in ("abandoned", "busy", "swapped"):
        (staging_folder(tmp_path / name) / "checkpoint").mkdir(parents=True)
        (staging_folder(tmp_path / name) / "lock").touch()
    (staging_folder(tmp_path / "swapped") / "replaced" / "old weights").mkdir(parents=True)
    staging_folder(tmp_path / "not ours").mkdir()
    with try_lock(staging_folder(tmp_path / "busy") / "lock"):
        abandoned, swapped = jobs.leftovers()
    with try_lock(abandoned.folder / "lock"), pytest.raises(Refused, match="again"):
        abandoned.clear()
    abandoned.clear()
    swapped.clear()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".busy.partial", ".not ours.partial", "swapped"]
    assert (tmp_path / "swapped" / "old weights").exists()


@pytest.mark.parametrize("becomes", [ImportError, None])
def test_a_stop_that_a_library_disguises_or_swallows_still_stops_the_job(becomes, monkeypatch):
    def convert(recipe, *, on_event, **settings):
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            if becomes:
                raise becomes from None
        on_event(Notice("Going on"))

    monkeypatch.setattr(api, "convert", convert)
    assert jobs.run_here(Recipe(model="a/b"))[1].state == "interrupted"


def test_a_partial_output_is_safe_from_the_moment_that_a_job_resumes_it(out):
    staging_folder(out).mkdir()
    (staging_folder(out) / "lock").touch()
    (seen_before,) = jobs.leftovers()
    starting = RecordedJob(model="a/b", output=str(out))
    assert jobs.leftovers() == []
    with pytest.raises(Refused, match="again"):
        seen_before.clear()
    starting.dies()
    assert jobs.leftovers() == [seen_before]


def test_clearing_keeps_an_output_that_was_never_replaced_and_revives_none_that_was(out, tmp_path):
    for folder in ("checkpoint", "replaced/old weights"):
        (staging_folder(out) / folder).mkdir(parents=True)
    (staging_folder(out) / "lock").touch()
    (out / "notes").mkdir(parents=True)
    with pytest.raises(Refused, match="never replaced"):
        jobs.leftovers()[0].clear()
    assert (staging_folder(out) / "replaced" / "old weights").exists()
    out.rename(tmp_path / "moved")
    (staging_folder(out) / "checkpoint").rmdir()  # as once the new output has taken its place
    jobs.leftovers()[0].clear()
    assert not out.exists()


def test_cancelling_never_signals_a_process_that_only_has_the_jobs_number(out):
    record = RecordedJob(model="a/b", output=str(out))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        record.job.facts["pid"] = bystander.pid
        with pytest.raises(Refused, match="another container"):
            record.job.cancel()
        assert bystander.poll() is None


def test_a_job_that_was_forgotten_elsewhere_reads_as_stopped(out):
    job = RecordedJob(model="a/b", output=str(out)).dies().job
    assert job.facts
    job.forget()
    assert job.state == next(job.follow()).state == "interrupted"
