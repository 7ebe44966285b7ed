"""From the names in a recipe to a model, as far as configs and headers tell."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..architecture import Architecture, Layer, Module
from ..errors import Problem, Refused
from ..families import detect, eagle
from ..families.family import Config, Family
from ..families.general import general_family
from ..families.medusa import with_medusa
from ..files import absolute
from ..local_inputs import require_found
from ..recipe import INPUTS, Recipe
from ..running import surveyor
from . import drafts
from .access import DEFAULT_ACCESS, HubAccess
from .containers import open_container, tokenizer_in
from .contents import commonest_type, read_config, read_source, refuse_other_formats
from .model import Model, describe
from .quantized import open_quantized, stored_variant
from .repository import Folder, Repository, TensorHeader, read_document
from .search import is_path
from .source import Source


def open_repository(name: str, revision: str | None, access: HubAccess) -> tuple[Repository, str | None]:
    """A file is given as its folder, and its name there."""
    path = absolute(name)
    if path.is_dir():
        return Folder(path), None
    if path.exists():
        # Not resolved: the files of a Hub cache are links to blobs, whose names say nothing.
        named = absolute(Path(name).expanduser().parent) / Path(name).name
        return Folder(named.parent, str(named)), named.name
    if is_path(name):
        raise Refused(f"There is no folder {path}.", "Check the path, or give a Hub id such as owner/name.")
    from .hub import open_on_hub

    return open_on_hub(name, revision, access), None


def open_model(recipe: Recipe, access: HubAccess = DEFAULT_ACCESS) -> Model:
    for key in INPUTS:
        require_found(getattr(recipe, key) or "", key.replace("_", " "), "--" + key.replace("_", "-"))
    require_found(recipe.calibration.data, "calibration data", "--calib")
    repository, file = open_repository(recipe.model, recipe.revision, access)
    if file:
        refuse_other_formats(repository, file)
    source = open_container(repository, file) or _in_hugging_face_layout(repository, recipe)
    if eagle.is_eagle(source.config, source.headers):
        model = _open_draft(source, recipe, access)
    else:
        drafts.refuse_what_cannot_stand_alone(repository.name, source.config, source.headers)
        model = _with_heads(_recognised(source, recipe), recipe, access)
    if not recipe.tokenizer:
        return model
    return replace(model, tokenizer_repository=tokenizer_in(*open_repository(recipe.tokenizer, None, access)))


def _in_hugging_face_layout(repository: Repository, recipe: Recipe, outer: Repository | None = None) -> Source:
    quantized = open_quantized(repository, dequantize=recipe.dequantize, outer=outer)
    return quantized or read_source(repository, read_config(repository))


def _recognised(source: Source, recipe: Recipe) -> Model:
    family, settings, outer = detect(source.config, recipe.variant or stored_variant(source)), source.config, None
    if family and family.subfolder:
        folder, key = family.subfolder
        outer, inner = source.repository, source.repository.inside(folder)
        if "config.json" in inner.files:
            source = _in_hugging_face_layout(inner, recipe, outer)
        else:
            source = read_source(inner, Config(settings).section(key))
        settings = {key: source.config}
    config, headers = source.config, source.headers
    if family:
        architecture = _with_carried(describe(family, settings), family, config, headers)
        architecture = _as_spelt(architecture, family, headers) if family.carries else architecture
    else:
        usual = commonest_type(headers)
        unusual = {name: header.dtype for name, header in headers.items() if header.dtype != usual}
        architecture = surveyor.survey(config, unusual | {"": usual or ""})
        family = general_family(str(config["model_type"]), architecture)
        architecture = _uncast(architecture, headers)
    return Model(source, source.tokenizer or source.repository, family, architecture, outer)


def _with_heads(model: Model, recipe: Recipe, access: HubAccess) -> Model:
    """Medusa heads are those that the recipe names, or else any that were saved with the model."""
    source = model.source
    if recipe.medusa:
        repository, file = open_repository(recipe.medusa, recipe.medusa_revision, access)
        if repository.name != model.repository.name:
            config = read_document(repository, "config.json") if "config.json" in repository.files else {}
            source = Source(repository, config, repository.headers(file)) if file else read_source(repository, config)
    elif not drafts.has_medusa_heads(source.headers):
        return model
    heads = drafts.medusa_heads(source, recipe.medusa_heads)
    architecture = with_medusa(model.architecture, heads.count, heads.depth) if heads.count else model.architecture
    return replace(model, medusa=heads, architecture=replace(architecture, notes=architecture.notes + heads.notes))


def _open_draft(source: Source, recipe: Recipe, access: HubAccess) -> Model:
    config, name = eagle.flattened(source.config), source.repository.name
    family = eagle.eagle_family(config, source.headers)
    architecture = describe(family, config)
    if config != source.config:
        architecture = replace(architecture, notes=("The draft's config is written in the flat form.",))
    draft = Model(replace(source, config=config), source.repository, family, architecture)
    if not recipe.base_model:
        stated = eagle.named_base(source.config)
        fix = f"Give the model that it was trained for as --base-model{f' {stated}' if stated else ''}."
        return replace(
            draft, draft_problems=(Problem(f"{name} is an EAGLE-3 draft, which needs its base model.", fix),)
        )
    base = open_model(
        Recipe(model=recipe.base_model, revision=recipe.base_revision, dequantize=recipe.dequantize), access
    )
    taps = drafts.tapped_layers(architecture, base.architecture, recipe.runtime)
    problems = (*base.problems, *drafts.base_problems(architecture, base.architecture, base.repository.name, taps))
    return replace(draft, tokenizer_repository=base.tokenizer_repository, base=base, taps=taps, draft_problems=problems)


def _as_spelt(architecture: Architecture, family: Family, headers: Mapping[str, TensorHeader]) -> Architecture:
    """The other parts keep the source's names, and a runtime would not know a file that mixed two spellings."""

    def respelt(path: str) -> str:
        return next(
            (other + path.removeprefix(usual) for usual, other in family.spellings if path.startswith(usual)), path
        )

    def moved(modules: tuple[Module, ...]) -> tuple[Module, ...]:
        return tuple(replace(module, path=respelt(module.path), runs_as=module.places) for module in modules)

    if f"{respelt(architecture.embedding_block.module('embedding').path)}.weight" not in headers:
        return architecture
    tail, layers_path = (
        Layer(moved(architecture.tail.modules), architecture.tail.feeds),
        respelt(architecture.layers_path),
    )
    return replace(architecture, embeddings=moved(architecture.embeddings), layers_path=layers_path, tail=tail)


def _with_carried(
    architecture: Architecture, family: Family, config: Mapping[str, Any], headers: Mapping[str, TensorHeader]
) -> Architecture:
    """The other parts are whatever the files hold; with only a config, whatever transformers would save."""
    shapes = {name: header.shape for name, header in headers.items()}
    if family.carries and not headers and "transformers" in family.runtimes:
        try:
            shapes = surveyor.stored_shapes(config)
        except Refused as error:
            return replace(architecture, warnings=(f"The sizes leave out the vision parts. {error.problems[0].cause}",))
    names = [name for name in shapes if family.carries and name.removeprefix("model.").startswith(family.carries)]
    carried = tuple(Module("other", name, "tensor", dimensions=shapes[name]) for name in names)
    return _uncast(replace(architecture, carried=carried), headers)


def _uncast(architecture: Architecture, headers: Mapping[str, TensorHeader]) -> Architecture:
    carried = (replace(m, kept_type=headers[m.path].dtype) if m.path in headers else m for m in architecture.carried)
    return replace(architecture, carried=tuple(carried))
