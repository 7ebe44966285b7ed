"""Runs tasks on the source and on a checkpoint, and pairs their scores."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from math import isclose
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np
import torch
from lm_eval.api.metrics import mean
from lm_eval.evaluator import evaluate

from ...data.tokenizer import load_tokenizer
from ...errors import Failed, first_line
from ...events import Listener, Progress
from ...pipeline.device import computing_on
from ...planning.pairing import Pair
from ...planning.plan import OutputSpec
from ...report import Score, TaskScore
from ...sources.hub.access import HubAccess
from ..generation import dtype_that_fits
from ..pair import open_pair, text_model_of
from .language_model import LanguageModel, Reading, require_greedy
from .loading import harness_settings, load_tasks
from .recovery import score_of

_STEPS = 1000  # of the progress of each model
_PYTHON_SEED, _OTHER_SEEDS = 0, 1234  # the defaults of lm-eval's own command
_Results = dict[str, Any]


def score_tasks(
    found: Pair | OutputSpec,
    folder: Path,
    names: Sequence[str],
    include_path: Path | None,
    limit: int | None,
    device_name: str | None,
    access: HubAccess,
    listen: Listener,
) -> dict[str, TaskScore]:
    """The scores of each task, and of each group of tasks, by its name."""
    model = text_model_of(found)

    def announce(index: int, share: float, detail: str) -> None:
        done = int((index + share) * _STEPS)
        listen(Progress("score", done, 2 * _STEPS, f"{('source', 'result')[index]}, {detail}"))

    with computing_on(device_name, None, listen) as device, harness_settings(access):
        _seed()
        loaded, dtype = load_tasks(names, include_path), torch.float32
        for name, task in loaded["tasks"].items():
            if task.get_config("output_type") == "generate_until":
                require_greedy(name, task.get_config("generation_kwargs") or {}, model.positions)
                dtype = dtype_that_fits(model, 1, device, f"Leave out {name}, for tasks that score given answers.")
        reading = Reading.of(model, load_tokenizer(model, trust_remote_code=access.trust_remote_code))
        listen(Progress("prepare", 1, 1))
        with open_pair(found, folder, device, listen) as pair:
            source, result = (
                _run(LanguageModel(stream, pair.blocks, reading, dtype, partial(announce, index)), loaded, limit)
                for index, stream in enumerate((pair.source, pair.written))
            )
        scores = dict(_paired(loaded, source, result))
    listen(Progress("score", 2 * _STEPS, 2 * _STEPS))
    if not scores:
        raise Failed(f"{', '.join(names)} gave no score that is a number.", "Check the task's metric_list.")
    return scores


def _seed() -> None:
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEEDS)


def _run(model: LanguageModel, loaded: dict[str, Any], limit: int | None) -> _Results:
    """Both models get the same seeds, and so the same examples in their prompts."""
    _seed()
    for task in loaded["tasks"].values():
        task.set_config(key="num_fewshot", value=task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(seed=_OTHER_SEEDS)
    try:
        results: _Results = evaluate(model, loaded, limit=limit, bootstrap_iters=0, log_samples=True)
    except (jinja2.TemplateError, LookupError, ValueError, TypeError, AssertionError) as error:
        cause = f"lm-eval stopped at {type(error).__name__}: {first_line(error)}."
        raise Failed(cause, "Check the task's file and its data. --traceback shows the details.") from error
    return results


def _paired(loaded: dict[str, Any], source: _Results, result: _Results) -> Iterator[tuple[str, TaskScore]]:
    groups = {name: [task.task_name for task in group.get_all_tasks()] for name, group in loaded["groups"].items()}
    for name, members in (groups | {name: [name] for name in loaded["tasks"]}).items():
        metrics, questions = dict[str, Score](), 0
        for key, before in source["results"].get(name, {}).items():
            metric, _, filter = key.partition(",")
            if not filter or metric.endswith("_stderr") or not isinstance(before, Real):
                continue
            values = (_values(results, members, metric, filter) for results in (source, result))
            pairs, task = list(zip(*values, strict=True)), loaded["tasks"][members[0]]
            scores, questions = (float(before), float(result["results"][name][key])), max(questions, len(pairs))
            aggregate = None if name in groups else task.aggregation().get(metric, mean)
            if name in groups and not _are_means(pairs, scores):
                pairs = []  # its tasks are weighted in another way than by their sizes
            rises = task.higher_is_better().get(metric) is not False
            score = score_of(*scores, pairs, None if aggregate is mean else aggregate, rises=rises)
            metrics[key.removesuffix(",none")] = score
        if metrics:
            first = next(iter(metrics))
            yield name, TaskScore(**metrics[first].model_dump(), metric=first, questions=questions, metrics=metrics)


def _values(results: _Results, tasks: list[str], metric: str, filter: str) -> list[Any]:
    """The metric's value for each question of these tasks."""
    samples = (sample for task in tasks for sample in results["samples"][task])
    return [sample[metric] for sample in samples if sample["filter"] == filter and metric in sample["metrics"]]


def _are_means(pairs: list[tuple[Any, Any]], scores: tuple[float, float]) -> bool:
    if not pairs or not all(isinstance(value, Real) for value in pairs[0]):
        return False
    return all(map(isclose, map(fmean, zip(*pairs, strict=True)), scores))
