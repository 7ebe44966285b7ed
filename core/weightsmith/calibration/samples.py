"""Documents to equal windows of tokens. Documents are packed end to end, so no padding ever reaches a statistic."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..errors import Refused, first_line
from ..sources.access import HubAccess
from ..sources.model import Model
from .data import NO_TOKENIZER, Data
from .dataset_rows import dataset_documents
from .documents import Chat, Document, Text, Tokens

# Samples are drawn from this many times as many windows, or from the whole of a small source.
_POOL_FACTOR, _SMALLEST_POOL_TOKENS = 8, 2**17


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
    return data.plain_documents() if data.kind in ("builtin", "file") else dataset_documents(data, access)


class Packer:
    def __init__(self, model: Model) -> None:
        self._model = model

    def draw(self, documents: Iterable[Document], name: str, count: int, length: int, seed: int) -> Samples:
        """A seeded choice of windows, in their order in the source; fewer than `count` if that is all there is."""
        pool = self.first(documents, name, max(count * _POOL_FACTOR, _SMALLEST_POOL_TOKENS // length), length).windows
        chosen = random.Random(seed).sample(range(len(pool)), min(count, len(pool)))
        return Samples([pool[index] for index in sorted(chosen)])

    def first(self, documents: Iterable[Document], name: str, count: int, length: int) -> Samples:
        """The first windows. Data that does not fill one window gives a single, shorter one."""
        windows: list[list[int]] = []
        pending: list[int] = []
        for document in documents:
            # A model that was trained with a start token leans on it, so every window of text gets one.
            start = [] if isinstance(document, Tokens) else self._start_tokens
            for token in self._encode(document, name, is_first=not windows and not pending):
                pending = pending or list(start)
                pending.append(token)
                if len(pending) == length:
                    windows.append(pending)
                    pending = []
                    if len(windows) == count:
                        return Samples(windows)
        if not windows and len(pending) < 2:
            raise Refused(f"{name} holds no text to use.", "Give data with at least a few sentences.")
        return Samples(windows or [pending])

    def _encode(self, document: Document, name: str, *, is_first: bool) -> list[int]:
        if isinstance(document, Tokens):
            ids = document.ids
        else:
            text = self._rendered(document) if isinstance(document, Chat) else document.text
            ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
            if ids[: len(self._start_tokens)] == self._start_tokens:
                ids = ids[len(self._start_tokens) :]
            separator = self._tokenizer.eos_token_id
            if isinstance(document, Text) and not (is_first or document.continues or separator is None):
                ids = [separator, *ids]
        vocabulary = self._model.architecture.vocabulary
        if (stray := next((token for token in ids if not 0 <= token < vocabulary), None)) is not None:
            cause = f"{name} gives the token {stray}, outside the model's vocabulary of {vocabulary}."
            raise Refused(cause, "Use the tokenizer that belongs to this model.")
        return ids

    def _rendered(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise Refused("The data holds chats, and the tokenizer has no chat template.", "Give plain text instead.")
        from jinja2 import TemplateError

        try:
            return str(self._tokenizer.apply_chat_template(chat.messages, tokenize=False))
        except TemplateError as error:
            cause = f"The model's chat template rejects a conversation: {first_line(error)}."
            raise Refused(cause, "Mend that conversation's roles, or give plain text.") from error

    @cached_property
    def _start_tokens(self) -> list[int]:
        start = self._tokenizer.bos_token_id
        return [start] if self._tokenizer("a").input_ids[:1] == [start] else []

    @cached_property
    def _tokenizer(self) -> Any:
        model = self._model
        if not model.has_tokenizer:
            raise Refused(*NO_TOKENIZER)
        from transformers import AutoTokenizer

        repository = model.tokenizer_repository
        files = [file for file in repository.files if file in model.side_files or file == "config.json"]
        folder = [repository.fetch(file) for file in files].pop().parent
        try:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            cause = f"The tokenizer of {repository.name} does not load: {first_line(error)}."
            raise Refused(cause, "Get its files again, or give another with --tokenizer.") from error
