"""Which files hold the weights of a model in the Hugging Face layout, and whether they agree with their index."""

import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Refused
from ..files import FINISH_COPYING
from ..wording import listed
from .repository import Repository, TensorHeader, matching, read_document, why_absent
from .wrappers import unwrapped_headers

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_OTHERS = {_SAFETENSORS: ("*.safetensors",), _PICKLE: ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")}
_NOT_THE_MODEL = ("optimizer", "scheduler", "scaler", "rng_state", "adapter_model")
_SHARD = re.compile(r"(?:model|pytorch_model)-(\d{1,6})-of-(\d{1,6})\.\w+")


@dataclass(frozen=True)
class WeightFiles:
    names: list[str] = field(default_factory=list)
    index: Mapping[str, str] = field(default_factory=dict)  # tensor: file
    passed_over: str | None = None  # an index of other weights that are there too


def weight_candidates(repository: Repository, kinds: tuple[str, ...] = (_SAFETENSORS, _PICKLE)) -> list[str]:
    patterns = (pattern for kind in kinds for pattern in _OTHERS[kind])
    return [file for file in matching(repository, patterns) if not file.lower().startswith(_NOT_THE_MODEL)]


def read_weight_headers(repository: Repository) -> tuple[dict[str, TensorHeader], tuple[str, ...]]:
    """The tensors, and warnings."""
    files, headers = _choose(repository), dict[str, TensorHeader]()
    with ThreadPoolExecutor(8) as pool:  # a large model on the Hub is a request for each of its many shards
        for file, shard in zip(files.names, pool.map(repository.headers, files.names), strict=True):
            if not shard and len(files.names) == 1:
                raise Refused(f"{file} of {repository.name} holds no tensors.", "Save or download the model again.")
            if twice := next((name for name in shard if name in headers), None):
                cause = f"{repository.name} has {twice} in both {headers[twice].file} and {file}."
                raise Refused(cause, "Keep the files of one checkpoint only, or get the model again.")
            headers |= shard
    return unwrapped_headers(headers, repository.name), tuple(_warnings(files, headers))


def _warnings(files: WeightFiles, headers: Mapping[str, TensorHeader]) -> Iterator[str]:
    if files.passed_over:
        yield (
            f"There are two checkpoints here. Like transformers, this reads {files.names[0]}, "
            f"and not the shards of {files.passed_over}; remove the stale one."
        )
    found = {name: header.file for name, header in headers.items()}
    if files.index and (odd := sorted({name for name, _ in found.items() ^ files.index.items()})):
        yield f"The index and the shards disagree on {listed(odd, 'and', most=3)}. The shards are believed."


def _choose(repository: Repository) -> WeightFiles:
    """Safetensors, where there are both kinds."""
    for single in _OTHERS:
        index, files = f"{single}.index.json", weight_candidates(repository, (single,))
        if single in repository.files:
            has_shards = index in repository.files and any(map(_SHARD.fullmatch, files))
            return WeightFiles([single], passed_over=index if has_shards else None)
        # A download of the pickles alone often brings both indexes.
        if index in repository.files and (files or not weight_candidates(repository)):
            return _indexed(repository, index)
        if shards := [file for file in files if _SHARD.fullmatch(file)]:
            return WeightFiles(_complete(repository, shards))
        if len(files) > 1 and single == _PICKLE:
            cause = f"{repository.name} holds several checkpoints: {listed(files, 'and', most=3)}."
            raise Refused(cause, "Keep one beside config.json, or give the model in the Hugging Face layout.")
        if files:
            return WeightFiles(files)
    if broken := next(filter(None, (why_absent(repository, single) for single in _OTHERS)), None):
        raise Refused.because([broken])
    return WeightFiles()


def _indexed(repository: Repository, index: str) -> WeightFiles:
    weight_map = read_document(repository, index).get("weight_map")
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(f, str) for f in weight_map.values())):
        raise Refused(f"{index} of {repository.name} has no weight_map of file names.", "Get the file again.")
    files = sorted(set(weight_map.values()))
    if outside := next((file for file in files if re.search(r"[/\\]", file)), None):
        cause = f"{index} of {repository.name} names {outside!r}, which is not in the model's own folder."
        raise Refused(cause, "Only files beside config.json are read: move them there, and mend the index.")
    if absent := [file for file in files if file not in repository.files]:
        if broken := why_absent(repository, absent[0]):
            raise Refused.because([broken])
        cause = f"{repository.name} lacks {listed(absent, 'and', most=3)}, which its index names."
        is_stale = len(absent) == len(files) and weight_candidates(repository)
        raise Refused(
            cause, f"If the files that it has are the whole model, remove {index}." if is_stale else FINISH_COPYING
        )
    return WeightFiles(files, weight_map)


def _complete(repository: Repository, shards: list[str]) -> list[str]:
    """Without an index, their names still say how many there are."""
    totals = {int(Path(file).stem.rpartition("-")[2]) for file in shards}
    if len(totals) > 1:
        cause = f"{repository.name} has shards of {len(totals)} checkpoints, and no index to choose by."
        raise Refused(cause, "Keep the files of one checkpoint only.")
    if len(shards) < (total := totals.pop()):
        raise Refused(f"{repository.name} has only {len(shards)} of its {total} shards.", FINISH_COPYING)
    return shards
