"""Opens the model that a recipe names, as far as its configs and tensor headers tell. No weights are read."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..architecture import Architecture, Layer, Module
from ..errors import Refused
from ..local_inputs import require_found
from ..models.declared import detect
from ..models.family import Config, Family
from ..models.mtp import with_mtp_layers
from ..models.trace import process
from ..models.trace.family import traced_family
from ..recipe import INPUTS, Recipe
from . import speculative
from .containers import open_container, tokenizer_in
from .contents import commonest_type, read_config, read_source, refuse_other_formats
from .hub.access import DEFAULT_ACCESS, HubAccess
from .locating import open_repository
from .lora import open_adapter
from .model import Model, describe
from .quantized import open_quantized, stored_variant
from .repository import Repository, TensorHeader
from .source import Source


def open_model(recipe: Recipe, access: HubAccess = DEFAULT_ACCESS) -> Model:
    for key in INPUTS:
        require_found(getattr(recipe, key) or "", key.replace("_", " "), "--" + key.replace("_", "-"))
    require_found(recipe.calibration.data, "calibration data", "--calib")
    repository, file = open_repository(recipe.model, recipe.revision, access)
    adapted = open_adapter(repository, file, recipe, access)
    if file and not adapted:
        refuse_other_formats(repository, file)
    source = adapted or open_container(repository, file) or _in_hugging_face_layout(repository, recipe)
    if not (model := speculative.open_draft(source, recipe, partial(open_model, access=access))):
        model = speculative.with_extra_heads(_recognised(source, recipe), recipe, access)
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
    if family and any(name.endswith(".experts.down_proj") for name in headers):
        family = None  # tracing finds how the experts are stacked
    stored = {name: (header.dtype, header.shape) for name, header in headers.items()}
    if family:
        architecture = _with_passthrough(describe(family, settings), family, config, headers)
        architecture = _as_spelt(architecture, family, headers) if family.passthrough_prefixes else architecture
    else:
        architecture = _uncast(process.trace(config, stored, commonest_type(headers) or ""), headers)
        family = traced_family(str(config["model_type"]), architecture)
    architecture = with_mtp_layers(architecture, config, stored)
    if "modules.json" in source.repository.files and architecture.output == "logits":
        architecture = _as_embedding_model(architecture, headers)
    return Model(source, source.tokenizer or source.repository, family, architecture, outer)


def _as_embedding_model(architecture: Architecture, headers: Mapping[str, TensorHeader]) -> Architecture:
    """A sentence-transformers model may name a class that generates text, and leave that class's head out."""
    has_head = f"{architecture.head_block.module('head').path}.weight" in headers
    return replace(architecture, output="embedding", tied=architecture.tied or not has_head)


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
        Layer(moved(architecture.tail.modules), architecture.tail.input_groups),
        respelt(architecture.layers_path),
    )
    return replace(architecture, embeddings=moved(architecture.embeddings), layers_path=layers_path, tail=tail)


def _with_passthrough(
    architecture: Architecture, family: Family, config: Mapping[str, Any], headers: Mapping[str, TensorHeader]
) -> Architecture:
    """The other parts are whatever the files hold; with only a config, whatever transformers would save."""
    shapes = {name: header.shape for name, header in headers.items()}
    if family.passthrough_prefixes and not headers and "transformers" in family.runtimes:
        try:
            shapes = process.stored_shapes(config)
        except Refused as error:
            return replace(architecture, warnings=(f"The sizes leave out the vision parts. {error.problems[0].cause}",))
    names = [
        name
        for name in shapes
        if family.passthrough_prefixes and name.removeprefix("model.").startswith(family.passthrough_prefixes)
    ]
    passthrough = tuple(Module("other", name, "tensor", dimensions=shapes[name]) for name in names)
    return _uncast(replace(architecture, passthrough=passthrough), headers)


def _uncast(architecture: Architecture, headers: Mapping[str, TensorHeader]) -> Architecture:
    passthrough = (
        replace(m, kept_type=headers[m.path].dtype) if m.path in headers else m for m in architecture.passthrough
    )
    return replace(architecture, passthrough=tuple(passthrough))
