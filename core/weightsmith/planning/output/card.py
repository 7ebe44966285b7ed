"""The model card. Its measured figures have a fixed width, so that the plan knows this file's size too."""

import html
import json
import re

from ...recipe import INPUTS, Recipe, RuntimeName
from ...recipe_file import RECIPE_FILE
from ...report import REPORT_FILE, Quality
from ...sources.model import Model
from ...wording import printable
from ..runtimes.serving import serving_command
from ..runtimes.support import RUNTIMES
from .privacy import aliases, public_recipe

CARD_FILE = "README.md"
_CELL, _VERDICT_CELL = 56, 200
_QUALITY_HEADING = "| On held-out text | Measured |"


def model_card(recipe: Recipe, model: Model, runtime: RuntimeName | None, share: float, loads_in: str | None) -> bytes:
    """The card before anything is measured. It names a source only if that is on the Hub."""
    is_on_hub, settings = model.repository.commit is not None, recipe.calibration
    name = _code(recipe.model) if is_on_hub else f"A {_code(model.family.title)} model"
    relation = ["base_model_relation: quantized"] if recipe.format != "full_prec" else []
    origin = [f"base_model: {json.dumps(recipe.model)}", *relation] if is_on_hub else []
    facts = {
        "Source": f"{name} at {_code(recipe.revision or '')}" if is_on_hub else "a local model",
        "Merged into": _merged_into(model),
        "Family": _code(model.family.title),
        "Format": recipe.format + (f", in groups of {recipe.group_size}" if recipe.group_size else ""),
        "Quantized": f"{share:6.1%} of the weights",
        "Head": recipe.lm_head,
        "KV cache": recipe.kv_cache,
        "Other weights": recipe.dtype,
        "Files": f"{recipe.target}, TP {recipe.tp} x PP {recipe.pp}",
        "Made for": recipe.runtime and RUNTIMES[recipe.runtime].title,
        "Calibration": settings.samples and f"up to {settings.samples} x {settings.length} tokens",
    }
    command = serving_command(runtime, public_recipe(recipe), model, ".")
    lines = (
        *("---", *origin, f"tags: [weightsmith, {recipe.format}]", "---", ""),
        *(f"# {name} in {recipe.format}", ""),
        *((f"This folder loads in {loads_in}.", "") if loads_in else ()),
        *(("In this folder, run:", "", f"    {printable(command)}", "") if command else ()),
        *("| Setting | Value |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items() if value), ""),
        _quality_table(None),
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


def with_quality(card: bytes, quality: Quality | None) -> bytes:
    """The card with a new table of measurements. The rest stays as it is, with anything that its owner has added."""
    table = re.escape(_QUALITY_HEADING.encode()) + rb"\r?\n(\|.*\n)*"
    return re.sub(table, lambda _: _quality_table(quality).encode(), card, count=1)


def _quality_table(quality: Quality | None) -> str:
    verdict = quality and (f"**Warning:** {quality.warning}" if quality.warning else quality.verdict)
    scores = {
        "KL from the source, per token": quality and f"{quality.kl:.4g}",
        f"{quality.headline[0] if quality else 'Perplexity':10}": quality and quality.headline[1],
        "Same first choice": quality and f"{quality.top1:.1%} of {quality.tokens}",
        "Text": quality and ("weightsmith's built-in text" if quality.text == "builtin" else "the author's own text"),
    }
    rows = [f"| {key} | {value or 'not measured':{_CELL}.{_CELL}} |" for key, value in scores.items()]
    lines = (_QUALITY_HEADING, "|---|---|", f"| Verdict | {verdict or 'not measured':{_VERDICT_CELL}} |", *rows)
    return "".join(f"{line}\n" for line in lines)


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
