"""Draws equal windows of tokens from documents. They are packed end to end, so no padding reaches a statistic."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import Refused
from ..sources.hub.access import DEFAULT_ACCESS, HubAccess
from ..sources.model import Model
from .chat_template import ChatRenderer
from .dataset_rows import dataset_documents
from .documents import Chat, Document, Text, Tokens
from .origin import Data, too_little
from .reservoir import passages, random_sample, up_to
from .tokenizer import Tokenizer, load_tokenizer

# Samples are chosen from a pool of windows. Data that fits in this many times as many windows is the pool itself.
_POOL_FACTOR, _SMALLEST_POOL_TOKENS = 8, 2**17
_SAMPLED_POOL_FACTOR = 2  # larger data gives a pool of random passages, each this many windows long
_STREAMED_POOLS = 64  # how many pools' worth of a Hub dataset are read to choose one


@dataclass(frozen=True)
class Samples:
    windows: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.windows))

    @property
    def sha256(self) -> str:
        return hashlib.sha256(json.dumps(self.windows).encode()).hexdigest()


def documents_of(data: Data, access: HubAccess) -> Iterator[Document]:
    return dataset_documents(data, access) if data.is_dataset else data.plain_documents()


@dataclass
class Reading:
    """What was learnt about the data while reading it, such as which columns were used."""

    renderer: ChatRenderer | None = None
    columns: dict[str, None] = field(default_factory=dict)  # in the order of their first use

    @property
    def warnings(self) -> list[str]:
        return self.renderer.warnings if self.renderer else []


class Packer:
    def __init__(self, model: Model, access: HubAccess = DEFAULT_ACCESS) -> None:
        self._model, self._access = model, access
        self._readings: dict[str, Reading] = {}

    def reading(self, name: str) -> Reading:
        return self._readings.setdefault(name, Reading())

    def sample(self, data: Data, count: int, length: int) -> Samples:
        """A seeded choice of windows from all of the data, or fewer than `count` if that is all there is."""
        name, seed, size = data.settings.data, data.settings.seed, _pool_size(count, length)
        start = self.first(documents_of(data, self._access), name, size + 1, length).windows
        from_start = _choose(start[:size], count, seed)
        # A recipe keeps the tokens that it recorded, even where they came from the start of the data alone.
        if len(start) <= size or data.kind == "builtin" or from_start.sha256 == data.settings.sha256:
            return from_start
        del start
        tokens = max(_SAMPLED_POOL_FACTOR * count * length, _SMALLEST_POOL_TOKENS)
        for spare in (1, 8, 64):  # some text gives far fewer tokens than its size suggests
            if len(pool := self._random_pool(data, spare * tokens, count, length)) >= count:
                break
        return _choose(pool, count, seed)

    def draw(self, documents: Iterable[Document], name: str, count: int, length: int, seed: int) -> Samples:
        """A seeded choice among the first windows of these documents."""
        return _choose(self.first(documents, name, _pool_size(count, length), length).windows, count, seed)

    def first(self, documents: Iterable[Document], name: str, count: int | None, length: int) -> Samples:
        """The first `count` windows, or all of them. Data that does not fill one window gives a single, shorter one."""
        windows: list[list[int]] = []
        pending: list[int] = []
        for document in self._rendered(documents, name):
            # A model that was trained with a start token leans on it, so every window of text gets one.
            start = [] if isinstance(document, Tokens) else self._tokenizer.start
            for token in self._tokens(document, name, is_first=not windows and not pending):
                pending = pending or start[: length - 1]
                pending.append(token)
                if len(pending) == length:
                    windows.append(pending)
                    pending = []
                    if len(windows) == count:
                        return Samples(windows)
        if not windows and len(pending) < 2:
            raise too_little(name, len(pending))
        return Samples(windows or [pending])

    def _random_pool(self, data: Data, tokens: int, count: int, length: int) -> list[list[int]]:
        """The windows of random passages that hold about this many tokens. Nothing else is rendered or tokenized."""
        name, chance, passage = data.settings.data, random.Random(data.settings.seed), _SAMPLED_POOL_FACTOR * length
        if data.kind == "hub dataset":
            documents = up_to(dataset_documents(data, self._access, shuffled=True), _STREAMED_POOLS * tokens)
        else:
            documents = documents_of(data, self._access)
        chosen = random_sample(passages(documents, passage), tokens, count, chance)
        # A long chat can be cut only once it is text.
        chosen = random_sample(passages(self._rendered(chosen, name), passage), tokens, count, chance)
        return [window for window in self.first(chosen, name, None, length).windows if len(window) == length]

    def _rendered(self, documents: Iterable[Document], name: str) -> Iterator[Text | Tokens]:
        reading = self.reading(name)
        for document in documents:
            reading.columns |= dict.fromkeys(document.columns)
            if isinstance(document, Chat):
                reading.renderer = reading.renderer or ChatRenderer(self._tokenizer, name)
                yield reading.renderer.text_of(document)
            else:
                yield document

    def _tokens(self, document: Text | Tokens, name: str, *, is_first: bool) -> Iterator[int]:
        vocabulary = self._model.architecture.vocabulary
        for ids in [document.ids] if isinstance(document, Tokens) else self._encoded(document, is_first=is_first):
            if (stray := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
                cause = f"{name} gives the token {stray}, outside the model's vocabulary of {vocabulary}."
                raise Refused(cause, "Use the tokenizer that belongs to this model.")
            yield from ids

    def _encoded(self, document: Text, *, is_first: bool) -> Iterator[list[int]]:
        """A text's tokens in pieces, after a separator if it starts a new document, and without a start token."""
        start, separator = self._tokenizer.start, self._tokenizer.separator
        if not (is_first or document.continues or separator is None):
            yield [separator]
        for number, ids in enumerate(self._tokenizer.encode_in_pieces(document.text)):
            yield ids[len(start) :] if number == 0 and ids[: len(start)] == start else ids

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._model, trust_remote_code=self._access.trust_remote_code)


def _pool_size(count: int, length: int) -> int:
    return max(count * _POOL_FACTOR, _SMALLEST_POOL_TOKENS // length)


def _choose(pool: list[list[int]], count: int, seed: int) -> Samples:
    """A seeded choice of windows, in their order in the pool."""
    chosen = random.Random(seed).sample(range(len(pool)), min(count, len(pool)))
    return Samples([pool[index] for index in sorted(chosen)])
