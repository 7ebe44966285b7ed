"""A document is one piece of calibration data: a text, a chat, or token ids. The built-in text is read here too."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..files import read_text

_TEXTS = Path(__file__).with_name("texts")
BYTES_PER_TOKEN = 3  # for estimates without a tokenizer; code and Chinese take about this many, and English more

Message = dict[str, Any]


@dataclass(frozen=True)
class _Document:
    columns: tuple[str, ...] = field(default=(), compare=False, kw_only=True)  # those of its row that it was read from


@dataclass(frozen=True)
class Text(_Document):
    text: str
    continues: bool = False  # no separator token goes before it, as for a later piece of the same document


@dataclass(frozen=True)
class Chat(_Document):
    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)  # the chat template's other arguments, such as `tools`
    is_pair: bool = False  # it was made from columns of text, so it also reads as plain text


@dataclass(frozen=True)
class Tokens(_Document):
    ids: list[int]


Document = Text | Chat | Tokens


def builtin_documents(part: str) -> Iterator[Document]:
    """The built-in passages for `calibration` or for `verification`. No passage is in both."""
    for path in sorted((_TEXTS / part).glob("*.txt")):
        yield from (Text(text.strip("\n")) for text in read_text(path).split("\n%%%%\n") if text.strip())


def estimated_tokens(document: Document) -> float:
    """About how many tokens a document gives, judged by its size. For token ids the number is exact."""
    if isinstance(document, Tokens):
        return len(document.ids)
    # The names of a chat's fields stand in for the marks that its template adds.
    text = document.text if isinstance(document, Text) else f"{document.messages}{document.options or ''}"
    return len(text.encode(errors="replace")) / BYTES_PER_TOKEN


def cleaned(text: str) -> str:
    """The text with Unix line ends, and without the halves of emoji in scraped data, which no tokenizer takes."""
    return text.replace("\r\n", "\n").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
