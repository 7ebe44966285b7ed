"""Finds tasks of lm-evaluation-harness by their names, and loads their data."""

import logging
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
from huggingface_hub import constants
from lm_eval.tasks import TaskManager

from ...errors import Refused, first_line, nearest
from ...sources.hub.access import HubAccess


@contextmanager
def harness_settings(access: HubAccess) -> Iterator[None]:
    """Silences the harness, which has no setting for its progress bars, and keeps it offline if that was asked."""
    datasets.disable_progress_bars()
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(patch("lm_eval.api.task.tqdm", lambda items, **_: items))
        stack.enter_context(patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        for module in (datasets.config, constants) if access.offline else ():
            stack.enter_context(patch.object(module, "HF_HUB_OFFLINE", True))
        for logger in map(logging.getLogger, ("lm_eval", "datasets", "huggingface_hub")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


def load_tasks(names: Sequence[str], include_path: Path | None) -> dict[str, Any]:
    """The harness's `tasks` and `groups` for these names."""
    if include_path:  # listing the harness's own thousands of tasks takes seconds, so the user's are tried alone
        with suppress(Exception):
            return _loaded(TaskManager(include_path=include_path, include_defaults=False), names)
    return _loaded(TaskManager(include_path=include_path), names)


def _loaded(manager: Any, names: Sequence[str]) -> dict[str, Any]:
    for name in (name for name in names if name not in manager.all_tasks):
        hint = f"Did you mean '{close}'? " if (close := nearest(name, manager.all_tasks, cutoff=0.75)) else ""
        raise Refused(f"There is no task '{name}'.", f"{hint}'lm-eval ls tasks' lists them; --include-path adds yours.")
    try:
        loaded: dict[str, Any] = manager.load(list(names))
    except Exception as error:  # a task's file, its code and its dataset can each fail in their own way
        fix = "Check the task's file, and that its dataset is here or can be downloaded."
        cause = textwrap.shorten(first_line(error), 120, placeholder="..")
        raise Refused(f"Cannot load {', '.join(names)}: {cause}.", fix) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
            cause = f"The task {name} needs images, or runs the code that the model writes."
            raise Refused(cause, "Serve the model, and run lm-eval against the server.")
    return loaded
