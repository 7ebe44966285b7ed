"""Matches a checkpoint that anyone may have written with the model that it is said to come from."""

from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from ..architecture import Architecture
from ..errors import Refused
from ..local_inputs import require_found
from ..recipe import Recipe
from ..recipe_file import RECIPE_FILE
from ..sources.hub.access import HubAccess
from ..sources.locating import open_repository
from ..sources.model import Model
from ..sources.opening import open_model
from ..sources.quantized import Checkpoint, StoredSource, open_stored
from ..sources.quantized.earlier import Earlier
from ..sources.quantized.marks import Marks, Unreadable
from ..sources.quantized.named_tensors import NamedTensors
from ..sources.repository import Repository
from ..targets.layout import Layout
from . import speculative
from .plan import require_weights

_READABLE = "Give a checkpoint of floats, or one in ModelOpt's layout, compressed-tensors or FP8."


@dataclass(frozen=True)
class Pair:
    source: Model
    written: Model  # the float model that the checkpoint stands for
    checkpoint: Checkpoint
    layout: Layout
    earlier: Earlier | None


def what_to_verify(folder: str | Path, source: str | Path | Recipe | None, access: HubAccess) -> Pair | Recipe:
    """The saved recipe, where planning that again describes the files; otherwise the files have to tell."""
    repository, _ = open_repository(str(folder), None, access)
    earlier, name = Earlier.of(repository), repository.name
    if source is not None:
        made_from = source if isinstance(source, Recipe) else Recipe.of({"model": str(source)})
        made_from = made_from.changed(variant=made_from.variant or (earlier and earlier.recipe.variant))
        if earlier and (earlier.recipe.native or speculative.is_used(earlier.recipe)):
            return earlier.recipe.changed(model=made_from.model, revision=made_from.revision)
        return _pair(repository, made_from, access)
    if earlier is None:
        fix = "Name the model that it was made from with --source."
        raise Refused(f"{name} has no {RECIPE_FILE} and report that say how it was made.", fix)
    first = earlier.first_recipe
    require_found(first.model, "model that it was made from", "--source")
    if Path(first.model).is_absolute() and not Path(first.model).exists():
        raise Refused(f"{name} was made from {first.model}, which is gone.", "Name the original model with --source.")
    if first is not earlier.recipe and (first.native or speculative.is_used(first)):
        origins = ("model", "revision", "variant", "native", *speculative.SOURCE_KEYS)
        return earlier.recipe.changed(**{key: getattr(first, key) for key in origins})
    return first if first is earlier.recipe and not repository.commit else _pair(repository, first, access)


def _pair(repository: Repository, made_from: Recipe, access: HubAccess) -> Pair:
    source = _whole(open_model(made_from, access))
    try:
        stored = open_stored(repository, made_from=source) if "config.json" in repository.files else None
    except Unreadable as error:
        raise Refused(f"{repository.name} cannot be verified: it has {error}.", _READABLE) from None
    if isinstance(stored, StoredSource) and not isinstance(stored.checkpoint, NamedTensors):
        written = replace(source, source=stored, architecture=stored.checkpoint.architecture)
    else:
        recipe = Recipe(model=repository.name, revision=repository.commit, dequantize=True)
        recipe = recipe.changed(**made_from.model_dump(include={"variant", "base_model", "base_revision"}))
        written = _whole(open_model(recipe, access))
    if difference := _difference(source.architecture, written.architecture):
        cause = f"{repository.name} was not made from {source.repository.name}: {difference}."
        raise Refused(cause, "Give the model that it was made from as --source.")
    if not source.has_tokenizer:
        source = replace(source, tokenizer_repository=written.tokenizer_repository)
    if isinstance(found := written.source, StoredSource):
        if oddity := found.checkpoint.oddity:
            cause = f"{repository.name} cannot be verified: it has {oddity}, which is not simulated here."
            fix = (
                "For its weights alone, convert it with --dequantize --format full_prec, and verify that with --source."
            )
            raise Refused(cause, fix)
        return Pair(source, written, found.checkpoint, found.checkpoint.layout(written), found.earlier)
    floats = NamedTensors(found.repository, found.config, found.headers, Marks.read(found.repository, found.config))
    return Pair(source, written, floats, floats.layout(written), None)


def _whole(model: Model) -> Model:
    """The model, unless its tensors are missing or disagree with its config."""
    if model.problems:
        raise Refused.because(model.problems)
    require_weights(model)
    return model


def _difference(source: Architecture, written: Architecture) -> str | None:
    """How two architectures differ, in words, or None. A padded intermediate size is no difference."""
    if len(source.extra_heads) < len(written.extra_heads):
        return "only it has extra heads"
    if source.layers != written.layers or source.intermediate_size > written.intermediate_size:
        has, wanted = (f"{one.layers} layers of width {one.intermediate_size}" for one in (written, source))
        return f"it has {has}, not {wanted}"
    for ours, theirs in zip(source.blocks(), written.blocks(), strict=False):
        if {"extra_head", "passthrough"} & {ours.kind, theirs.kind}:
            break
        for expected, found in zip_longest(
            ours.resized("intermediate", written.intermediate_size).modules, theirs.modules
        ):
            if not (expected and found and ours.path(expected) == theirs.path(found)):
                return f"only one of them has {theirs.path(found) if found else ours.path(expected)}"
            if expected.shape != found.shape:
                return f"its {theirs.path(found)} is {list(found.shape)}, not {list(expected.shape)}"
    return None
