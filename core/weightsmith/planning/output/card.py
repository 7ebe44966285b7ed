"""The model card. Its measured figures have a fixed width, so that the plan knows this file's size too."""

import html
import json
import re
from collections.abc import Mapping

import yaml

from ...recipe import INPUTS, Recipe, RuntimeName
from ...recipe_file import RECIPE_FILE
from ...report import REPORT_FILE, Quality, TaskScore
from ...sources.model import Model
from ...verdict import Verdict
from ...wording import printable
from ..runtimes.serving import serving_command
from ..runtimes.support import RUNTIMES
from .privacy import aliases, public_recipe
from .source_card import inherited_metadata

CARD_FILE = "README.md"
_CELL, _VERDICT_CELL = 56, 220
_QUALITY_HEADING = "| On held-out text | Measured |"
_TASKS_HEADING = "| Task of lm-evaluation-harness | Metric | Questions | Source | This model | Recovery |"


def model_card(recipe: Recipe, model: Model, runtime: RuntimeName | None, share: float, loads_in: str | None) -> bytes:
    """The card before anything is measured. It names a source only if that is on the Hub."""
    is_on_hub, settings = model.repository.commit is not None, recipe.calibration
    name = _code(recipe.model) if is_on_hub else f"A {_code(model.family.title)} model"
    relation = ["base_model_relation: quantized"] if recipe.format != "full_prec" else []
    origin = [f"base_model: {json.dumps(recipe.model)}", *relation] if is_on_hub else []
    metadata = inherited_metadata(model)
    if recipe.target == "compressed-tensors" and model.architecture.stands_alone:
        metadata["library_name"] = "transformers"
    origin += (f"{key}: {_yaml(value)}" for key, value in metadata.items())
    facts = {
        "Source": f"{name} at {_code(recipe.revision or '')}" if is_on_hub else "a local model",
        "Merged into": _merged_into(model),
        "Family": _code(model.family.title),
        "Format": recipe.format + (f", in groups of {recipe.group_size}" if recipe.group_size else ""),
        "Quantized": f"{share:6.1%} of the weights",
        "Excluded": ", ".join(map(_code, recipe.exclude)),
        "Other formats": ", ".join(map(_code, recipe.layer_format)),
        "Head": recipe.lm_head,
        "KV cache": recipe.kv_cache,
        "Other weights": recipe.dtype,
        "Files": f"{recipe.target}, TP {recipe.tp} x PP {recipe.pp}",
        "Made for": recipe.runtime and RUNTIMES[recipe.runtime].title,
        "Method": recipe.method,
        "Calibration": settings.samples and f"up to {settings.samples} x {settings.length} tokens of {_data(recipe)}",
    }
    command = serving_command(runtime, public_recipe(recipe), model, ".")
    lines = (
        *("---", *origin, f"tags: [weightsmith, {recipe.format}]", "---", ""),
        *(f"# {name} in {recipe.format}", ""),
        *((f"This folder loads in {loads_in}.", "") if loads_in else ()),
        *(("In this folder, run:", "", f"    {printable(command)}", "") if command else ()),
        *("| Setting | Value |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items() if value), ""),
        _quality_table(None, recipe.format),
        f"Converted with weightsmith. `weightsmith run {RECIPE_FILE}` makes these files again, in a new folder.",
        *_local_inputs(recipe),
        f"`{REPORT_FILE}` has the details. The source's licence and terms of use apply.",
    )
    return "".join(f"{line}\n" for line in lines).encode()


def _merged_into(model: Model) -> str | None:
    """The base model of an adapter."""
    if (base := model.source.merged_into) is None:
        return None
    name, commit = base.repository.name, base.repository.commit
    return f"{_code(name)} at {_code(commit)}" if commit else "a local model"


def _yaml(value: str | list[str]) -> str:
    is_word = isinstance(value, str) and re.fullmatch(r"[a-z][\w.-]+", value) and yaml.safe_load(value) == value
    return str(value) if is_word else json.dumps(value)


def _data(recipe: Recipe) -> str:
    """The calibration text. Only a dataset of the Hub is named."""
    if not recipe.calibration.asked("data"):
        return "weightsmith's built-in text"
    return "the author's own text" if recipe.calibration.data in aliases(recipe) else _code(recipe.calibration.data)


def with_quality(card: bytes, quality: Quality | None, format: str) -> bytes:
    """The card with a new table of measurements. The rest stays as it is, with anything that its owner has added."""
    return _table(_QUALITY_HEADING).sub(lambda _: _quality_table(quality, format).encode(), card, count=1)


def with_tasks(card: bytes, tasks: Mapping[str, TaskScore]) -> bytes:
    """The card with a new table of scores. The first one goes below the measurements, or else at the end."""
    rows = (
        f"| {_code(name)} | {_code(metric)} | {task.questions} "
        f"| {one.source:.4g} | {one.result:.4g} | {one.recovery_text} |"
        for name, task in tasks.items()
        for metric, one in task.metrics.items()
    )
    table = "".join(f"{line}\n" for line in (_TASKS_HEADING, "|---" * 6 + "|", *rows)).encode()
    if earlier := _table(_TASKS_HEADING).search(card):
        return card[: earlier.start()] + table + card[earlier.end() :]
    place = found.end() if (found := _table(_QUALITY_HEADING).search(card)) else len(card)
    legend = "\nRecovery is this model's score in percent of the source's, ± its standard error.\n"
    return card[:place] + b"\n" + table + legend.encode() + card[place:]


def _table(heading: str) -> re.Pattern[bytes]:
    return re.compile(re.escape(heading.encode()) + rb"\r?\n(\|.*\n)*")


def _quality_table(quality: Quality | None, format: str) -> str:
    verdict = quality and Verdict.of(quality, format)
    summary = quality and (f"**Warning:** {quality.warning}" if quality.warning else quality.verdict)
    words = {"Verdict": summary, "In plain words": verdict and f"{verdict.meaning} {verdict.comparison or ''}"}
    scores = {
        "KL from the source, per token": quality and quality.kl_text,
        f"{quality.headline[0] if quality else 'Perplexity':10}": quality and quality.headline[1],
        "Same first choice": quality and f"{quality.top1:.1%} of {quality.tokens}",
        "Text": quality and ("weightsmith's built-in text" if quality.text == "builtin" else "the author's own text"),
    }
    cells = ((words, _VERDICT_CELL), (scores, _CELL))
    rows = (f"| {key} | {_cell(value, width)} |" for values, width in cells for key, value in values.items())
    return "".join(f"{line}\n" for line in (_QUALITY_HEADING, "|---|---|", *rows))


def _cell(text: object, width: int) -> str:
    """A text of exactly `width` bytes."""
    return str(text or "not measured").encode()[:width].ljust(width).decode()


def _local_inputs(recipe: Recipe) -> list[str]:
    paths = {f"--{key.replace('_', '-')}": getattr(recipe, key) for key in INPUTS} | {
        "--calib": recipe.calibration.data
    }
    flags = [f"{flag} PATH" for flag, path in paths.items() if path in aliases(recipe)]
    return [f"Some inputs were local files. On another machine, add `{' '.join(flags)}`."] if flags else []


def _code(text: str) -> str:
    """A name stays text, whatever Markdown would make of it."""
    escaped = "".join(f"&#{ord(c)};" if c in "\\`*_[]|~\n" else c for c in html.escape(printable(text)))
    return f"<code>{escaped}</code>"
