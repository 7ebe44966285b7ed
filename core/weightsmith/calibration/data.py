"""What a recipe's `calibration.data` names: the built-in text, a file, a folder, or a dataset on the Hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..errors import Refused, nearest
from ..files import absolute
from ..recipe import Calibration
from ..wording import listed
from .documents import Document, builtin_documents, file_documents

BUILTIN = "builtin"
DEFAULT_SAMPLES, DEFAULT_LENGTH = 32, 512
NO_TOKENIZER = ("The model has no tokenizer, and this text needs one.", "Give --tokenizer, or JSONL rows of input_ids.")
_FILE_ENDINGS = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet", ".md")
_DATASETS = {
    "cnn_dailymail": {"data": "abisee/cnn_dailymail", "config": "3.0.0", "split": "train", "column": "article"},
    "pileval": {"data": "mit-han-lab/pile-val-backup", "split": "validation", "column": "text"},
    "wikitext": {"data": "Salesforce/wikitext", "config": "wikitext-2-raw-v1", "split": "train", "column": "text"},
}


@dataclass(frozen=True)
class Data:
    kind: Literal["builtin", "file", "local dataset", "hub dataset"]
    settings: Calibration  # with a short name spelt out, and a path made absolute

    @property
    def unused_settings(self) -> list[str]:
        read = {"builtin": (), "file": ("column",), "local dataset": ("column", "config", "split")}
        names = ("config", "split", "column", "revision")
        return [name for name in names if self.settings.asked(name) and name not in read.get(self.kind, names)]

    def plain_documents(self) -> Iterator[Document]:
        """For the two kinds that need no library to read."""
        if self.kind == "builtin":
            return builtin_documents("calibration")
        return file_documents(absolute(self.settings.data), self.settings.column)


def find_data(settings: Calibration) -> Data:
    name, path = settings.data, absolute(settings.data)
    short_name = name.lower().replace("-", "_")
    if short_name in (BUILTIN, "built_in"):
        return Data("builtin", settings.model_copy(update={"data": BUILTIN}))
    if path.exists():
        is_plain = path.is_file() and path.suffix.lower() != ".parquet"
        return Data("file" if is_plain else "local dataset", settings.model_copy(update={"data": str(path)}))
    if short_name in _DATASETS:
        known = {key: value for key, value in _DATASETS[short_name].items() if key == "data" or not settings.asked(key)}
        return Data("hub dataset", settings.model_copy(update=known))
    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.lower().endswith(_FILE_ENDINGS):
        raise Refused(f"There is no file or folder {path}.", "Check the path.")
    if "/" not in name:
        close = nearest(short_name, (BUILTIN, *_DATASETS))
        choices = f"Give a file, a folder, a Hub dataset as owner/name, or {listed((BUILTIN, *_DATASETS))}."
        raise Refused(f"There is no calibration data '{name}'.", f"Did you mean {close}?" if close else choices)
    return Data("hub dataset", settings)
