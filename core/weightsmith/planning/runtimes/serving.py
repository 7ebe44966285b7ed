"""The command that serves or builds a finished checkpoint. Each runtime's words for it are in runtimes.toml."""

import re
import shlex
from typing import Any

from ...local_inputs import checksum_in
from ...recipe import Recipe, RuntimeName
from ...report import Report
from ...sources.model import Model
from .. import speculative
from .load import Load
from .support import RUNTIMES, Flag, Runtime

_NEEDS_OF_MODEL: tuple[Flag, ...] = ("mtp", "embedding", "remote_code")
_ORDER: tuple[Flag, ...] = (
    *("tp", "pp", "ep", "mtp", "embedding", "context_length", "concurrency"),
    *("kv_cache", "draft", "extra_heads", "remote_code"),
)
_AUTO_CLASSES = {
    "logits": "AutoModelForCausalLM",
    "embedding": "AutoModel",
    "scores": "AutoModelForSequenceClassification",
}
_LOAD_IN_TRANSFORMERS = (
    "import sys, transformers; print(transformers.pipeline('text-generation', sys.argv[1])('Once upon a time'))"
)


def serving_command(runtime: RuntimeName | None, recipe: Recipe, model: Model, folder: str) -> str | None:
    """The shell command for the checkpoint in `folder`, with the context length that the plan sized the cache for."""
    if runtime is None:
        return None
    facts = RUNTIMES[runtime]
    if facts.is_transformers:
        code = _LOAD_IN_TRANSFORMERS.replace("AutoModelForCausalLM", _AUTO_CLASSES[model.architecture.output])
        return f'python -c "{code}" {shlex.quote(folder)}'
    if model.architecture.stands_alone:  # an adapter's base model is in the checkpoint
        recipe = recipe.model_copy(update={"base_model": None})
    return shlex.join(_words(facts, recipe, _settings(recipe, model, folder), folder))


def recorded_words(facts: Runtime, recipe: Recipe, report: Report, folder: str) -> list[str]:
    """The command for a finished output, whose source need not be at hand.

    The folder may come from anyone, so the report's own command is never run. It only tells what the model needs.
    """
    if facts.is_transformers:
        return ["python", "-c", _LOAD_IN_TRANSFORMERS, folder]
    recorded = f"{report.command or ''} "

    def follows(flag: Flag, value: str = "") -> re.Match[str] | None:
        words = [word.format() for word in facts.flags.get(flag, ()) if word != "{}"]
        return re.search(f" {re.escape(shlex.join(words))} {value}", recorded) if words else None

    length = follows("context_length", r"(\d{1,9}) ")
    is_draft = any(word in recorded.split() for word in facts.flags.get("draft", ())[:1]) and not follows("mtp")
    if not is_draft:  # an adapter's base model is in the checkpoint
        recipe = recipe.model_copy(update={"base_model": None})
    of_model = {flag: follows(flag) for flag in _NEEDS_OF_MODEL}
    settings = (
        _of_recipe(recipe, folder) | of_model | {"context_length": length[1] if length else recipe.context_length}
    )
    return _words(facts, recipe, settings, folder)


def _words(facts: Runtime, recipe: Recipe, settings: dict[Any, object], folder: str) -> list[str]:
    """The command's words. A setting that is false is left out."""
    base = "PATH_OF_BASE_MODEL" if checksum_in(recipe.base_model) else recipe.base_model
    # A draft is served beside its base model. What a runtime builds from the folder goes next to the folder.
    places = {"folder": folder, "model": base or folder, "stem": "../model" if folder == "." else folder}
    words = [word.format(**places) for word in facts.serve]
    for flag in (flag for flag in _ORDER if settings.get(flag)):
        words += (word.format(settings[flag], **places) for word in facts.flags.get(flag, ()))
    return words


def _of_recipe(recipe: Recipe, folder: str) -> dict[Any, object]:
    return {
        "tp": recipe.tp > 1 and recipe.tp,
        "pp": recipe.pp > 1 and recipe.pp,
        "ep": recipe.ep > 1 and recipe.ep,
        "concurrency": recipe.concurrency,
        "kv_cache": recipe.kv_cache,
        **speculative.serving_settings(recipe, folder),
    }


def _settings(recipe: Recipe, model: Model, folder: str) -> dict[Any, object]:
    return _of_recipe(recipe, folder) | {
        "mtp": model.architecture.mtp_paths and recipe.pp == 1,
        "embedding": model.architecture.output != "logits",
        # The servers refuse to start with more than the model's own limit.
        "context_length": min(Load.of(recipe, model).context_length, model.positions),
        # The runtime reads such a model's config or tokenizer with the publisher's code, which lies in the folder.
        "remote_code": model.family.tokenizer or (model.family.native and not recipe.native),
    }
