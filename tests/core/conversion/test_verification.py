"""What verification scores, where it takes the source's side from, and how it and the search of `auto` resume."""

import pytest
import torch

import weightsmith
from support.checkpoints import QUICK, convert, plan, weight_bytes
from weightsmith import Failed, Progress
from weightsmith.compute import throttle
from weightsmith.conversion.time_left import TimeLeft
from weightsmith.evaluation.metrics import scores
from weightsmith.planning.estimates.duration import Duration, estimate_duration
from weightsmith.sources.tensors import SourceWeights


def stopped_and_resumed(model, stage, events, **settings):
    """The report of the resumed job, the step at which it was stopped, and that at which it went on."""
    seen, again = [], []

    def stop(event):
        seen.extend([event] if isinstance(event, Progress) and event.stage == stage else [])
        if len(seen) == events:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(model, "stopped", on_event=stop, **settings)
    report = convert(model, "stopped", on_event=again.append, **settings)
    return report, seen[-1].done, next(event.done for event in again if getattr(event, "stage", "") == stage)


@pytest.mark.parametrize("tokens", [40, 256, 1000])
def test_as_many_tokens_are_scored_as_were_asked_for(tokens, llama):
    quality = convert(llama, "out", format="int8_wo", verify=True, verify_tokens=tokens).quality
    assert 0.98 * tokens <= quality.tokens <= tokens
    assert 0 < quality.kl_error < quality.kl
    assert weightsmith.verify("out").quality.tokens == quality.tokens


def test_more_tokens_than_the_text_has_get_a_warning(llama):
    report = convert(llama, "out", format="int8_wo", verify=True, verify_tokens=10**6)
    assert any(f"gives only {report.quality.tokens:,} tokens to score" in warning for warning in report.warnings)


def test_the_standard_error_is_the_spread_of_the_kl_over_other_texts():
    def one(seed):
        source, noise = torch.randn(2, 1024, 20, generator=torch.Generator().manual_seed(seed))
        return scores(iter([source]), [iter([source + 0.2 * noise])], torch.zeros(1024, dtype=torch.long), "")[0]

    found = torch.tensor([(quality.kl, quality.kl_error) for quality in map(one, range(60))])
    assert float(found[:, 1].mean()) == pytest.approx(float(found[:, 0].std()), rel=0.25)


def test_a_calibrated_job_reads_each_layer_once_and_verify_gives_its_figure(deep_llama, monkeypatch):
    read, layers = SourceWeights.read, []
    monkeypatch.setattr(
        SourceWeights, "read", lambda self, block, *rest: layers.append(block.layer) or read(self, block, *rest)
    )
    monkeypatch.setattr("weightsmith.evaluation.verify.continuation", lambda *_: None)
    report = convert(deep_llama, "out", format="fp8", calibration=QUICK, verify=True)
    assert layers.count(1) == 1
    assert weightsmith.verify("out").quality.kl == pytest.approx(report.quality.kl, rel=1e-4)


@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        ("verify", {"format": "int8_wo"}),
        ("verify", {"calibration": QUICK, "kv_cache": "fp8"}),
        ("convert", {"calibration": QUICK}),
    ],
)
def test_a_stopped_job_goes_on_to_the_same_figures(stage, settings, deep_llama, monkeypatch):
    monkeypatch.setattr(throttle, "_REST", 0)
    report, stopped, resumed = stopped_and_resumed(deep_llama, stage, 4, verify=True, **settings)
    assert resumed == stopped == 3
    assert report.quality == convert(deep_llama, "whole", verify=True, **settings).quality


def test_a_stopped_search_goes_on_to_the_same_choice(deep_llama):
    budget = sum(plan(deep_llama, format=name).weight_bytes for name in ("int4_awq", "int8_wo")) // 2
    settings = {"format": "auto", "max_size": budget, "method": "gptq", "calibration": QUICK}
    layers = plan(deep_llama).model.architecture.layers
    report, stopped, resumed = stopped_and_resumed(deep_llama, "search", layers + 4, **settings)
    assert resumed == stopped > layers
    assert report.layer_formats == convert(deep_llama, "whole", **settings).layer_formats
    assert weight_bytes("stopped") == weight_bytes("whole")


def test_a_result_above_the_limit_is_kept_aside(llama, tmp_path):
    with pytest.raises(Failed, match=r"--max-kl allows 1e-09.*The files are in .*out\.rejected"):
        convert(llama, "out", format="int4_wo", verify=True, max_kl=1e-9)
    assert not (tmp_path / "out").exists()
    assert weightsmith.verify(tmp_path / "out.rejected").quality.kl > 1e-9
    assert convert(llama, "out", format="int4_wo", verify=True, max_kl=1).quality.kl < 1


def test_the_time_left_follows_the_pace_and_counts_the_later_stages():
    """The machine is three times as slow as the plan assumed, and its layers are not alike."""
    left, at, said = TimeLeft(Duration(8, 0, (0, 1, 1, 10, 10, 0), 4, 2)), 100, []
    for step, seconds in enumerate((5, 3, 3, 30, 30, 0)):
        said.append(left.seconds(Progress("convert", step, 6, at=at)))
        at += seconds
    assert said == [None, None, 81, 78, 48, 18]
    steps = ((2, 6), (4, 12), (5, 18))  # half the layers, the head, the end
    assert [left.seconds(Progress("verify", done, 5, at=at + later)) for done, later in steps] == [12, 6, 0]


def test_the_estimate_knows_that_the_samples_stop_early_in_the_last_layer(deep_llama):
    def last_layers(**settings):
        planned = plan(deep_llama, format="fp8", **settings)
        return estimate_duration(planned.recipe, planned.model, "cpu", 0).blocks[5:7]

    (usual, last), with_head = last_layers(), last_layers(lm_head="fp8")
    assert (last < usual, with_head) == (True, (usual, usual))
