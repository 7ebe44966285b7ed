"""The source that a base model and an adapter make together: its config, its headers, and what each tensor needs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...models.family import Config
from ..source import ReadPart, Source, StoredFile
from .changes import Edit, LowRank, Place, Replacement
from .parameters import is_head
from .settings import LoraSettings
from .targets import Match, Matching

if TYPE_CHECKING:
    from torch import Tensor

    from .merging import Merger

_SHARED_UPDATE = (
    "The adapter updates the embedding or the head, which are one tensor in this model. As in PEFT's merge, both get "
    "the update, so the result is not quite the model that was trained."
)


@dataclass(frozen=True)
class Merged:
    """The derivation of a base model's tensors with an adapter merged in."""

    base: Source
    adapter: Source
    edits: Mapping[str, list[Edit]]  # by tensor, in the order in which they apply
    origins: Mapping[str, str] = field(default_factory=dict)  # the embedding, for a head that is no longer tied to it

    def is_replaced(self, tensor: str) -> bool:
        return any(isinstance(edit.change, Replacement) for edit in self.edits.get(tensor, ()))

    def files_of(self, tensor: str) -> list[StoredFile]:
        own = self.adapter.stored_files if tensor in self.edits else []
        return own if self.is_replaced(tensor) else [*own, *self.base.files_of(self.origins.get(tensor, tensor))]

    def reads_parts(self, tensor: str) -> bool:
        if self.is_replaced(tensor):
            return self.adapter.reads_parts(next(iter(self.adapter.headers)))  # they are all in one file
        return self.base.reads_parts(self.origins.get(tensor, tensor))

    def read(self, tensor: str, part: range | None, read: ReadPart) -> "Tensor":
        return self._merger.read(tensor, part, read)

    @cached_property
    def _merger(self) -> "Merger":
        from .merging import Merger  # it needs torch, which a plan does without

        return Merger(self.base, self.adapter, self.edits, self.origins)


def merge(base: Source, adapter: Source, settings: LoraSettings) -> Source:
    """The base model as the adapter changes it. It is still in the base model's repository."""
    matching = Matching(adapter.headers, settings, base)
    tie, config, headers = _Tie(matching, settings), base.config, dict(base.headers)
    edits: dict[str, list[Edit]] = defaultdict(list)
    for match in matching.matches:
        for place in tie.places(match):
            edits[place.stored].append(Edit(place, match.change))
    origins = {tie.head: tie.embedding} if tie.is_parted and tie.head not in headers else {}
    if tie.is_parted:
        headers[tie.head] = replace(headers.get(tie.head, headers[tie.embedding]), place=None)
    if tie.is_ended:
        config = _with(config, "tie_word_embeddings", False)
    notes = [f"The adapter is merged into {base.repository.name}, and changes {len(edits)} of its tensors."]
    if matching.vocabulary:
        config = _with(config, "vocab_size", matching.vocabulary)
        notes.append(f"The vocabulary has {matching.vocabulary:,} tokens, as in the adapter.")
        for stored, own in edits.items():
            for change in (edit.change for edit in own if edit.place == Place(stored)):
                if isinstance(change, Replacement) and not change.is_split:
                    headers[stored] = replace(headers[stored], shape=adapter.headers[change.tensor].shape)
    return Source(
        base.repository,
        config,
        headers,
        dropped={**base.dropped, **matching.dropped},
        notes=(*base.notes, *notes),
        warnings=(*base.warnings, *([_SHARED_UPDATE] if tie.updates and not tie.is_parted else [])),
        derivation=Merged(base, adapter, dict(edits), origins),
    )


class _Tie:
    """What becomes of a head that is tied to the embedding.

    A copy that was trained in full ends the tie. With `ensure_weight_tying` each of the two has factors, which are
    meant to be equal. PEFT's merge adds both to the one tensor, and so doubles the update; here each gets its own, and
    the output is tied again if they come out equal. Any other change goes to both, as it does in PEFT.
    """

    def __init__(self, matching: Matching, settings: LoraSettings) -> None:
        parameters, is_ensured = matching.parameters, settings.flag("ensure_weight_tying")
        self.embedding = parameters.embedding or ""
        holder = "language_model." if self.embedding.startswith("language_model.") else ""
        self.head = parameters.head or f"{holder}lm_head.weight"
        self._stored = [name for name in (self.embedding, parameters.head) if name and parameters.is_tied]
        shared = [match for match in matching.matches if match.parameter.places[0].stored in self._stored]
        self.updates = sum(isinstance(match.change, LowRank) for match in shared)
        self.is_ended = not is_ensured and any(settings.copies(m.name.removesuffix(".weight")) for m in shared)
        self.is_parted = self.is_ended or (is_ensured and self.updates > 1)

    def places(self, match: Match) -> tuple[Place, ...]:
        if match.parameter.places[0].stored not in self._stored:
            return match.parameter.places
        if self.is_ended or (self.is_parted and isinstance(match.change, LowRank)):
            return (Place(self.head if is_head(match.name) else self.embedding),)
        return tuple(map(Place, (self.embedding, self.head) if self.is_parted else self._stored))


def _with(config: dict[str, Any], key: str, value: object) -> dict[str, Any]:
    """The config with a new setting for the language model, wherever it is stated."""
    if not (text := Config(config).section("text_config")):
        return config | {key: value}
    is_also_outer = key in config or key == "tie_word_embeddings"
    return config | {"text_config": text | {key: value}} | ({key: value} if is_also_outer else {})
