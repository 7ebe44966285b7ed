"""Gemma as JAX saves it: an Orbax checkpoint, which tensorstore reads without JAX."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from ....dtypes import ceil_div
from ....errors import Refused
from ....files import FINISH_COPYING
from ....wording import listed
from ...pickle.index import TYPE_CODES, parsing
from ...repository import Repository
from ...source import Source
from ..arrays import Array, Box, slices
from ..place import Place
from ..placing import EMBEDDING, Slot, Sorted
from ..settings import Settings, read_settings
from .model import NORMS, by_head, from_heads, gemma_source, not_installed

if TYPE_CHECKING:
    from torch import Tensor

_MANIFEST, _METADATA = "manifest.ocdbt", "_METADATA"
_CHUNK = re.compile(r"(.+?)/(?:c|(?:c[./])?\d+(?:[./]\d+)*)")
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_DEEPEST, _LARGEST_INDEX = 8, 2**24
_NAME = re.compile(r"(?:params\.|transformer\.)*(?:layer_(\d{1,4})\.)?(.+?)(?:\.w|\.scale)?")
_TRAINING_STATE = re.compile(r"(opt_state|step)\b")
_OUTER = {"embedder.input_embedding": "embedding", "final_norm": "final_norm"}
_ATTENTION = {"attn.q_einsum": ("query",), "attn.kv_einsum": ("key", "value")}
_ATTENTION |= {"attn.qkv_einsum": ("query", "key", "value")}


def is_orbax(place: Place) -> bool:
    return _MANIFEST in place.files or _METADATA in place.files


def open_orbax(repository: Repository, places: Sequence[Place]) -> Source:
    """Opens an Orbax checkpoint. `places` are its own folder, and then the folders around it."""
    place = places[0]
    try:
        import tensorstore
    except ImportError:
        raise not_installed("tensorstore", "an Orbax checkpoint", place.name()) from None
    folder = _with_indexes_at_hand(repository, place)
    with parsing(place.name(), "Orbax checkpoint"):
        store: dict[str, Any] = {"driver": "file", "path": f"{folder}/"}
        keys = [file.removeprefix(place.path) for file in place.required]
        if _MANIFEST in place.files:
            _check_data_files(place, partial(tensorstore.ocdbt.dump, tensorstore.KvStore.open(store).result()))
            store = {"driver": "ocdbt", "base": store, "path": ""}
            keys = [key.decode() for key in tensorstore.KvStore.open(store).result().list().result()]
        tensors, arrays = Sorted(), []
        chunks = Counter(found[1] for found in map(_CHUNK.fullmatch, keys) if found)
        for name, _, file in sorted(key.rpartition("/") for key in keys):
            if file in _DRIVERS and _TRAINING_STATE.match(name):
                tensors.dropped[name] = "the state of training"
            elif file in _DRIVERS:
                spec = {"driver": _DRIVERS[file], "kvstore": store | {"path": f"{store['path']}{name}/"}}
                opened = tensorstore.open(spec | {"fill_missing_data_reads": False}, open=True, read=True).result()
                if warning := _absent_chunks(place, name, opened, chunks[name]):
                    tensors.warnings.append(warning)
                    opened = tensorstore.open(spec, open=True, read=True).result()
                arrays.append(_array(name, place.path or ".", opened))
        if _MANIFEST not in place.files:
            _check_folders(place, {*tensors.dropped, *(array.name for array in arrays)})
    head_size = _sort(arrays, tensors, place.name())
    return gemma_source(repository, places, "Orbax", tensors, head_size, {})


def _with_indexes_at_hand(repository: Repository, place: Place) -> Path:
    """Fetches the files that describe the arrays, and returns their local folder.

    tensorstore reads local files only, and those files are enough for a plan.
    """
    files = [*_every_file(place, _DEEPEST)]
    for file in files:
        inner = file.removeprefix(place.path)
        is_index = inner.startswith("d/") or inner.endswith((_MANIFEST, *_DRIVERS))
        if is_index and place.required[file] < _LARGEST_INDEX:
            repository.fetch(file)
    return repository.fetch(place.path + (_MANIFEST if _MANIFEST in place.files else _METADATA)).parent


def _check_data_files(place: Place, dump: Callable[..., Any]) -> None:
    """Walks the store's tree, so that a file that is lost, cut off or elsewhere is named before any is read."""
    waiting, seen = [version["root"] for version in dump().result()["versions"][-1:]], set()
    while waiting:
        entry = waiting.pop()
        if (location := entry.get("location") or entry.get("indirect_value")) is None or location in seen:
            continue
        seen.add(location)
        _, folder, name, start, length = map(unquote, location.split(":"))
        if place.required.get(place.path + folder + name, -1) < int(start) + int(length):
            cause = f"{place.name(folder + name)} is missing or cut off."
            raise Refused(cause, FINISH_COPYING)
        if "location" in entry:
            waiting += dump(location).result()["entries"]


