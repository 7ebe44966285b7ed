"""Finds models to convert: in the download cache, on the Hub, or under a path that is being typed."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from ...errors import Refused
from ...files import read_json_object
from .access import HubAccess, Unreachable, explained

_MOST_FROM_THE_HUB, _MOST_IN_A_FOLDER = 20, 2000
_TASKS = ("text-generation", "image-text-to-text", None)
_WHOLE_MODEL_ENDINGS = (".nemo", ".ckpt", ".h5", ".pt", ".pth", ".tar", ".tgz", ".gz")
_WEIGHT_ENDINGS = (".safetensors", ".bin", *_WHOLE_MODEL_ENDINGS)
_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")


@dataclass(frozen=True)
class Listing:
    name: str
    kind: Literal["cached", "hub", "model folder", "folder", "file", "typed", "well known"]
    size: int | None = None  # of the weights
    parameters: int | None = None
    downloads: int | None = None
    gated: bool = False


# To choose from before anything is typed, and where the Hub cannot be searched.
WELL_KNOWN = tuple(
    Listing(name, "well known")
    for name in (
        *("Qwen/Qwen3.5-27B", "Qwen/Qwen3.5-35B-A3B", "google/gemma-4-e2b-it", "openai/gpt-oss-20b"),
        *("mistralai/Mistral-Small-4-119B-2603", "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "zai-org/GLM-5"),
        *("allenai/Olmo-3-7B-Instruct", "Qwen/Qwen3-0.6B", "meta-llama/Llama-3.3-70B-Instruct"),
    )
)


def is_path(text: str) -> bool:
    return text.startswith(("/", ".", "~")) or text.count("/") > 1


def is_checkpoint_file(path: Path) -> bool:
    """Whether this file is a model's checkpoint, and so not a recipe."""
    is_config = path.name in ("config.json", "model_config.yaml") or path.name.endswith(".index.json")
    return is_config or path.suffix.lower() in (*_WEIGHT_ENDINGS, ".gguf", ".keras")


def search_hub(query: str, access: HubAccess) -> list[Listing]:
    """Language models whose id holds the words, the most downloaded first."""
    from huggingface_hub import HfApi

    if access.is_offline:
        raise Unreachable("Offline mode is on.", "Give a cached model or a folder.")
    with explained(f"the search '{query}'", None):
        found = HfApi(token=access.token).list_models(
            search=query,
            sort="downloads",
            limit=2 * _MOST_FROM_THE_HUB,
            expand=["downloads", "gated", "safetensors", "pipeline_tag"],
        )
        models = [model for model in found if model.pipeline_tag in _TASKS][:_MOST_FROM_THE_HUB]
    return [
        Listing(m.id, "hub", None, m.safetensors.total if m.safetensors else None, m.downloads, bool(m.gated))
        for m in models
    ]


def cached_models(access: HubAccess) -> list[Listing]:
    """The language models whose weights were downloaded, the latest first."""
    from huggingface_hub import constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        repositories = scan_cache_dir(access.cache_dir or constants.HF_HUB_CACHE).repos
    except (CacheNotFound, OSError, ValueError):
        return []
    found = []
    for repository in sorted(repositories, key=lambda repository: -repository.last_modified):
        for revision in sorted(repository.revisions, key=lambda revision: "main" not in revision.refs)[:1]:
            weights = sum(file.size_on_disk for file in revision.files if file.file_name.endswith(_WEIGHT_ENDINGS))
            if repository.repo_type == "model" and weights and _is_language_model(revision.snapshot_path):
                found.append(Listing(repository.repo_id, "cached", weights))
    return found


def _is_language_model(folder: Path) -> bool:
    from ...models.declared import detect
    from ...models.family import class_name_of

    try:
        config: dict[str, Any] = read_json_object(folder / "config.json")
        return (class_name_of(config) or "").endswith(_CAUSAL_ENDINGS) or detect(config) is not None
    except Refused:
        return False


def path_completions(text: str) -> Iterator[tuple[str, Path]]:
    """Each entry whose name starts with the last part of `text`, as it would be typed and as it is found."""
    head, slash, start = text.rpartition("/")
    if text in ("~", ".."):
        head, slash, start = text, "/", ""
    with suppress(OSError, RuntimeError, ValueError), os.scandir(Path(head + slash).expanduser()) as entries:
        names = (entry for entry in entries if entry.name.lower().startswith(start.lower()))
        shown = (entry for entry in names if start.startswith(".") or not entry.name.startswith("."))
        for entry in sorted(islice(shown, _MOST_IN_A_FOLDER), key=lambda entry: entry.name.lower()):
            yield head + slash + entry.name + ("/" if entry.is_dir() else ""), Path(entry.path)


def local_models(text: str) -> list[Listing]:
    """What `text` could be completed to: models first, and then the folders that may lead to one."""
    found = []
    for typed, path in path_completions(text):
        with suppress(OSError):
            if path.is_dir():
                found.append(Listing(typed, "model folder" if (path / "config.json").is_file() else "folder"))
            elif path.suffix.lower() in _WHOLE_MODEL_ENDINGS:
                found.append(Listing(typed, "file", path.stat().st_size))
    return sorted(found, key=lambda listing: listing.kind == "folder")
