"""The messages with which a screen asks to be left. Only `app.py` acts on them, so no screen imports the next."""

from __future__ import annotations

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


class ShowJobs(Message):
    """Show the list of jobs."""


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
class ShowComparison(Message):
    """Show the results of a finished comparison of formats."""

    job: Job
    state: WizardState


@dataclass
class RecipeSaved(Message):
    """A recipe was saved, which the command mentions on leaving. The screen stays."""

    path: Path
