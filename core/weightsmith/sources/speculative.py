"""Opens the models that only guess for another: Medusa heads, and EAGLE-3 drafts."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..architecture import Architecture
from ..errors import Problem, Refused
from ..models.family import Config
from ..models.speculative import eagle
from ..models.speculative.eagle import DraftArchitecture
from ..models.speculative.medusa import MEDUSA_PATH, block_path, with_medusa
from ..recipe import Recipe, RuntimeName
from .contents import read_source
from .hub.access import HubAccess
from .locating import open_repository
from .model import Addon, Model, describe
from .repository import read_document
from .source import Source

# As the authors save them, alone or within the whole model; and as TensorRT-LLM names them.
_MEDUSA_TENSOR = re.compile(
    r"(?:medusa_heads?\.)?(\d{1,3})\.(?:(?:medusa_layers\.)?(\d{1,3})\.linear\.(weight|bias)|(?:\d{1,3}|lm_head)\.weight)"
)


@dataclass(frozen=True)
class MedusaHeads:
    source: Source
    count: int  # of the heads that are used
    depth: int
    names: dict[str, str]  # what the source calls each of their tensors
    unused: list[str]
    notes: tuple[str, ...]


def has_medusa_heads(names: Collection[str]) -> bool:
    return any(map(_MEDUSA_TENSOR.fullmatch, names))


def medusa_heads(source: Source, wanted: int | None) -> MedusaHeads:
    """The heads in a source. They are counted from the tensors, since published configs state too few."""
    name, found = source.repository.name, list(filter(None, map(_MEDUSA_TENSOR.fullmatch, source.headers)))
    if not found:
        raise Refused(f"{name} holds no Medusa heads.", "Give the folder with medusa_lm_head.pt or .safetensors.")
    stored = 1 + max(int(match[1]) for match in found)
    depth = 1 + max((int(match[2]) for match in found if match[2]), default=-1)
    if (count := stored if wanted is None else wanted) > stored:
        raise Refused(f"{name} holds {stored} Medusa heads, not {count}.", f"Use --medusa-heads {stored} or fewer.")
    names = {
        f"{MEDUSA_PATH}.{m[1]}." + (f"{block_path(int(m[2]))}.{m[3]}" if m[2] else "lm_head.weight"): m[0]
        for m in found
        if int(m[1]) < count
    }
    stated = Config(source.config).count("medusa_num_heads", stored)
    note = f"The config of {name} states {stated} Medusa heads, but it holds {stored}, and all of those are used."
    unused = [match[0] for match in found if int(match[1]) >= count]
    return MedusaHeads(source, count, depth, names, unused, (note,) if stated != stored and wanted is None else ())


def _refuse_what_cannot_stand_alone(name: str, config: Mapping[str, Any], names: Collection[str]) -> None:
    if all(map(_MEDUSA_TENSOR.fullmatch, names)) and (names or "medusa_num_heads" in config):
        base = Config(config).text("base_model_name_or_path", "their base model")
        fix = f"Convert {base}, and give these heads as --medusa."
        raise Refused(f"{name} is a set of Medusa heads, which only run on their base model.", fix)
    if "fc.weight" in names and "layers.0.self_attn.q_proj.weight" in names and "norm.weight" not in names:
        fix = "Serve it as it is, beside a converted base model; or look for an EAGLE-3 draft of that model."
        raise Refused(f"{name} is a draft of EAGLE 1 or 2, and only EAGLE-3 drafts are converted.", fix)


def _tapped_layers(draft: DraftArchitecture, base: Architecture, runtime: RuntimeName | None) -> tuple[int, ...]:
    """The base model's layers whose inputs the draft reads. SGLang takes a config's numbers to mean their outputs."""
    if not (named := draft.draft.named_layers):
        return (2, base.layers // 2, base.layers - 3)
    return tuple(index + (runtime == "sglang") if type(index) is int else -1 for index in named)


def _base_problems(draft: DraftArchitecture, base: Architecture, name: str, taps: tuple[int, ...]) -> Iterator[Problem]:
    fix = "Give the model that the draft was trained for as --base-model."
    if base.hidden != draft.draft.state_width:
        yield Problem(f"The draft reads states of size {draft.draft.state_width}, and {name} has {base.hidden}.", fix)
    elif base.vocabulary != draft.vocabulary:
        yield Problem(f"The draft is for {draft.vocabulary} tokens, and {name} has {base.vocabulary}.", fix)
    elif len(taps) != 3 or not all(0 <= tap <= base.layers for tap in taps):
        yield Problem(f"The draft needs three of {name}'s {base.layers} layers, and asks for {list(taps)}.", fix)
    elif not draft.embeddings and base.hidden != draft.hidden:
        yield Problem(f"The draft has no embedding, and that of {name} is not {draft.hidden} wide.", fix)


def with_extra_heads(model: Model, recipe: Recipe, access: HubAccess) -> Model:
    """The model with the Medusa heads that the recipe names, or else with any that were saved with it."""
    source = model.source
    if recipe.medusa:
        repository, file = open_repository(recipe.medusa, recipe.medusa_revision, access)
        if repository.name != model.repository.name:
            config = read_document(repository, "config.json") if "config.json" in repository.files else {}
            source = Source(repository, config, repository.headers(file)) if file else read_source(repository, config)
    elif not has_medusa_heads(source.headers):
        return model
    heads = medusa_heads(source, recipe.medusa_heads)
    architecture = with_medusa(model.architecture, heads.count, heads.depth) if heads.count else model.architecture
    addon = Addon(source, heads.names, dict.fromkeys(heads.unused, "a Medusa head that was not asked for"))
    return replace(model, addon=addon, architecture=replace(architecture, notes=architecture.notes + heads.notes))


def open_draft(source: Source, recipe: Recipe, open_model: Callable[[Recipe], Model]) -> Model | None:
    """An EAGLE-3 draft with its base model, or None if the source is a model that stands alone."""
    if not eagle.is_eagle(source.config, source.headers):
        _refuse_what_cannot_stand_alone(source.repository.name, source.config, source.headers)
        return None
    config, name = eagle.flattened(source.config), source.repository.name
    family = eagle.eagle_family(config, source.headers)
    architecture = describe(family, config)
    assert isinstance(architecture, DraftArchitecture)
    if config != source.config:
        architecture = replace(architecture, notes=("The draft's config is written in the flat form.",))
    draft = Model(replace(source, config=config), source.repository, family, architecture)
    if not recipe.base_model:
        stated = eagle.named_base(source.config)
        fix = f"Give the model that it was trained for as --base-model{f' {stated}' if stated else ''}."
        return replace(draft, base_problems=(Problem(f"{name} is an EAGLE-3 draft, which needs its base model.", fix),))
    base = open_model(Recipe(model=recipe.base_model, revision=recipe.base_revision, dequantize=recipe.dequantize))
    taps = _tapped_layers(architecture, base.architecture, recipe.runtime)
    problems = (*base.problems, *_base_problems(architecture, base.architecture, base.repository.name, taps))
    draft = replace(draft, architecture=replace(architecture, taps=taps))
    return replace(draft, tokenizer_repository=base.tokenizer_repository, base=base, base_problems=problems)
