"""Turns text into token ids. A tokenizer's own code runs only on request; otherwise its files are read directly."""

import base64
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Refused, first_line
from ..files import read_json_object, readable_folder
from ..models.family import RawTokenizer
from ..models.meta_model import transformers_silenced
from ..sources.containers.vocabularies import TokenizerFiles
from ..sources.model import Model
from .documents import Message
from .origin import NO_TOKENIZER

_PIECE_LETTERS, _CONTEXT_LETTERS = 2**16, 128


@dataclass(frozen=True)
class Tokenizer:
    encode: Callable[[str], list[int]]  # with no special tokens
    decode: Callable[[list[int]], str]  # skips the ids that the vocabulary lacks
    start: list[int]  # what the model expects before a text
    separator: int | None
    render_chat: Callable[[list[Message], dict[str, Any]], str] | None = None  # takes the template's other arguments

    def encode_in_pieces(self, text: str) -> Iterator[list[int]]:
        """The tokens of a text, a piece at a time, since a tokenizer needs hundreds of bytes for each character.

        Each piece ends between two tokens and is encoded after some of the text before it, so the cuts change nothing.
        """
        start = 0
        while start < len(text):
            stop, context = self._cut_near(text, start + _PIECE_LETTERS), text[max(start - _CONTEXT_LETTERS, 0) : start]
            known, ids = self.encode(context) if context else [], self.encode(context + text[start:stop])
            yield ids[len(known) :] if ids[: len(known)] == known else self.encode(text[start:stop])
            start = stop

    def _cut_near(self, text: str, place: int) -> int:
        """The first position from `place` on that no token spans."""
        for cut in range(place, min(place + _CONTEXT_LETTERS, len(text))):
            before = self.encode(text[cut - _CONTEXT_LETTERS : cut])
            if self.encode(text[cut - _CONTEXT_LETTERS : cut + _CONTEXT_LETTERS])[: len(before)] == before:
                return cut
        return place + _CONTEXT_LETTERS


def load_tokenizer(model: Model, *, trust_remote_code: bool) -> Tokenizer:
    if not model.has_tokenizer:
        raise Refused(*NO_TOKENIZER)
    repository, raw = model.tokenizer_repository, model.family.tokenizer
    files = {name: repository.fetch(name) for name in model.tokenizer_files}
    has_code = "tokenizer_config.json" in files and "auto_map" in read_json_object(files["tokenizer_config.json"])
    # One that we derived from a bare file does not know the start tokens that the family's own code would add.
    is_derived = isinstance(repository, TokenizerFiles) and raw is not None and raw.file in files
    has_plain_form = not is_derived and ("tokenizer.json" in files or "vocab.json" in files)
    reads_raw = raw is not None and raw.file in files and not (has_plain_form or (has_code and trust_remote_code))
    if has_code and not (trust_remote_code or has_plain_form or reads_raw):
        cause = (
            f"The tokenizer of {repository.name} is Python code from its publisher, which runs only if you allow it."
        )
        raise Refused(
            cause, "Read it and add --trust-remote-code; or give --tokenizer; or use --no-verify and rows of input_ids."
        )
    try:
        if raw and reads_raw:
            return _read_tiktoken(files[raw.file], raw) if raw.pattern else _read_sentencepiece(files[raw.file], raw)
        if "config.json" in repository.files:
            files["config.json"] = repository.fetch("config.json")  # it names the class, where no other file does
        with readable_folder(files) as folder:
            return _from_transformers(folder, has_code, trust_remote_code)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = f"The tokenizer of {repository.name} does not load: {first_line(error)}."
        raise Refused(cause, "Get its files again, or give another with --tokenizer.") from error


def _from_transformers(folder: Path, has_code: bool, trust_remote_code: bool) -> Tokenizer:
    import transformers

    loader: Any = transformers.AutoTokenizer
    if has_code and not trust_remote_code:
        loader = (
            transformers.PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else transformers.GPT2Tokenizer
        )
    runs_code = has_code and trust_remote_code
    # Given a config, it does not load the model's own, which may be code too.
    config = {"config": transformers.PreTrainedConfig()} if runs_code else {}
    with transformers_silenced():
        loaded = loader.from_pretrained(folder, trust_remote_code=runs_code, local_files_only=True, **config)

    def encode(text: str) -> list[int]:
        return list(loaded(text, add_special_tokens=False, verbose=False).input_ids)

    def decode(ids: list[int]) -> str:
        return str(loaded.decode(_below(len(loaded), ids), clean_up_tokenization_spaces=False))

    def render_chat(messages: list[Message], options: dict[str, Any]) -> str:
        with transformers_silenced():  # the template is always the model's own, and never one that the data brings
            return str(loaded.apply_chat_template(messages, **options | {"tokenize": False, "chat_template": None}))

    marked, plain = loaded("a").input_ids, encode("a")
    start = marked[: marked.index(plain[0])] if plain and plain[0] in marked else []
    return Tokenizer(encode, decode, start, loaded.eos_token_id, render_chat if loaded.chat_template else None)


def _below(count: int, ids: list[int]) -> list[int]:
    return [token for token in ids if 0 <= token < count]


def _read_sentencepiece(path: Path, raw: RawTokenizer) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor

    pieces = SentencePieceProcessor(model_file=str(path))
    start, end = [len(pieces) + offset for offset in raw.start], pieces.eos_id()
    return Tokenizer(
        lambda text: list(pieces.encode(text.replace("\n", raw.newline))),
        lambda ids: str(pieces.decode(_below(len(pieces), ids))).replace(raw.newline, "\n"),
        start,
        end if end >= 0 else None,
    )


def _read_tiktoken(path: Path, raw: RawTokenizer) -> Tokenizer:
    import tiktoken

    lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    encoding = tiktoken.Encoding(path.name, pat_str=raw.pattern or "", mergeable_ranks=ranks, special_tokens={})
    return Tokenizer(
        lambda text: encoding.encode_ordinary(unicodedata.normalize("NFC", text)),
        lambda ids: encoding.decode(_below(len(ranks), ids)),
        [len(ranks) + offset for offset in raw.start],
        None if raw.end is None else len(ranks) + raw.end,
    )
