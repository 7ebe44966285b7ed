"""Reads the rows of a CSV, TSV or Parquet file, a few at a time."""

import csv
from collections.abc import Iterable
from itertools import chain, islice
from typing import IO

from ..errors import Refused, first_line
from .rows import Rows, UnclearColumn, columns_to_read, without_nulls

_LINES_ABOVE_HEADER = 20
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_PARQUET_BATCH = 256


def parquet_rows(stream: IO[bytes], name: str) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_PARQUET_BATCH)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1):
            yield f"{name}, row {number}", {column: without_nulls(cell) for column, cell in row.items()}
    except pyarrow.ArrowException as error:
        cause = f"{name} is not a readable Parquet file: {first_line(error)}."
        raise Refused(cause, "Download or export it again.") from error


def csv_rows(stream: IO[str], name: str, column: str | None) -> Rows:
    csv.field_size_limit(2**31 - 1)
    top = list(islice(stream, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in top):
        return
    at, separator, header = _header(top, name, column)
    rows = csv.reader(chain(top[at + 1 :], stream), delimiter=separator, skipinitialspace=True, strict=True)
    place, names = f"{name}, line {at + 2}", _cells(header)
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                fix = f"Put text that contains {separator!r} in double quotes."
                raise Refused(f"{place} has more cells than the header.", fix)
            if _cells(row) != names:  # tables that were joined have a header each
                yield place, dict.fromkeys(header) | dict(zip(header, row, strict=False))
            place = f"{name}, line {at + 2 + rows.line_num}"
    except csv.Error as error:
        fix = 'Put a cell that holds a " in double quotes, and write each " inside it twice.'
        raise Refused(f"{place} has a stray or unclosed quote ({first_line(error)}).", fix) from error


def _cells(row: Iterable[str]) -> list[str]:
    return [name for cell in row if (name := cell.strip().removeprefix("\ufeff").lower())]


def _header(top: list[str], name: str, column: str | None) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. It is the first line that names a column to read."""
    lines = [(at, line) for at, line in enumerate(top) if line.strip(f"{_SEPARATORS} \n")]
    found = {}
    for number, (at, line) in enumerate(lines):
        for separator in _SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if columns_to_read(_cells(header), column) and number not in found:
                found[number] = at, separator if len(header) > 1 else _NO_SEPARATOR, header
    if not found:
        start = f"; it starts with {lines[0][1].strip()[:80]!r}" if lines else ""
        fix = "Name the column with --calib-column, or add a header row."
        raise UnclearColumn(f"{name} has no column '{column or 'text'}'{start}.", fix)
    first = min(found)
    is_title = len(_cells(found[first][2])) == 1 and first + 1 in found  # such as "Prompt", above the real header
    at, separator, header = found[first + is_title]
    for used in columns_to_read(_cells(header), column)[0]:
        if _cells(header).count(used) > 1:
            raise Refused(f"{name}, line {at + 1} has two columns named '{used}'.", "Rename one of them.")
    return at, separator, header
