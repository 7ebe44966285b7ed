"""Chooses the files to read in a folder or a ZIP archive, and tells a dataset's folder from one of text or code."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath
from zipfile import BadZipFile, ZipFile

from ..errors import Refused, first_line
from ..files import GET_IT_AGAIN, unreadable
from .data_files import TABLE_ENDINGS, DataFile, file_documents, start_of

_MADE_BY_TOOLS = {"__pycache__", "node_modules", "site-packages", "__MACOSX", "CVS", "_darcs"}
_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|citation|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|eval|val(id(ation)?)?|dev)(?![a-z])")
_CARD_WITH_CONFIGS = re.compile(r"\A---\n(?:(?!---\n).*\n)*?(configs|dataset_info):")
_DATASET_ENDINGS = (*TABLE_ENDINGS, ".arrow", ".txt")


@dataclass(frozen=True)
class Listing:
    files: tuple[DataFile, ...]  # those to read, in the order of their paths
    not_text: int = 0  # how many others were left out for being binary or unreadable


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` of the `datasets` library wrote this folder."""
    has = (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    return has or (folder / "dataset_dict.json").exists()


def list_folder(folder: Path, column: str | None) -> Listing | None:
    """The files to read under a folder, or None if it is laid out for the `datasets` library."""
    if is_saved_dataset(folder):
        return None
    files = [DataFile.at(path) for path in sorted(_walk(folder, set()))]
    data = _main_data_files(files)
    cards = (start_of(file) for file in files if file.path == folder / "README.md")
    are_splits = all(_SPLIT.search(str(file.path.relative_to(folder))) for file in data)
    if data and (data[0].ending == ".arrow" or are_splits or any(map(_CARD_WITH_CONFIGS.match, cards))):
        return None
    return _chosen(files, column)


def list_archive(path: Path, column: str | None) -> Listing:
    """The members to read in a ZIP archive, chosen as a folder's files are."""
    try:
        archive = ZipFile(path)
    except OSError as error:
        raise unreadable(path, error) from error
    except BadZipFile as error:
        raise Refused(f"{path} is damaged or cut short: {first_line(error)}.", GET_IT_AGAIN) from error
    members = sorted((member for member in archive.infolist() if not member.is_dir()), key=lambda m: m.filename)
    if any(member.flag_bits & 1 for member in members):
        raise Refused(f"{path} has a password.", "Unpack it, and give the folder.")
    wanted = (member for member in members if not any(map(_is_skipped, PurePath(member.filename).parts)))
    return _chosen([DataFile(path / m.filename, m.file_size, partial(archive.open, m)) for m in wanted], column)


def _is_skipped(name: str) -> bool:
    return name.startswith(".") or name in _MADE_BY_TOOLS


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every regular file under a folder. Links are followed, and no folder is entered twice."""
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not _is_skipped(path.name))
    except OSError as error:
        raise unreadable(folder, error) from error
    for path in paths:
        if os.path.isfile(path):  # noqa: PTH113 - unlike Path's, it takes a link that may not be followed for no file
            yield path
        elif os.path.isdir(path) and path.resolve() not in seen:  # noqa: PTH112
            yield from _walk(path, seen)


def _main_data_files(files: list[DataFile]) -> list[DataFile]:
    """The data files whose ending has the most bytes, if the folder holds mainly data and not prose or code."""
    content = [file for file in files if not _PAPERWORK.fullmatch(file.path.name)]
    sizes = Counter[str]()
    for file in content:
        sizes[file.ending] += file.size
    ending = max(sizes, key=sizes.__getitem__, default=None)
    is_mainly_data = 2 * sum(file.ending in _DATASET_ENDINGS for file in content) >= len(content)
    return [file for file in content if file.ending == ending] if ending in _DATASET_ENDINGS and is_mainly_data else []


def _chosen(files: list[DataFile], column: str | None) -> Listing:
    """Chooses the files to read.

    In a folder of tables, each must be readable and a README is skipped. In one of prose or code, any text is read.
    """
    tables = [file for file in _main_data_files(files) if file.ending in TABLE_ENDINGS]
    if tables:
        files = [file for file in files if not _PAPERWORK.fullmatch(file.path.name)]
    found = [file if tables and file.ending in TABLE_ENDINGS else _if_readable(file, column) for file in files]
    return Listing(tuple(filter(None, found)), found.count(None))


def _if_readable(file: DataFile, column: str | None) -> DataFile | None:
    """The file as rows if it has a column of text, or else as plain text. None if it is neither."""
    if file.ending in TABLE_ENDINGS:
        with suppress(Refused):
            if (first := next(file_documents(file, column), None)) and first.columns:
                return file
        file = replace(file, is_plain_text=True)
    with suppress(Refused):
        start_of(file)
        return file
    return None
