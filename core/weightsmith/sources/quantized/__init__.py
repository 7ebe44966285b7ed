"""Checkpoints that are already quantized, or already split into ranks."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import Any

from ...errors import Refused
from ...models.config_checks import refuse_oversized
from ...models.declared import detect
from ...models.family import Config
from ...models.other_kinds import refuse_other_kinds
from ...recipe import VariantName
from ..contents import named_origin, read_config, read_source, stated_config, use_the_original
from ..model import Model
from ..repository import Repository
from ..source import ReadTensor, Source
from .dequantized import Dequantized
from .earlier import Earlier
from .marks import Marks, Unreadable, without_marks
from .named_tensors import NamedTensors, holds_codes
from .trtllm_ranks import FIRST_FILE, RankFiles, recipe_of

Checkpoint = NamedTensors | RankFiles
_PUBLISHED_IN = ("fp8", "mxfp8", "mxfp4")
_LOSS_REMAINS = (
    "The source is turned back into floats, but what its quantization lost stays lost, and a new format adds its own "
    "loss. The quality is measured against the dequantized model, not the original."
)


@dataclass(frozen=True, kw_only=True)
class StoredSource(Source):
    """The float model that a checkpoint stands for, with the way to its codes and scales."""

    checkpoint: Checkpoint
    earlier: Earlier | None  # if it is ours
    is_quantized: bool


def open_quantized(repository: Repository, *, dequantize: bool, outer: Repository | None = None) -> Source | None:
    """Plain floats come back as they are, and None means no config.json.

    Another tool's quantized checkpoint is refused, unless it is to be dequantized. `outer` is the model that this
    language model is a subfolder of.
    """
    try:
        source = open_stored(repository, outer=outer) if "config.json" in repository.files else None
    except Unreadable as error:
        state = "holds TensorRT-LLM rank files" if FIRST_FILE in repository.files else "is already quantized"
        cause = f"{repository.name} {state}. --dequantize cannot read it: it has {error}."
        raise Refused(cause, use_the_original(repository)) from None
    if not (isinstance(source, StoredSource) and source.is_quantized):
        return source
    if dequantize:
        if isinstance(checkpoint := source.checkpoint, NamedTensors):
            stored = Source(repository, source.config, dict(checkpoint.stored))
            source = replace(source, open=None, derivation=Dequantized(checkpoint, stored))
        return replace(source, warnings=(*source.warnings, _LOSS_REMAINS))
    if source.earlier:
        return source
    raise Refused(f"{repository.name} is already quantized.", ways_to_requantize(source))


def stored_variant(source: Source) -> VariantName | None:
    """What one of our outputs was converted as, which its config may not tell."""
    return source.earlier.recipe.variant if isinstance(source, StoredSource) and source.earlier else None


def ways_to_requantize(source: StoredSource) -> str:
    if source.earlier:
        first = source.earlier.first_recipe
        original = f"Give the original, unquantized model instead{'' if first.dequantize else f': {first.model}'}."
    elif _has_an_original(source):
        original = use_the_original(source.repository)
    else:
        return "Add --dequantize, which turns it back into floats, as they were published."
    return f"{original} Or add --dequantize, which turns it back into floats but keeps its loss."


def _has_an_original(source: StoredSource) -> bool:
    """Whether an unquantized release may be expected. DeepSeek, gpt-oss and Kimi are published quantized only.

    Their cards may name the model that they were fine-tuned from, so in the publishers' own formats a named model
    counts only if this one is called after it, as Qwen3-8B-FP8 is.
    """
    if not isinstance(source.checkpoint, NamedTensors):
        return True
    method, origin = source.checkpoint.marks.method, named_origin(source.repository)
    is_kimi = method == "compressed-tensors" and str(source.config.get("model_type")).startswith("kimi")
    if not (method in _PUBLISHED_IN or is_kimi):
        return True
    return origin is not None and PurePath(origin).name.lower() in PurePath(source.repository.name).name.lower()


def open_stored(repository: Repository, *, made_from: Model | None = None, outer: Repository | None = None) -> Source:
    """Raises `Unreadable`. Rank files that are not ours can be read only with the model that they were made from."""
    config, earlier = stated_config(repository), Earlier.of(outer or repository)
    if FIRST_FILE in repository.files:
        ranks = _rank_files(repository, config, earlier, made_from)
        has_codes = earlier is None or earlier.has_codes
        return _stored(Source(repository, {}, {}, container="TensorRT-LLM rank files"), ranks, earlier, has_codes)
    marks = Marks.read(repository, config)
    marks.require_readable()
    if marks.method and (family := detect(config)) and family.subfolder:
        return Source(repository, config, {})  # the marks are those of its language model, which is opened next
    if marks.method:
        refuse_oversized(config)
        refuse_other_kinds(repository.name, config)
    plain = read_source(repository, config if marks.method else read_config(repository))
    has_codes = any(map(holds_codes, plain.headers, plain.headers.values()))
    if earlier and not (plain.headers and earlier.has_codes == has_codes):  # its recipe is not that of these weights
        earlier = None
    if not (marks.method or has_codes or earlier):
        return plain
    tensors = NamedTensors(repository, without_marks(config), plain.headers, marks)
    return _stored(plain, tensors, earlier, has_codes or earlier is None)


def _stored(plain: Source, checkpoint: Checkpoint, earlier: Earlier | None, is_quantized: bool) -> StoredSource:
    return StoredSource(
        plain.repository,
        dict(checkpoint.config),
        checkpoint.headers,
        partial(_open_floats, checkpoint) if is_quantized or isinstance(checkpoint, RankFiles) else None,
        plain.container,
        checkpoint.files,
        dropped=checkpoint.dropped if isinstance(checkpoint, NamedTensors) else {},
        warnings=plain.warnings,
        checkpoint=checkpoint,
        earlier=earlier,
        is_quantized=is_quantized,
    )


def _rank_files(
    repository: Repository, rank_config: dict[str, Any], earlier: Earlier | None, made_from: Model | None
) -> RankFiles:
    if earlier and earlier.report.source_config:
        recipe, config, has_head = earlier.recipe, earlier.report.source_config, earlier.report.source_stores_head
    elif made_from:
        recipe = earlier.recipe if earlier else recipe_of(repository, rank_config, made_from)
        config, has_head = made_from.config, made_from.stores_head
    else:
        raise Unreadable("no record of its source's config, which only weightsmith's own rank files keep")
    if (recipe.lm_head or recipe.int8_embedding) and not has_head:  # one of the tied pair is no longer the other
        untied, text = {"tie_word_embeddings": False}, Config(config).section("text_config")
        config, has_head = config | untied | ({"text_config": text | untied} if text else {}), True
    return RankFiles(repository, config, recipe, has_head)


def _open_floats(checkpoint: Checkpoint) -> ReadTensor:
    from .reading import open_reader  # it needs torch, which a plan does without

    return open_reader(checkpoint).floats
