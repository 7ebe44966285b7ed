"""Faults at seeded points. FAULTS=200 (`make faults`) runs them all; by default each kind meets each job once."""

import os
import random
import shutil
import signal
from functools import cache
from itertools import cycle, islice, product

import pytest

import weightsmith
from support.checkpoints import convert, weight_bytes
from support.faults import CHANCES, DONE, FAILED, sabotaged
from support.models import save_tiny
from support.remote import Remote
from weightsmith.sources import opening

FEW = {"samples": 4, "length": 16}
JOBS = {
    "split": {"format": "full_prec", "target": "trtllm-ranks", "tp": 2, "pp": 2},
    "fp8": {"format": "fp8", "kv_cache": "fp8", "calibration": FEW, "overwrite": True},
    "awq": {"format": "int4_awq", "runtime": "vllm", "lm_head": "int4_awq", "calibration": FEW},
    "auto": {"format": "auto", "max_size": 240_000, "runtime": "vllm", "calibration": FEW, "overwrite": True},
}
POINTS = list(islice(cycle(product(CHANCES, JOBS)), int(os.environ.get("FAULTS", len(CHANCES) * len(JOBS)))))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
    return save_tiny(tmp_path_factory.mktemp("source"), shard="60KB", **sizes)


def job_in(folder, source, name):
    def run():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(opening, "open_repository", lambda *_: (Remote(source, folder / "cache"), None))
            return convert("owner/model", folder / "out", **JOBS[name])

    folder.mkdir()
    if JOBS[name].get("overwrite"):
        (folder / "out").mkdir()
        (folder / "out" / "earlier.safetensors").write_bytes(b"an earlier output")
        weightsmith.Report(files={"earlier.safetensors": 17}).save(folder / "out")
    return run


@pytest.fixture(scope="module")
def undisturbed(source, tmp_path_factory):
    @cache
    def files(name):
        job_in(folder := tmp_path_factory.mktemp("whole") / "job", source, name)()
        return weight_bytes(folder / "out")

    return files


@pytest.mark.parametrize(("seed", "kind", "name"), [(seed, *point) for seed, point in enumerate(POINTS)])
def test_the_same_command_gives_the_same_bytes_after_a_fault(seed, kind, name, source, undisturbed, tmp_path):
    expected, before = undisturbed(name), weight_bytes(source)
    _, chances = sabotaged(job_in(tmp_path / "trial", source, name), kind, 0, tmp_path / "trial")
    run, out = job_in(folder := tmp_path / "job", source, name), folder / "out"
    earlier = weight_bytes(out)

    code, _ = sabotaged(run, kind, random.Random(seed).randint(1, chances), folder)
    assert code in (DONE, FAILED, -signal.SIGKILL)
    if code == DONE and weightsmith.load_recipe(out).smaller_batches:
        expected = weight_bytes(out)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(opening, "open_repository", lambda *_: (Remote(source, folder / "cache"), None))
            weightsmith.convert(weightsmith.load_recipe(out), overwrite=True)
    is_new = (out / "config.json").exists()
    if is_new or not (folder / ".out.partial" / "moving").exists():
        assert weight_bytes(out) == (expected if is_new else earlier)

    if not is_new or (folder / ".out.partial" / "published").exists():
        run()
        assert sorted(path.name for path in folder.iterdir()) == ["cache", "out"]
    assert (weight_bytes(out), weight_bytes(source)) == (expected, before)
    shutil.rmtree(folder)
