"""Reads the documents of one local file, which may be compressed. Its ending chooses the reader."""

import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO
from zipfile import BadZipFile

from ..errors import Refused, WeightsmithError, first_line
from ..files import GET_IT_AGAIN, as_text, impostor, unreadable
from .documents import Document, Text
from .json_rows import json_rows, starts_with_row
from .rows import documents_in
from .table_rows import csv_rows, parquet_rows

_READERS = {".jsonl": json_rows, ".ndjson": json_rows, ".json": json_rows, ".csv": csv_rows, ".tsv": csv_rows}
TABLE_ENDINGS = (*_READERS, ".parquet")
_START_LETTERS = 2**16
_PIECE_LINES, _PIECE_LETTERS = 200, 2**20


@dataclass(frozen=True)
class DataFile:
    """A file on disk, or a member of a ZIP archive."""

    path: Path
    size: int
    open: Callable[[], IO[bytes]]
    is_plain_text: bool = False  # whatever its ending says, as for the package.json among a repository's code

    @classmethod
    def at(cls, path: Path) -> "DataFile":
        try:
            return cls(path, path.stat().st_size, lambda: path.open("rb"))
        except OSError as error:
            raise unreadable(path, error) from error

    @property
    def compression(self) -> str | None:
        """The name of the file's compression in fsspec, the library that `datasets` decompresses with."""
        from fsspec.utils import infer_compression

        found: str | None = infer_compression(self.path.name)
        return None if found == "zip" else found  # an archive is read as a folder

    @property
    def ending(self) -> str:
        """The ending that tells the content, which is `.jsonl` for `data.JSONL.gz`."""
        return PurePath(self.path.stem if self.compression else self.path.name).suffix.lower()


def file_documents(file: DataFile, column: str | None) -> Iterator[Document]:
    """A file's documents. One whose ending no reader claims is plain text, unless it starts with a row of JSON."""
    name = str(file.path)
    if file.ending == ".parquet":
        with _bytes_of(file) as raw:
            yield from documents_in(parquet_rows(raw, name), column, name)
        return
    holds_json = starts_with_row(start_of(file), column)
    reader = None if file.is_plain_text else _READERS.get(file.ending, json_rows if holds_json else None)
    with _bytes_of(file) as raw, as_text(raw) as stream:
        yield from documents_in(reader(stream, name, column), column, name) if reader else _plain_text(stream)


def start_of(file: DataFile) -> str:
    """Reads the start of a file's text. A file that holds no text is refused."""
    with _bytes_of(file) as raw:
        start = raw.read(64)
    if start and b"<" not in start and (problem := impostor(file.path, start)):  # HTML is valid calibration text
        raise Refused.because([problem])
    with _bytes_of(file) as raw, as_text(raw) as stream:
        text = stream.read(_START_LETTERS)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        cause = f"{file.path} is a binary file: it has a NUL character in its line {line}."
        raise Refused(cause, "Give text, a table, or a folder of them. If it is text, remove that character.")
    return text


@contextmanager
def _bytes_of(file: DataFile) -> Iterator[IO[bytes]]:
    """Opens the file's content, decompressed. Any error in reading it becomes a refusal."""
    from fsspec.compression import compr

    try:
        with file.open() as stored, compr[file.compression](stored, mode="rb") as content:
            yield content
    except UnicodeError as error:
        raise Refused(f"{file.path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.") from error
    except WeightsmithError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise unreadable(file.path, error) from error
        if not (file.compression or isinstance(error, OSError | EOFError | BadZipFile | zlib.error | lzma.LZMAError)):
            raise
        raise Refused(f"{file.path} is damaged or cut short: {first_line(error)}.", GET_IT_AGAIN) from error


def _plain_text(stream: IO[str]) -> Iterator[Document]:
    """A text file as one document, in pieces so that a huge one is never held whole.

    The line breaks before its first line and after its last are all that is left out.
    """
    piece, lines, letters, breaks, continues = list[str](), 0, 0, 0, False
    for line in iter(partial(stream.readline, _PIECE_LETTERS), ""):
        if line != "\n":
            if lines == _PIECE_LINES or letters >= _PIECE_LETTERS:
                yield Text("".join(piece), continues)
                piece, lines, letters, continues = [], 0, 0, True
            gap = "\n" * breaks if piece or continues else ""
            piece.append(gap + line.removesuffix("\n"))
            lines, letters, breaks = lines + 1, letters + len(line), 0
        breaks += line.endswith("\n")
    if (text := "".join(piece)).strip():
        yield Text(text, continues)