def _metadata(place: Place) -> Settings:
    return read_settings(place, _METADATA) if place.files.get(_METADATA) else Settings({}, place.name())


def _absent_chunks(place: Place, name: str, stored: Any, found: int) -> str | None:
    """Refuses an array with missing chunks, or only warns, since older Orbax leaves out a chunk of all zeros."""
    steps = stored.chunk_layout.write_chunk.shape or ()
    if found >= (needed := prod(ceil_div(size, step) for size, step in zip(stored.shape, steps, strict=True))):
        return None
    cause = f"{place.name(name)} has only {found} of its {needed} chunks."
    if stored.fill_value is None or _metadata(place).flag("store_array_data_equal_to_fill_value", False):
        raise Refused(cause, FINISH_COPYING)
    return f"{cause} The others are read as its fill value, as Orbax does; check that the copy is complete."


def _check_folders(place: Place, found: set[str]) -> None:
    """Refuses a checkpoint that lacks an array which its metadata lists.

    No config counts the layers, so a lost one would otherwise go unnoticed.
    """
    tree = _metadata(place).section("tree_metadata")
    leaves = (Settings(leaf, place.name(_METADATA)) for leaf in tree.values() if isinstance(leaf, dict))
    stored = (leaf for leaf in leaves if not leaf.part("value_metadata").flag("skip_deserialize", False))
    names = (".".join(str(step["key"]) for step in leaf.items("key_metadata")) for leaf in stored)
    if lost := [name for name in names if name and name not in found]:
        raise Refused(f"{place.name()} lacks {listed(lost, 'and', most=3)}.", FINISH_COPYING)


def _every_file(place: Place, depth: int) -> Iterator[str]:
    yield from map(place.require, place.files)
    for folder in place.folders if depth else ():
        yield from _every_file(place.inside(folder), depth - 1)


def _array(name: str, file: str, stored: Any) -> Array:
    dtype = TYPE_CODES.get(stored.dtype.name, stored.dtype.name)

    def fetch(box: Box) -> "Tensor":
        from ...pickle.tensors import from_bytes

        values = stored[slices(box)].read(order="C").result()
        return from_bytes(values.reshape(-1).view("uint8").data, dtype, values.shape)

    return Array(name, file, dtype, tuple(stored.shape), fetch)


def _sort(arrays: list[Array], tensors: Sorted, name: str) -> int:
    """Puts the arrays into `tensors` by their roles, and returns the head size."""
    head_size, width = 0, 0
    for array in sorted(arrays, key=lambda array: "embedder" not in array.name):  # the embedding tells the width
        found = _NAME.fullmatch(array.name.replace("/", "."))
        layer, path = (int(found[1]) if found[1] else None, found[2]) if found else (None, "")
        parts: dict[str, Array] = {}
        if layer is None:
            parts = {_OUTER[path]: array} if path in _OUTER else {}
        elif path in NORMS:
            parts = {NORMS[path]: array}
        elif keys := _ATTENTION.get(path):
            parts = {key: by_head(part) for key, part in _unstacked(array, keys, 3).items()}
            head_size = array.shape[-1]
        elif path == "attn.attn_vec_einsum":
            parts = {"attention_out": from_heads(array)}
        elif path == "mlp.gating_einsum":
            halves = _unstacked(array, ("gate_proj", "up_proj"), 2)
            # The larger Gemma 2 models store it the other way round.
            parts = {key: half.transposed() if half.shape[0] == width else half for key, half in halves.items()}
        elif path == "mlp.linear":
            parts = {"down_proj": array.transposed()}
        for key, part in parts.items():
            tensors.put(Slot(layer, key), part)
        if not parts:
            tensors.strays.append(array)
        if EMBEDDING not in tensors.slots:
            break
        width = tensors.slots[EMBEDDING].expect(None, None).shape[1]
    if not head_size:
        cause = f"{name} is an Orbax checkpoint, but does not have the arrays of Gemma 1 or 2."
        raise Refused(cause, "Give the model in the Hugging Face layout.")
    return head_size


def _unstacked(array: Array, keys: Sequence[str], axes: int) -> dict[str, Array]:
    if len(keys) == 1:
        return {keys[0]: array}
    array.expect(len(keys), *[None] * axes)
    return {key: array.at(index) for index, key in enumerate(keys)}
