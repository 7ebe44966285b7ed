"""A source may say that its head is tied to the embedding, and store both. Only their values tell whether that is so.

The layout unties them, since a runtime that believes the config discards the stored head. Where the two turn out to be
equal, the tie is put back, which saves the runtime a copy of the matrix.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import json_bytes
from ..planning.plan import OutputSpec
from ..targets.layout import BlockLayout, Layout

_KEY, _CHUNK_BYTES = "tie_word_embeddings", 2**22


def tie_if_equal(spec: OutputSpec, folder: Path) -> None:
    layout, architecture = spec.layout, spec.model.architecture
    if not (layout.is_whole_model and architecture.tied and spec.model.stores_head) or spec.recipe.lm_head:
        return
    embeddings, head = layout.blocks[0], layout.blocks[architecture.layers + 1]
    one, other = _place(layout, embeddings, "embedding"), _place(layout, head, "head")
    with (folder / one[0]).open("rb") as first, (folder / other[0]).open("rb") as second:
        first.seek(one[1])
        second.seek(other[1])
        sizes = (min(_CHUNK_BYTES, one[2] - start) for start in range(0, one[2], _CHUNK_BYTES))
        if one[2] != other[2] or any(first.read(size) != second.read(size) for size in sizes):
            return
    name = f"{layout.folder}config.json"
    (folder / name).write_bytes(json_bytes(_tied(layout.documents[name])).ljust(spec.files[name], b"\n"))


def _place(layout: Layout, block: BlockLayout, key: str) -> tuple[str, int, int]:
    """The file, offset and size of a module's weight."""
    entry = next(entry for entry in block.entries if entry.pieces[0].key == key)
    stored = block.stored(entry, entry.fields[0])
    return stored.file, layout.files[stored.file].offsets[stored.name], stored.size


def _tied(config: Mapping[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _tied(config["text_config"])} if isinstance(config.get("text_config"), dict) else {}
    return {**config, **inner, _KEY: True}
