"""Reads the rows of a JSON or JSON Lines file, a few at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from ..errors import Refused
from .chats import is_message
from .rows import LIST_COLUMNS, Rows, cells_of, columns_to_read

_READ_AHEAD = 2**18  # characters
_ROW_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]{1,100}"\s*:')
_KEY = re.compile(r'"([^"\n]{1,100})"\s*:')
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined have a byte order mark each
_FIX = 'Write one object a line, such as {"text": "..."}, or one array of them.'


def starts_with_row(start: str, column: str | None) -> bool:
    """Whether the start of a file is a JSON object that has a column to read."""
    keys = {key.lower() for key in _KEY.findall(start.lstrip().partition("\n")[0])}
    return bool(_ROW_START.match(start) and columns_to_read(keys, column))


def json_rows(stream: IO[str], name: str, column: str | None) -> Rows:
    """The rows of a series of JSON values, whatever their line breaks. Each value is a row or a list of rows."""
    values = _Values(stream, name)
    while letter := values.next_letter():
        place = f"{name}, line {values.line}"
        if letter == "[" and not values.has_whole_value():
            yield from _rows_of_list(values.items(), place)
        elif isinstance(value := values.take(), list):
            yield from _rows_of_list(iter(value), place)
        elif isinstance(value, dict) and (rows := _rows_in_object(value, column)) is not None:
            yield from _rows_of_list(iter(rows), place)
        else:
            yield place, value


class _Values:
    """A cursor over the JSON values of a stream. It holds one value, or one item of a long array, at a time."""

    def __init__(self, stream: IO[str], name: str) -> None:
        self._stream, self._name, self._decoder = stream, name, json.JSONDecoder(strict=False)
        self._text, self._at, self.line = "", 0, 1

    def next_letter(self) -> str:
        """Skips to the next value, and returns its first character. At the end of the stream that is ''."""
        while True:
            gap = _GAP.match(self._text, self._at)
            self._move_to(gap.end() if gap else self._at)
            if len(self._text) - self._at >= _READ_AHEAD // 2 or not self._read_more():
                return self._text[self._at : self._at + 1]

    def has_whole_value(self) -> bool:
        try:
            self._decoder.raw_decode(self._text, self._at)
        except (ValueError, RecursionError):
            return False
        return True

    def items(self) -> Iterator[object]:
        """The items of the array that starts here."""
        start = self.line
        self._move_to(self._at + 1)
        while (letter := self.next_letter()) != "]":
            if not letter:
                raise Refused(f"{self._name} is not valid JSON: the array of line {start} never ends.", _FIX)
            yield self.take()
        self._move_to(self._at + 1)

    def take(self) -> object:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut and self._read_more():
                    continue
                wrong = self.line + self._text.count("\n", self._at, min(error.pos, len(self._text.rstrip())))
                since = f" (in the value that starts at line {self.line})" if wrong != self.line else ""
                raise Refused(f"{self._name}, line {wrong} is not valid JSON{since}: {error.msg}.", _FIX) from error
            except (ValueError, RecursionError) as error:
                cause = f"{self._name}, line {self.line} is nested too deeply, or holds too long a number."
                raise Refused(cause, _FIX) from error
            self._move_to(end)
            return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        if more := self._stream.read(max(_READ_AHEAD, len(self._text) - self._at)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _rows_of_list(items: Iterator[object], place: str) -> Rows:
    """Reads a JSON list as rows, one for each item. A list of token ids or of chat messages is a single row."""
    for first in items:
        if type(first) is int or is_message(first):
            yield place, [first, *items]
        else:
            yield from ((f"{place}, item {number}", row) for number, row in enumerate(chain([first], items), start=1))


def _rows_in_object(value: dict[str, Any], column: str | None) -> list[Any] | None:
    """The rows of an object that holds whole columns, or a list of rows under one key. None if it is itself a row."""
    cells = cells_of(value, column)
    lists = {name: cell for name, cell in cells.items() if isinstance(cell, list)}
    if ways := columns_to_read(cells, column):
        name = ways[0][0]
        items = lists.get(name, [])
        is_one_cell = all(type(item) is int or is_message(item) for item in items)
        if is_one_cell or (name in LIST_COLUMNS and list not in map(type, items)):
            return None
        if dict in map(type, items):
            return items
        columns = {name: cell for name, cell in lists.items() if len(cell) == len(items)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if len(lists) != 1:
        return None
    (items,) = lists.values()
    are_tags_of_a_row = str in map(type, cells.values()) and dict not in map(type, items)
    return None if are_tags_of_a_row or all(type(item) is int or is_message(item) for item in items) else items
