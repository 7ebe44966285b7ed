"""Streams documents through the `datasets` library, from the Hub or from a dataset's folder."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import Refused, WeightsmithError, first_line
from ..sources.hub.access import HubAccess, explained, explained_download, retried
from ..wording import listed
from .documents import Document
from .folders import is_saved_dataset
from .origin import Data
from .rows import documents_in, without_nulls

_SHUFFLED_ROWS, _SHUFFLED_SHARDS = 100, 4  # how many of each are held at a time


def pinned(data: Data, access: HubAccess) -> Data:
    """A Hub dataset with its revision replaced by a commit, so that the saved recipe reads the same rows."""
    settings = data.settings
    if data.kind != "hub dataset":
        return data
    if access.is_offline:
        fix = "Use --calib builtin, or a local file or folder."
        raise Refused(f"The dataset {settings.data} is streamed from the Hub, and offline mode is on.", fix)
    from huggingface_hub import HfApi, constants

    timeout = constants.HF_HUB_ETAG_TIMEOUT
    ask = partial(HfApi(token=access.token).dataset_info, settings.data, revision=settings.revision, timeout=timeout)
    with explained_download(settings.data, "the commit"):
        commit = retried(settings.data, settings.revision, ask).sha
    return replace(data, settings=settings.model_copy(update={"revision": commit}))


def dataset_documents(data: Data, access: HubAccess, *, shuffled: bool = False) -> Iterator[Document]:
    """A dataset's documents. `shuffled` takes a streamed one's shards in a seeded order, and several at a time."""
    settings = data.settings
    try:
        with explained(settings.data, settings.revision):
            split = _split(data, access)
            if shuffled:
                split = split.shuffle(
                    settings.seed, buffer_size=_SHUFFLED_ROWS, max_buffer_input_shards=_SHUFFLED_SHARDS
                )
            rows = (
                (
                    f"{settings.data}, {'shuffled ' if shuffled else ''}row {number}",
                    {k: without_nulls(v) for k, v in row.items()},
                )
                for number, row in enumerate(split, start=1)
            )
            yield from documents_in(rows, settings.column, settings.data)
    except WeightsmithError:
        raise
    except Exception as error:  # the library passes on whatever its many readers raise
        fix = "Check its files, and --calib-config and --calib-split."
        raise Refused(f"Cannot read the dataset {settings.data}: {first_line(error)}.", fix) from error


def _split(data: Data, access: HubAccess) -> Any:
    import datasets

    datasets.disable_progress_bars()
    settings, path = data.settings, Path(data.settings.data)
    if data.kind == "hub dataset":
        splits = datasets.load_dataset(
            settings.data, settings.config, revision=settings.revision, token=access.token, streaming=True
        )
    elif is_saved_dataset(path):
        splits = datasets.load_from_disk(str(path))
    else:
        splits = datasets.load_dataset(str(path), settings.config, streaming=True)
    if not isinstance(splits, dict):
        splits = {str(splits.split or "train"): splits}
    split = settings.split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise Refused(f"{settings.data} has no split '{split}'.", f"Choose {listed(splits)} with --calib-split.")
    return splits[split]
