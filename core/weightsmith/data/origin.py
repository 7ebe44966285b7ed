"""Finds what a recipe's `calibration.data` names: the built-in text, a file, a folder, or a dataset on the Hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

from ..errors import Refused, nearest
from ..files import absolute
from ..recipe import Calibration
from ..sources.hub.search import is_path
from ..wording import listed
from .data_files import TABLE_ENDINGS, DataFile, file_documents
from .documents import Document, builtin_documents
from .folders import Listing, list_archive, list_folder

BUILTIN = "builtin"
DEFAULT_SAMPLES, DEFAULT_LENGTH = 32, 512
FEWEST_TOKENS = 128  # data that gives fewer is refused, unless fewer were asked for
NO_TOKENIZER = ("The model has no tokenizer, and this text needs one.", "Give --tokenizer, or JSONL rows of input_ids.")
_FILE_ENDINGS = (*TABLE_ENDINGS, ".txt", ".md", ".zip", ".gz", ".bz2", ".xz", ".zst")
_DATASETS = {
    "cnn_dailymail": {"data": "abisee/cnn_dailymail", "config": "3.0.0", "split": "train", "column": "article"},
    "pileval": {"data": "mit-han-lab/pile-val-backup", "split": "validation", "column": "text"},
    "wikitext": {"data": "Salesforce/wikitext", "config": "wikitext-2-raw-v1", "split": "train", "column": "text"},
}


@dataclass(frozen=True)
class Data:
    kind: Literal["builtin", "file", "folder", "local dataset", "hub dataset"]
    settings: Calibration  # with a short name spelt out, and a path made absolute
    listing: Listing | None = None  # of a file or a folder; an archive counts as a folder

    @property
    def is_dataset(self) -> bool:
        """Whether it is read through the `datasets` library, which a plan does not import."""
        return self.kind in ("local dataset", "hub dataset")

    @property
    def unused_settings(self) -> list[str]:
        read = {
            "builtin": (),
            "file": ("column",),
            "folder": ("column",),
            "local dataset": ("column", "config", "split"),
        }
        names = ("config", "split", "column", "revision")
        return [name for name in names if self.settings.asked(name) and name not in read.get(self.kind, names)]

    def plain_documents(self) -> Iterator[Document]:
        """The documents of the built-in text, a file or a folder, in their order."""
        if self.listing is None:
            return builtin_documents("calibration")
        return chain.from_iterable(file_documents(file, self.settings.column) for file in self.listing.files)


def too_little(name: str, tokens: int) -> Refused:
    cause = f"{name} holds too little text, about {tokens} token(s)." if tokens else f"{name} holds no text to use."
    return Refused(cause, f"Give at least {FEWEST_TOKENS} tokens, which is a long paragraph. Many pages are better.")


def columns_note(name: str, columns: list[str]) -> str:
    noun = "columns" if len(columns) > 1 else "column"
    return f"The text of {name} is read from the {noun} {listed(map(repr, columns), 'and')}."


def find_data(settings: Calibration) -> Data:
    name, path = settings.data, absolute(settings.data)
    short_name = name.lower().replace("-", "_")
    if short_name in (BUILTIN, "built_in"):
        return Data("builtin", settings.model_copy(update={"data": BUILTIN}))
    if path.exists():
        return _local_data(settings, path)
    if short_name in _DATASETS:
        known = {key: value for key, value in _DATASETS[short_name].items() if key == "data" or not settings.asked(key)}
        return Data("hub dataset", settings.model_copy(update=known))
    if is_path(name) or name.lower().endswith(_FILE_ENDINGS):
        raise Refused(f"There is no file or folder {path}.", "Check the path.")
    if "/" not in name:
        close = nearest(short_name, (BUILTIN, *_DATASETS))
        choices = f"Give a file, a folder, a Hub dataset as owner/name, or {listed((BUILTIN, *_DATASETS))}."
        raise Refused(f"There is no calibration data '{name}'.", f"Did you mean {close}?" if close else choices)
    return Data("hub dataset", settings)


def _local_data(settings: Calibration, path: Path) -> Data:
    if path.is_dir():
        listing = None if settings.config or settings.split else list_folder(path, settings.column)
        return Data("folder" if listing else "local dataset", settings.model_copy(update={"data": str(path)}), listing)
    if not path.is_file():
        raise Refused(f"{settings.data} is a pipe or a device, and the data is read twice.", "Save it to a file first.")
    path = absolute(Path(settings.data).parent) / Path(settings.data).name  # a link's own name tells its kind
    settings = settings.model_copy(update={"data": str(path)})
    if path.suffix.lower() == ".zip":
        return Data("folder", settings, list_archive(path, settings.column))
    return Data("file", settings, Listing((DataFile.at(path),)))
