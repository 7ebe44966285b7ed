"""The messages with which a screen asks to be left. Only `app.py` acts on them, so no screen imports the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from textual.message import Message

import weightsmith
from weightsmith.jobs import Job

from .state import WizardState

StepName = Literal[
    "model",
    "runtime",
    "gpu",
    "load",
    "cache",
    "layout",
    "format",
    "method",
    "calibration",
    "review",
    # These are opened from another step.
    "options",
    "measure",
    "refine",
]
UseName = Literal["chat", "test", "scores", "serve", "push", "upload"]


@dataclass
class Checkpoint:
    """A finished output, and the answers that the user has given about testing and uploading it."""

    report: weightsmith.Report
    access: weightsmith.HubAccess
    back: Callable[[], Message]  # leads to the screen that it was opened from
    tasks: str = ""
    task_folder: Path | None = None
    limit: int | None = 200  # questions of each task
    repository: str = ""
    public: bool = False

    def __post_init__(self) -> None:
        self.repository = self.repository or self.folder.name

    @property
    def folder(self) -> Path:
        return Path(self.report.output)


class Next(Message):
    """This step is answered."""


class Back(Message):
    """Go to the step before this one, or to the step that opened it."""


@dataclass
class Open(Message):
    """Show one step, and come back here once it is answered."""

    step: StepName
    hint: str = ""  # for the options: a text that names the flag to put the cursor on


class NewConversion(Message):
    """Start again from the choice of a model."""


@dataclass
class Resume(Message):
    """Go on from the answers that an earlier job was started with."""

    state: WizardState
    step: StepName = "review"


@dataclass
class ShowJobs(Message):
    """Show the list of jobs."""

    cursor: Job | None = None


@dataclass
class Follow(Message):
    """Show the progress of a job."""

    job: Job
    state: WizardState | None = None  # the answers that started it, if they were given in this run of the wizard


@dataclass
class ShowReport(Message):
    """Show the report of a finished conversion."""

    job: Job
    report: weightsmith.Report


@dataclass
class Use(Message):
    """Chat with a finished checkpoint, or test, serve or upload it."""

    name: UseName
    checkpoint: Checkpoint


@dataclass
class ShowComparison(Message):
    """Show the results of a finished comparison of formats."""

    job: Job
    state: WizardState


@dataclass
class RecipeSaved(Message):
    """A recipe was saved, which the command mentions on leaving. The screen stays."""

    path: Path
