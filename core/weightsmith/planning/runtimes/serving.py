"""The command that serves or builds a finished checkpoint. Each runtime's words for it are in runtimes.toml."""

import shlex
from typing import Any

from ...local_inputs import checksum_in
from ...recipe import Recipe, RuntimeName
from ...sources.model import Model
from .. import speculative
from .load import Load
from .support import RUNTIMES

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
    base = "PATH_OF_BASE_MODEL" if checksum_in(recipe.base_model) else recipe.base_model
    # A draft is served beside its base model. What a runtime builds from the folder goes next to the folder.
    places = {"folder": folder, "model": base or folder, "stem": "../model" if folder == "." else folder}
    words = [word.format(**places) for word in facts.serve]
    for flag, value in _settings(recipe, model, folder).items():
        words += (word.format(value, **places) for word in facts.flags.get(flag, ()) if value)
    return shlex.join(words)


def _settings(recipe: Recipe, model: Model, folder: str) -> dict[Any, object]:
    """The value of each flag. One that is false is left out of the command."""
    return {
        "tp": recipe.tp > 1 and recipe.tp,
        "pp": recipe.pp > 1 and recipe.pp,
        "ep": recipe.ep > 1 and recipe.ep,
        "mtp": model.architecture.mtp_paths and recipe.pp == 1,
        "embedding": model.architecture.output != "logits",
        # The servers refuse to start with more than the model's own limit.
        "context_length": min(Load.of(recipe, model).context_length, model.positions),
        "concurrency": recipe.concurrency,
        "kv_cache": recipe.kv_cache,
        **speculative.serving_settings(recipe, folder),
        # The runtime reads such a model's config or tokenizer with the publisher's code, which lies in the folder.
        "remote_code": model.family.tokenizer or (model.family.native and not recipe.native),
    }
