"""Opens a LoRA adapter as the model that merging it into its base model gives. No weights are read."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ... import limits
from ...errors import Problem, Refused
from ...files import FINISH_COPYING
from ...models.family import Config
from ...recipe import Recipe
from ..contents import read_config, read_source, vocabulary_files
from ..hub.access import HubAccess
from ..hub.search import is_path
from ..locating import open_repository
from ..quantized import StoredSource, open_quantized, open_stored
from ..quantized.marks import Unreadable
from ..repository import Repository, matching, read_document
from ..source import Source
from ..weight_files import weight_candidates
from ..wrappers import unwrapped_headers
from .merged import merge
from .settings import SETTINGS_FILE, LoraSettings

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_NAME_THE_BASE = "Give the model that the adapter was trained on as --base-model."
_BESIDE = (
    "The adapter that lies beside the weights is merged into them. If they include it already, move its files away."
)


def open_adapter(repository: Repository, file: str | None, recipe: Recipe, access: HubAccess) -> Source | None:
    """The merged model, or None if this is no adapter. `file` is the one that the user named, if not the folder."""
    if file and not file.lower().endswith((".json", ".safetensors", ".bin")):
        return None
    weights, settings_files = _weights(repository), matching(repository, [SETTINGS_FILE])
    has_model = "config.json" in repository.files and bool(weight_candidates(repository))
    is_named = has_model or file in (None, *weights, *settings_files)
    if not (is_named and (weights or (settings_files and not has_model))):
        return None
    if not (weights and settings_files):
        lacking = SETTINGS_FILE if weights else _WEIGHTS[0]
        raise Refused(f"{repository.name} holds an adapter without its {lacking}.", FINISH_COPYING)
    settings = LoraSettings(repository.name, Config(read_document(repository, settings_files[0], limits.CONFIG_BYTES)))
    if problems := list(settings.problems()):
        raise Refused.because(problems)
    adapter = Source(repository, {}, unwrapped_headers(repository.headers(weights[0]), repository.name))
    if not adapter.headers:
        raise Refused(f"{weights[0]} of {repository.name} holds no tensors.", "Save or download the adapter again.")

    is_beside = has_model and not recipe.base_model
    place = repository if is_beside else _base_repository(repository, settings, recipe, access)
    is_beside = (place.name, place.commit) == (repository.name, repository.commit)
    if not is_beside and _weights(place):
        cause = f"The base model, {place.name}, holds an adapter itself."
        raise Refused(cause, "Convert that one with --format full_prec, and give the result as --base-model.")
    base = _open_base(place, dequantize=recipe.dequantize)
    merged = merge(base, adapter, settings)
    own = {name: repository.files[name] for name in (weights[0], settings_files[0])}
    return replace(
        merged,
        repository=repository,
        container="LoRA adapter",
        files=own | (base.weight_files if is_beside else {}),
        tokenizer=repository if vocabulary_files(repository) else place,
        warnings=(*merged.warnings, *([_BESIDE] if is_beside else _tokenizer_warnings(repository))),
        merged_into=None if is_beside else base,
    )


def _weights(repository: Repository) -> list[str]:
    return [file for name in _WEIGHTS for file in matching(repository, [name])]


def _base_repository(adapter: Repository, settings: LoraSettings, recipe: Recipe, access: HubAccess) -> Repository:
    stated = settings.config.text("base_model_name_or_path", "")
    name = recipe.base_model or stated
    revision = recipe.base_revision or (settings.config.text("revision", "") if name == stated else "") or None
    if recipe.base_model:
        return open_repository(name, revision, access)[0]
    if not stated:
        raise Refused(f"{adapter.name} is an adapter that does not name its base model.", _NAME_THE_BASE)
    if is_path(stated) and (adapter.commit or not Path(stated).expanduser().exists()):
        raise Refused(f"{adapter.name} was trained on {stated}, a folder on its author's machine.", _NAME_THE_BASE)
    try:
        return open_repository(stated, revision, access)[0]
    except Refused as error:
        raise Refused.because(
            Problem(f"{adapter.name} is an adapter for {stated}. {one.cause}", f"{one.fix} Or give --base-model.")
            for one in error.problems
        ) from error


def _open_base(repository: Repository, *, dequantize: bool) -> Source:
    cause = f"The adapter's base model, {repository.name}, is quantized, and an adapter is merged into floats."
    fix = "Give its unquantized release as --base-model"
    try:
        base = open_stored(repository) if "config.json" in repository.files else None
    except Unreadable:
        raise Refused(cause, f"{fix}.") from None
    if isinstance(base, StoredSource) and base.is_quantized:
        if not dequantize:
            raise Refused(cause, f"Add --dequantize, which turns it back into floats. Or g{fix[1:]}, if it has one.")
        base = open_quantized(repository, dequantize=True)
    base = base or read_source(repository, read_config(repository))
    if not base.headers:
        fix = "If you are offline, go online for one run." if repository.commit else _NAME_THE_BASE
        raise Refused(f"The adapter's base model, {repository.name}, has no weights at hand.", fix)
    return base


def _tokenizer_warnings(adapter: Repository) -> Iterator[str]:
    own = matching(adapter, ("tokenizer_config.json", "chat_template.*"))
    if own and not vocabulary_files(adapter):
        yield f"The adapter has {own[0]} but no vocabulary, so its base model's tokenizer and chat template are used."
