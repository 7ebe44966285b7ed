"""Finds the document in each row of a table or a dataset, by the names of its columns."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from ..errors import Refused
from ..wording import listed
from .chats import Cells, chat_of, is_blank, is_message, pair_chat, parsed
from .documents import Document, Text, Tokens, cleaned

Rows = Iterator[tuple[str, object]]  # each row with its place, for a message

LIST_COLUMNS = ("input_ids", "messages", "conversations", "conversation")
_SURE_COLUMNS = (*LIST_COLUMNS, "text")  # other names may also head a column of labels, such as medical codes
_BEFORE_PAIRS, _AFTER_PAIRS = (*_SURE_COLUMNS, "article", "content", "document"), ("prompt", "code")
_QUESTIONS = ("prompt", "instruction", "question", "problem", "query", "input")
_ANSWERS = ("completion", "output", "response", "solution", "answer", "chosen", "target")
_ROWS_JUDGED, _LABEL_LETTERS = 50, 20


class UnclearColumn(Refused):
    """The error for rows that do not show which column holds the text. The user has to name it."""


def columns_to_read(names: Collection[str], column: str | None) -> list[tuple[str, ...]]:
    """The ways to read a row with these lower-case columns, best first. Each is a column, or a question and answer."""
    if column:
        return [(name,) for name in names if name == column.strip().lower()]
    pairs = [(question, answer) for question in _QUESTIONS for answer in _ANSWERS]
    ways = [*((name,) for name in _BEFORE_PAIRS), *pairs, *((name,) for name in _AFTER_PAIRS)]
    return [way for way in ways if all(name in names for name in way)]


def cells_of(row: Mapping[Any, Any], column: str | None) -> dict[str, Any]:
    """A row's cells under lower-case names. For a request of an OpenAI batch file, they are those of its body."""
    cells = {str(name).strip().lower(): cell for name, cell in row.items()}
    if isinstance(body := cells.get("body"), Mapping) and not columns_to_read(cells, column):
        return {str(name).strip().lower(): cell for name, cell in body.items()}
    return cells


def documents_in(rows: Rows, column: str | None, name: str) -> Iterator[Document]:
    """Yields the documents of one file or dataset, after checking on its first rows that the text column is clear."""
    first = list(islice(rows, _ROWS_JUDGED))
    if not column:
        _refuse_unclear_column([cells_of(row, None) for _, row in first if isinstance(row, Mapping)], name)
    return filter(None, (_document(row, column, place) for place, row in chain(first, rows)))


def without_nulls(value: Any) -> Any:
    """A cell without the null fields that Arrow adds, so that all the objects of a column have the same fields."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) and value and type(value[0]) is dict else value


def _refuse_unclear_column(rows: list[dict[str, Any]], name: str) -> None:
    """Refuses a column that was picked by its name, if it holds only labels or another column holds more text."""
    names = dict.fromkeys(name for row in rows for name in row)
    ways = columns_to_read(names, None)
    if not ways or len(ways[0]) > 1 or (chosen := ways[0][0]) in _SURE_COLUMNS:
        return
    if any(isinstance(row.get(chosen), list) for row in rows):
        return
    texts = {name: [row[name] for row in rows if isinstance(row.get(name), str)] for name in names}
    letters = {name: sum(map(len, cells)) for name, cells in texts.items()}
    holds_labels = letters[chosen] < _LABEL_LETTERS * len(texts[chosen])
    others = (name for name in names if name and name != chosen and any(map(_has_letters, texts[name])))
    if rivals := [name for name in others if holds_labels or letters[name] > letters[chosen]]:
        cause = f"In {name}, the text may be in the column {listed(map(repr, (chosen, *rivals)))}."
        raise UnclearColumn(cause, "Name the right one with --calib-column.")


def _has_letters(text: str) -> bool:
    return any(map(str.isalpha, text))


def _document(row: object, column: str | None, place: str) -> Document | None:
    """The document in one row, or None for a blank row."""
    if not isinstance(row, Mapping):
        return _cell_document(row, {}, (), place)
    cells = cells_of(row, column)
    ways = columns_to_read(cells, column) or ([] if column or len(cells) > 1 else [(name,) for name in cells])
    if cells and not ways:
        wanted = repr(column) if column else "'text' or 'messages', nor a pair such as 'prompt' and 'completion'"
        raise UnclearColumn(f"{place} has no column {wanted}.", f"Name one of {listed(cells)} with --calib-column.")
    filled = [way for way in ways if not all(is_blank(cells[name]) for name in way)]
    way = next((way for way in filled if not any(is_blank(cells[name]) for name in way)), next(iter(filled), None))
    if way is None:
        return None
    return (
        _pair_document(cells, *way, place=place) if len(way) > 1 else _cell_document(cells[way[0]], cells, way, place)
    )


def _cell_document(value: object, cells: Cells, columns: tuple[str, ...], place: str) -> Document | None:
    is_list_column = bool(columns) and columns[0] in LIST_COLUMNS
    if is_list_column:
        value = parsed(value, place, f"Write the {columns[0]} of each row as a JSON list.")
    if is_blank(value):
        return None
    if isinstance(value, str):
        return Text(cleaned(value).strip(), columns=columns)
    if isinstance(value, list) and all(type(item) is int for item in value):
        mask = parsed(cells.get("attention_mask") or None, place, "Write the attention_mask as a JSON list.")
        if isinstance(mask, list) and len(mask) == len(value):  # padding would skew the statistics
            value = [token for token, kept in zip(value, mask, strict=True) if kept]
        return Tokens(value, columns=columns)
    if isinstance(value, list) and (_are_objects(value) or (is_list_column and all(map(_spells_object, value)))):
        return chat_of(value, cells, columns, place)
    raise Refused(f"{place} holds {str(value)[:40]!r}.", "A row must hold text, a list of messages, or token ids.")


def _are_objects(items: Iterable[object]) -> bool:
    return all(isinstance(item, Mapping) for item in items)


def _spells_object(item: object) -> bool:
    """Whether this is a JSON object in the form that a Parquet column of JSON gives it."""
    return isinstance(item, str) and item.startswith("{")


def _pair_document(cells: Cells, question: str, answer: str, *, place: str) -> Document:
    """Makes one document of a question and its answer.

    A prompt and its completion are joined as they stand, as trainers join them. Other pairs become a chat.
    """
    asked, answered = cells[question], cells[answer]
    if any(isinstance(cell, list) and any(map(is_message, cell)) for cell in (asked, answered)):
        before, after = _turns(asked, "user"), _turns(answered, "assistant")
        # Preference data often repeats the prompt at the start of each answer.
        repeats_prompt = any(is_message(turn) and turn.get("role") == "user" for turn in after[: len(before) + 1])
        return chat_of(
            after if answer == "chosen" and repeats_prompt else before + after, cells, (question, answer), place
        )
    if (question, answer) == ("prompt", "completion") and all(isinstance(c, str | None) for c in (asked, answered)):
        return Text(cleaned((asked or "") + (answered or "")).strip(), columns=(question, answer))
    return pair_chat(cells, question, answer, place)


def _turns(cell: object, role: str) -> list[Any]:
    return cell if isinstance(cell, list) else [] if is_blank(cell) else [{"role": role, "content": cell}]
