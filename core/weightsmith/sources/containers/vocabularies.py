"""The tokenizer of a container, or a bare file, as the files that transformers and the servers load."""

import io
import json
import shutil
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import IO, TYPE_CHECKING, Any

from ... import limits
from ...errors import Refused
from ...files import json_bytes
from ...wording import size
from ..contents import tokenizer_files
from ..pickle.index import parsing
from ..repository import TensorHeader
from .place import Place

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_END_OF_TEXT = "<|endoftext|>"


class TokenizerFiles:
    """A repository in memory. Its files reach a temporary folder only when a job asks for their paths."""

    def __init__(
        self, name: str, contents: Mapping[str, bytes], vocabulary: int = 0, token_ids: Mapping[str, int] | None = None
    ) -> None:
        self.name, self._contents, self.vocabulary, self.token_ids = name, contents, vocabulary, token_ids or {}
        self.commit: str | None = None
        self.files = {file: len(content) for file, content in contents.items()}
        self.folders: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        if (needed := sum(self.files.values())) > shutil.disk_usage(gettempdir()).free:
            cause = f"The tokenizer needs {size(needed)} in {gettempdir()}, which is full."
            raise Refused(cause, "Free some space, or set TMPDIR to another folder.")
        folder = Path(mkdtemp(prefix="weightsmith-tokenizer-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for file, content in self._contents.items():
            (folder / file).write_bytes(content)
        return folder

    def local_path(self, file: str) -> Path | None:
        return None

    def fetch(self, file: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        return self._folder / file

    def stream(self, file: str) -> IO[bytes]:
        return io.BytesIO(self._contents[file])

    def headers(self, file: str) -> dict[str, TensorHeader]:
        return {}

    def inside(self, folder: str) -> "TokenizerFiles":
        return TokenizerFiles(self.name, {})


Made = tuple[dict[str, bytes], int, dict[str, int]]


def _read(place: Place, file: str) -> bytes:
    """Reads a tokenizer's file. Text is re-encoded as plain UTF-8, which is all that transformers reads."""
    content = place.read(file, limits.JSON_BYTES)
    with parsing(place.name(file), "text file"):
        is_text = file.endswith((".json", ".txt", ".jinja"))
        return content.decode(json.detect_encoding(content)).encode() if is_text else content


def from_sentencepiece(place: Place, file: str, name: str) -> TokenizerFiles:
    content = _read(place, file)
    with parsing(place.name(file), "SentencePiece model"):
        return TokenizerFiles(name, *_translated(content))


@lru_cache(maxsize=1)  # Gemma's takes seconds, and a wizard opens its model again and again
def _translated(content: bytes) -> Made:
    from .sentence_pieces import translate

    return _made(*translate(content), {"tokenizer.model": content})


def from_merges(place: Place, vocabulary_file: str, merges_file: str, name: str) -> TokenizerFiles:
    """Builds a tokenizer from GPT-2's two files, the vocabulary and the merges."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary, merges = (_read(place, file) for file in (vocabulary_file, merges_file))
    with parsing(f"{place.name(vocabulary_file)} with {merges_file}", "BPE tokenizer"):
        ids, lines = json.loads(vocabulary), merges.decode().splitlines()
        pairs = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        tokenizer = Tokenizer(models.BPE(ids, pairs))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        special = dict.fromkeys(("bos_token", "eos_token"), _END_OF_TEXT) if _END_OF_TEXT in ids else {}
        tokenizer.add_special_tokens([*special.values()])
        return TokenizerFiles(name, *_made(tokenizer, special, {"vocab.json": vocabulary, "merges.txt": merges}))


def _made(tokenizer: "Tokenizer", special: Mapping[str, str], originals: dict[str, bytes]) -> Made:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **special,
    }
    files = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json_bytes(settings)}
    return originals | files, *_facts(tokenizer.get_vocab(), special)


def _facts(ids: Mapping[str, int], settings: Mapping[str, Any]) -> tuple[int, dict[str, int]]:
    named: dict[str, Any] = {f"{role}_token_id": settings.get(f"{role}_token") for role in ("bos", "eos", "pad")}
    tokens = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}
    return max(ids.values()) + 1, {key: ids[token] for key, token in tokens.items() if token in ids}


def from_folder(place: Place, name: str) -> TokenizerFiles:
    """Reads a tokenizer from a folder that transformers saved."""
    files = tokenizer_files(TokenizerFiles(name, dict.fromkeys(place.matching("*"), b"")))
    contents = {file: _read(place, file) for file in files}
    if "tokenizer.json" not in contents:
        return TokenizerFiles(name, contents)
    from tokenizers import Tokenizer

    with parsing(place.name(), "tokenizer"):
        ids = Tokenizer.from_buffer(contents["tokenizer.json"]).get_vocab()
        return TokenizerFiles(name, contents, *_facts(ids, json.loads(contents.get("tokenizer_config.json", "{}"))))


def found_in(place: Place, name: str) -> TokenizerFiles | None:
    """Looks for a tokenizer in a folder, for a checkpoint whose config does not name its file."""
    if place.matching("tokenizer.json"):
        return from_folder(place, name)
    files = place.matching("tokenizer.model", "*.spm") or place.matching("*.model")
    return from_sentencepiece(place, files[0], name) if len(files) == 1 else None
