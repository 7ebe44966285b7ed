"""`eval` on task files of our own, against lm-eval's own model class."""

import json
import random
import statistics
import weakref

import datasets
import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import weightsmith
from support.checkpoints import convert, read_json
from support.command import weightsmith as command
from weightsmith import Refused, api
from weightsmith.evaluation.tasks import likelihood
from weightsmith.evaluation.tasks.recovery import score_of
from weightsmith.models.runner import Runner

WORDS = ["the", "sea", "is", "a", "calm", "and", "of", "river", "to", "in", "mountain", "it"]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 1,
    },
    "choose_again": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "last_word": {"output_type": "loglikelihood", "doc_to_target": " {{choices[0]}}"},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}} {{text}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 6},
        "metric_list": [{"metric": "chrf", "aggregation": "chrf", "higher_is_better": True}],
    },
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "tasks").mkdir()
    draw = random.Random(0)
    texts = (" ".join(draw.choices(WORDS, k=draw.choice((3, 8, 50)))) for _ in range(24))
    rows = ({"text": text, "choices": draw.sample(WORDS, 3), "label": draw.randrange(3)} for text in texts)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "{{text}}"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(common | settings | {"task": name}))
    metrics = [{"metric": "acc", "weight_by_size": True}]
    group = {"group": "both", "task": ["choose", "choose_again"], "aggregate_metric_list": metrics}
    (folder / "both.yaml").write_text(yaml.safe_dump(group))
    return folder


def test_the_scores_are_those_of_lm_eval_on_transformers_models(llama, out, tasks, monkeypatch):
    convert(llama, out, format="int4_wo", dtype="float32")
    monkeypatch.setattr(likelihood, "_STATE_BYTES", 2**21)  # several passes
    names = ["both", "last_word", "read", "write"]
    scores = weightsmith.evaluate(out, names, include_path=tasks)
    assert set(scores) == {*TASKS, "both"}
    for side, folder in (("source", llama), ("result", out)):
        manager = TaskManager(include_path=tasks, include_defaults=False)
        monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
        model = HFLM(str(folder), dtype="float32", device="cpu")
        expected = simple_evaluate(model, tasks=names, task_manager=manager, bootstrap_iters=0)["results"]
        for name, task in scores.items():
            for metric, score in task.metrics.items():
                assert getattr(score, side) == pytest.approx(expected[name][f"{metric},none"], rel=1e-4), (name, metric)
    worse = scores["read"]
    assert worse.source != worse.result and worse.recovery == pytest.approx(100 * worse.source / worse.result)
    assert scores["both"].questions == 48 and scores["both"].recovery_error is not None
    assert scores["write"].source > 0 and worse.recovery_error > 0


def test_given_answers_are_scored_with_one_layer_in_memory(deep_llama, out, tasks, monkeypatch):
    convert(deep_llama, out, format="int8_wo", runtime="trtllm-engine", tp=2)
    alive, counts, load = weakref.WeakSet(), [], Runner.load

    def tracked(*arguments):
        counts.append(len(alive))
        alive.update((loaded := load(*arguments)).linears.values())
        return loaded

    monkeypatch.setattr(Runner, "load", tracked)
    assert weightsmith.evaluate(out, "last_word", include_path=tasks)["last_word"].recovery == pytest.approx(100, abs=5)
    assert (len(counts), max(counts)) == (14, 0)


def test_the_command_records_its_scores_in_the_report_and_the_card(llama, out, tasks, tmp_path):
    convert(llama, out, format="int8_wo")
    weightsmith.evaluate(out, "choose,read", include_path=tasks, limit=2)
    done = command("eval", out, "--tasks", "choose", "--include-path", tasks, "--limit", 12, "--offline", "--json")
    printed, report = json.loads(done.stdout)["tasks"], read_json(out / "weightsmith-report.json")
    assert printed["choose"] == report["tasks"]["choose"] and printed["choose"]["questions"] == 12
    assert all(line.split()[0] in ("Prepare", "Score") for line in done.stderr.splitlines()), done.stderr
    card = (out / "README.md").read_text()
    assert f"<code>acc</code> | 12 | {printed['choose']['source']:.4g} |" in card
    assert card.count("<code>acc</code>") == card.count("Recovery is") == 1 and "<code>read</code>" in card
    assert str(tmp_path) not in card + json.dumps(report)
    assert weightsmith.plan(weightsmith.load_recipe(out), overwrite=True).ok  # the card still counts as unedited


@pytest.mark.parametrize("aggregate", [None, statistics.fmean], ids=["delta method", "bootstrap"])
def test_the_standard_error_is_the_spread_of_the_recovery_over_other_questions(aggregate):
    draw = random.Random(0)

    def measured():
        pairs = [(right, right != (draw.random() < 0.1)) for right in (draw.random() < 0.7 for _ in range(400))]
        return *map(statistics.fmean, zip(*pairs, strict=True)), pairs

    spread = statistics.stdev(100 * result / source for source, result, _ in (measured() for _ in range(400)))
    assert score_of(*measured(), aggregate, rises=True).recovery_error == pytest.approx(spread, rel=0.25)
    assert score_of(0, 0.5, [(0, 1), (0, 0)], aggregate, rises=True).recovery is None


def test_without_the_extra_it_says_what_to_install(out, monkeypatch):
    monkeypatch.setattr(api, "find_spec", lambda name: None)
    with pytest.raises(Refused, match=r"pip install 'weightsmith\[eval\]'"):
        weightsmith.evaluate(out, "arc_easy")
