"""Checksums of a job's local inputs. They name those inputs in the output, and tell when one has changed.

A file's checksum is kept in the state folder until the file's size or times change, so a large model is read once.
"""

import json
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import xxhash

from ..events import Listener, Notice
from ..files import state_folder, write_atomically
from ..planning.speculative import companion_sources
from ..recipe import Recipe
from ..sources.model import Model
from ..sources.source import Source

_CHUNK_BYTES, _READERS = 2**20, 8
_SETTLED_SECONDS = 2  # a file that is younger may be written again within the same tick of its file system's clock


def checked_inputs(recipe: Recipe, model: Model, listen: Listener) -> dict[str, str]:
    """The inputs' checksums, with a warning for each that is not the one in the recipe."""
    found = input_checksums(recipe, model)
    for key in (key for key, checksum in found.items() if recipe.checksums.get(key, checksum) != checksum):
        text = f"The {key.replace('_', ' ')} {getattr(recipe, key)} has changed since the recipe was saved"
        listen(Notice(f"{text}, so the result will differ from that run's.", warning=True))
    return found


def input_checksums(recipe: Recipe, model: Model) -> dict[str, str]:
    """The checksum of each local input, by the recipe's key for it. Inputs from the Hub are pinned by their commit."""
    sources = {
        "model": model.source,
        **companion_sources(recipe, model),
    }
    found = {key: _of_source(source) for key, source in sources.items() if not source.repository.commit}
    if recipe.tokenizer and Path(recipe.tokenizer).is_absolute():
        found["tokenizer"] = _of_files(map(model.tokenizer_repository.fetch, sorted(model.tokenizer_files)))
    if recipe.scales:
        found["scales"] = _of_files([Path(recipe.scales)])
    return found


def _of_source(source: Source) -> str:
    files = map(source.repository.fetch, sorted(source.weight_files))
    return _of_files(files, json.dumps(source.config, sort_keys=True))


def _of_files(paths: Iterable[Path], more: str = "") -> str:
    with ThreadPoolExecutor(_READERS) as pool:
        return xxhash.xxh3_128_hexdigest(("".join(pool.map(_of_file, paths)) + more).encode())


def _of_file(path: Path) -> str:
    stat = path.stat()
    stamp = f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} "
    kept = state_folder() / "checksums" / xxhash.xxh3_128_hexdigest(bytes(path.resolve()))
    with suppress(OSError, ValueError):
        if (entry := kept.read_text()).startswith(stamp):
            return entry.removeprefix(stamp)
    is_settled, digest = time.time() - stat.st_ctime > _SETTLED_SECONDS, xxhash.xxh3_128()
    with path.open("rb", buffering=0) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    with suppress(OSError):
        if is_settled:
            kept.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(kept, (stamp + digest.hexdigest()).encode())
    return digest.hexdigest()
