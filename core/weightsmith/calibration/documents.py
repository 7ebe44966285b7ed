"""Documents from local files and from the built-in text. A document is text, a chat, or token ids."""

import csv
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ..errors import Refused
from ..files import open_text, read_text, unreadable
from ..wording import listed

_TEXTS = Path(__file__).with_name("texts")
_TEXT_COLUMNS = ("input_ids", "messages", "conversations", "text", "article", "content", "document", "prompt", "code")
_SPEAKERS = {"human": "user", "gpt": "assistant"}
_LINES_PER_PIECE = 200
_LINES_ABOVE_HEADER = 20


@dataclass(frozen=True)
class Text:
    text: str
    continues: bool = False  # a later piece of the same document


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


@dataclass(frozen=True)
class Tokens:
    ids: list[int]


Document = Text | Chat | Tokens


def builtin_documents(part: str) -> Iterator[Document]:
    """`calibration` or `verification`; no passage is in both."""
    for path in sorted((_TEXTS / part).glob("*.txt")):
        yield from (Text(text.strip("\n")) for text in read_text(path).split("\n%%%%\n") if text.strip())


def file_documents(path: Path, column: str | None) -> Iterator[Document]:
    """A file with an ending that no reader claims is plain text."""
    reader = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _table, ".tsv": _table}
    try:
        with open_text(path) as stream:
            if path.suffix.lower() not in reader:
                yield from _plain_text(stream)
                return
            for place, row in reader[path.suffix.lower()](stream, str(path), column):
                if document := row_document(row, column, place):
                    yield document
    except (OSError, UnicodeError) as error:
        raise unreadable(path, error) from error


def row_document(row: object, column: str | None, place: str) -> Document | None:
    """The document in one row of a file or dataset, or None for a blank row."""
    value = row
    if isinstance(row, Mapping):
        cells = {str(name).strip().lower(): cell for name, cell in row.items()}
        names = [name for name in _wanted(column) if name in cells] or ([] if column or len(cells) > 1 else list(cells))
        if cells and not names:
            fix = f"Name one of {listed(row)} with --calib-column."
            raise Refused(f"{place} has no column {listed(repr(name) for name in _wanted(column)[:4])}.", fix)
        value = next((cells[name] for name in names if cells[name]), None)
    if isinstance(value, str):
        return Text(value.replace("\r\n", "\n").strip()) if value.strip() else None
    if value is None or value == []:
        return None
    if isinstance(value, list) and all(type(item) is int for item in value):
        return Tokens(value)
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return Chat([_message(item, place) for item in value])
    raise Refused(f"{place} holds {str(value)[:40]!r}.", "A row must hold text, a list of messages, or token ids.")


def _wanted(column: str | None) -> tuple[str, ...]:
    return (column.strip().lower(),) if column else _TEXT_COLUMNS


def _message(message: Mapping[str, Any], place: str) -> dict[str, str]:
    fields = {name.lower(): value for name, value in message.items()}
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") for part in content if isinstance(part, Mapping))
    if not isinstance(role, str) or not isinstance(content, str):
        raise Refused(f"{place} has a message without a role or content.", "Give each message both, as text.")
    return {"role": _SPEAKERS.get(role.lower(), role.lower()), "content": content}


def _plain_text(stream: IO[str]) -> Iterator[Document]:
    """One document without its blank lines, in pieces so that a huge file is never read whole."""
    lines, continues = (line.rstrip() for line in stream if line.strip()), False
    while piece := list(islice(lines, _LINES_PER_PIECE)):
        yield Text("\n" * continues + "\n".join(piece), continues)
        continues = True


def _json_lines(stream: IO[str], name: str, column: str | None) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(stream, start=1):
        if line.strip():
            try:
                yield f"{name}, line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                fix = 'Write one object a line, such as {"text": "..."}.'
                raise Refused(f"{name}, line {number} is not valid JSON: {error.msg}.", fix) from error


def _json(stream: IO[str], name: str, column: str | None) -> Iterator[tuple[str, object]]:
    try:
        rows = json.load(stream)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise Refused(f"{name}, line {error.lineno} is not valid JSON: {error.msg}.", "Mend that line.") from error
        stream.seek(0)  # JSON lines are often saved as .json
        yield from _json_lines(stream, name, column)
        return
    if isinstance(rows, dict):
        lists = [
            value for key, value in rows.items() if isinstance(value, list) and key.lower() not in _TEXT_COLUMNS[:3]
        ]
        rows = lists[0] if len(lists) == 1 else [rows]
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], start=1):
        yield f"{name}, item {number}", row


def _table(stream: IO[str], name: str, column: str | None) -> Iterator[tuple[str, object]]:
    """The header is the first line that names a column we can use; that also tells the separator."""
    csv.field_size_limit(2**31 - 1)
    top = list(islice(stream, _LINES_ABOVE_HEADER))
    for skipped, line in enumerate(top):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if any(cell.strip().lower() in _wanted(column) for cell in header):
                rows = csv.reader(chain(top[skipped + 1 :], stream), delimiter=separator, skipinitialspace=True)
                for row in rows:
                    place = f"{name}, line {skipped + 1 + rows.line_num}"
                    if any(cell.strip() for cell in row[len(header) :]):
                        fix = f"Put text that contains {separator!r} in double quotes."
                        raise Refused(f"{place} has more cells than the header.", fix)
                    yield place, dict.fromkeys(header) | dict(zip(header, row, strict=False))
                return
    if first := next((line.strip() for line in top if line.strip()), None):
        cause = f"{name} has no column '{column or 'text'}'; it starts with {first[:80]!r}."
        raise Refused(cause, "Name the column with --calib-column, or add a header row.")
