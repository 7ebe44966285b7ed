"""Gemma as Keras saves it. h5py only says where each array lies, so it follows no link and loads no filter."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

from ....dtypes import DTYPE_BYTES
from ....errors import Refused
from ...pickle.index import TYPE_CODES, parsing
from ...repository import Repository
from ...source import Source
from ..arrays import Array, in_file, row_by_row
from ..place import Place
from ..placing import Slot, Sorted
from ..settings import Settings, read_settings
from .model import NORMS, by_head, from_heads, gemma_source, not_installed

WEIGHTS, _SHARD_INDEX = "*.weights.h5", "model.weights.json"
_NAME = re.compile(r"(?:.*/)?layers/(?:(gemma_decoder_block)(?:_(\d{1,4}))?/)?(.+)/vars/0")
_OUTER = {"reversible_embedding": "embedding", "rms_normalization": "final_norm"}
_LINEARS = {
    **{f"attention/{key}_dense": (key, by_head) for key in ("query", "key", "value")},
    "attention/output_dense": ("attention_out", from_heads),
    "gating_ffw": ("gate_proj", Array.transposed),
    "gating_ffw_2": ("up_proj", Array.transposed),
    "ffw_linear": ("down_proj", Array.transposed),
}
_SIZES = {
    "vocab_size": "vocabulary_size",
    "hidden_size": "hidden_dim",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_query_heads",
    "num_key_value_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
_CAPS = {"attn_logit_softcapping": "attention_logit_soft_cap", "final_logit_softcapping": "final_logit_soft_cap"}


def open_keras(repository: Repository, place: Place, named: str | None) -> Source:
    preset = read_settings(place, "config.json") if "config.json" in place.files else Settings({}, place.name())
    if preset.text("class_name", "GemmaBackbone") != "GemmaBackbone":
        raise preset.unsupported("class_name", "of Keras's models only Gemma 1 and 2 are read")
    tensors, query = Sorted(), None
    for array in (array for file in _files(place, preset, named) for array in _arrays(place, file)):
        found = _NAME.fullmatch(array.name)
        layer, path = (int(found[2] or 0) if found[1] else None, found[3]) if found else (None, "")
        if array.name.startswith("optimizer/"):
            tensors.dropped[array.name] = "the state of training"
        elif key := (_OUTER if layer is None else NORMS).get(path):
            tensors.put(Slot(layer, key), array)
        elif layer is not None and path in _LINEARS:
            key, arranged = _LINEARS[path]
            tensors.put(Slot(layer, key), arranged(array))
            query = array if key == "query" else query
        else:
            tensors.strays.append(array)
    if query is None:
        cause = f"{repository.name} has Keras weights, but not those of Gemma 1 or 2."
        raise Refused(cause, "Give the model in the Hugging Face layout.")
    places = [place]
    if "assets" in place.folders and "tokenizer" in (assets := place.inside("assets")).folders:
        places.insert(0, assets.inside("tokenizer"))  # the tokenizer.json beside the weights is Keras's own kind
    stated = _stated(preset.part("config"), tensors, query) if preset.has("config") else {}
    return gemma_source(repository, places, "Keras", tensors, query.shape[-1], stated)


def _files(place: Place, preset: Settings, named: str | None) -> list[str]:
    if _SHARD_INDEX in place.files:
        listed = read_settings(place, _SHARD_INDEX).section("weight_map").values()
        shards = sorted({str(file) for files in listed for file in (files if isinstance(files, list) else [files])})
        if named in (None, _SHARD_INDEX, *shards):
            return shards
    usual = place.matching("model.weights.h5") or place.matching(WEIGHTS)
    return [named or preset.text("weights", "") or place.only(usual)]


def _arrays(place: Place, file: str) -> Iterator[Array]:
    try:
        import h5py
    except ImportError:
        raise not_installed("h5py", "a Keras checkpoint", place.name(file)) from None
    place.refuse_impostor(file)
    with parsing(place.name(file), "HDF5 file"), place.stream(file) as stream, h5py.File(stream, "r") as root:
        names: list[str] = []
        root.visit(names.append)
        for name, stored in ((name, root[name]) for name in names):
            if not isinstance(stored, h5py.Dataset):
                continue
            type_name = "bfloat16" if stored.dtype == "V2" else stored.dtype.name
            dtype, start = TYPE_CODES.get(type_name, type_name), stored.id.get_offset()
            if start is None or stored.dtype.byteorder == ">":
                cause = f"{name} is not stored in {place.name(file)} as Keras stores it: whole and uncompressed."
                raise Refused(cause, "Load the weights in Keras, and save them again.")
            if start + prod(stored.shape) * DTYPE_BYTES.get(dtype, 0) > place.size(file):
                raise ValueError(f"it ends within {name}")
            yield in_file(place, file, name, dtype, stored.shape, row_by_row(start, stored.shape))


def _stated(settings: Settings, tensors: Sorted, query: Array) -> dict[str, Any]:
    """Translates Keras's settings into Hugging Face's terms. A size that is left out follows from the tensors."""
    heads, width, head_size = query.shape
    stated: dict[str, Any] = {key: settings.count(own, 0) for key, own in _SIZES.items() if settings.has(own)}
    if both_branches := settings.count("intermediate_dim", 0):
        stated["intermediate_size"] = both_branches // 2
    stated["rms_norm_eps"] = settings.number("layer_norm_epsilon", 1e-6)
    scalar = head_size if settings.flag("query_head_dim_normalize", True) else width // heads
    is_second = tensors.has("mlp_out_norm")
    title = f"a checkpoint with the norms of Gemma {1 + is_second}"
    settings.require(title, use_post_ffw_norm=is_second, use_post_attention_norm=is_second)
    if not is_second:
        settings.require(title, use_sliding_window_attention=False, **dict.fromkeys(_CAPS.values()))
        settings.require(title, **{} if scalar == head_size else {"query_head_dim_normalize": True})
        return stated
    stated |= {key: settings.number(own, 0) or None for key, own in _CAPS.items()}
    stated |= {"query_pre_attn_scalar": scalar, "sliding_window": settings.count("sliding_window_size", 4096)}
    if not settings.flag("use_sliding_window_attention", False):
        stated["layer_types"] = ["full_attention"] * tensors.layers
    return stated
