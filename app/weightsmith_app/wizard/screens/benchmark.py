"""The two screens that test a checkpoint: one chooses a task of lm-evaluation-harness, and one shows its scores."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from weightsmith import Refused, TaskScore
from weightsmith.frontend import absolute

from ...drawing import FAINT, GOOD, WARY, Words, lines, plain, short_path
from ...summaries import task_lines
from .. import child_tasks
from ..child_tasks import Finished
from ..messages import Checkpoint, Use
from ..widgets.choices import Choice
from ..widgets.panels import Keys, TextPanel
from .checkpoint_menu import CheckpointMenu
from .page import remarks
from .task import TaskScreen

_USUAL_TASKS = {
    "arc_easy": "school science questions",
    "hellaswag": "how an everyday scene goes on",
    "winogrande": "which word a pronoun stands for",
    "gsm8k": "worked arithmetic; slow, since both models write",
}
_WHAT = (
    "Both models get the same questions, and their scores are compared. The result's report and model card keep the "
    "scores."
)
_OWN = "Give a folder that holds task files of lm-evaluation-harness (YAML). Its tasks are then listed here."
_AMOUNT = "More questions take longer, and tell a smaller loss from chance."
_METRICS = {
    "acc": "acc is the share of questions that were answered correctly.",
    "acc_norm": "acc_norm is the same, without a bias against long answers.",
    "exact_match": "exact_match is the share of answers that were exactly right.",
}
_TASK_NAME = re.compile(r"""(?m)^(?:task|group): *["']?([\w.-]+)["']? *$""")


class TestScreen(CheckpointMenu):
    NAME = "Test both models"
    QUESTION = "Which test should they take?"
    TERMS = ("Source, result", "Recovery")

    def choices(self) -> list[Choice]:
        folder, limit = self._checkpoint.task_folder, self._checkpoint.limit
        own = dict.fromkeys(_tasks_in(folder), f"from {short_path(folder)}") if folder else {}
        download = plain("Its questions are downloaded from the Hub.", FAINT)
        return [
            *(Choice((name, what), partial(self._start, name), [_WHAT]) for name, what in own.items()),
            *(
                Choice((name, what), partial(self._start, name), [_WHAT, download])
                for name, what in _USUAL_TASKS.items()
                if name not in own
            ),
            Choice(("Another test ...", "by its name in lm-evaluation-harness"), self._ask_names, [_WHAT]),
            Choice(("Your own tests ...", "from a folder of task files"), self._ask_folder, [_OWN]),
            Choice(("How many questions ...", f"now {limit or 'all'} of each test"), self._ask_limit, [_AMOUNT]),
        ]

    def _start(self, names: str) -> None:
        self._checkpoint.tasks = names
        self.go(Use("scores", self._checkpoint))

    def _ask_names(self) -> None:
        def accept(text: str) -> None:
            if not text:
                raise Refused("No test is named.", "Type a name, or press Esc.")
            self._checkpoint.tasks = text

        text = "Name one or more tasks of lm-evaluation-harness, such as: piqa, arc_challenge"
        self.ask("Another test", text, self._checkpoint.tasks, accept, then=lambda: self._start(self._checkpoint.tasks))

    def _ask_folder(self) -> None:
        def accept(text: str) -> None:
            if text and not any(absolute(text).glob("*.yaml")):
                raise Refused(f"{text} is not a folder that holds .yaml files.", "Give the folder of your task files.")
            self._checkpoint.task_folder = absolute(text) if text else None

        folder = self._checkpoint.task_folder
        self.ask("Your own tests", _OWN, folder and short_path(folder), accept, is_path=True)

    def _ask_limit(self) -> None:
        def accept(text: str) -> None:
            if text and not re.fullmatch(r"[1-9][0-9]{0,8}", text):
                raise Refused(f"'{text}' is not a number of questions.", "Give 1 or more, or nothing for all.")
            self._checkpoint.limit = int(text) if text else None

        self.ask("How many questions", f"{_AMOUNT} Empty means all.", self._checkpoint.limit, accept)

    def action_back(self) -> None:
        self.go(self._checkpoint.back())


def _tasks_in(folder: Path) -> list[str]:
    files = (path for path in sorted(folder.glob("*.yaml")) if path.is_file())
    return [name for path in files for name in _TASK_NAME.findall(path.read_text(errors="replace"))]


class ScoresScreen(TaskScreen):
    NAME = "Test both models"
    TERMS = ("Source, result", "Recovery")
    AUTO_FOCUS = "TextPanel"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "done")]

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._panel = TextPanel("", classes="rest")
        self._scores: dict[str, TaskScore] = {}

    def main(self) -> ComposeResult:
        yield self._panel

    def keys(self) -> Keys:
        if self.problems or self._scores:
            return [("enter", "Done"), ("esc", "Another test")]
        return [("esc", "Cancel the test")]

    def on_mount(self) -> None:
        asked = self.checkpoint
        self.start(
            partial(child_tasks.evaluate, asked.folder, asked.tasks, asked.task_folder, asked.limit, asked.access)
        )

    def take(self, value: object) -> None:
        if isinstance(value, Finished):
            self._scores = value.value

    def draw(self) -> None:
        text: Sequence[Words] = remarks(self.problems) or [self.progress(), "", _WHAT]
        if self._scores:
            metrics = dict.fromkeys(metric for score in self._scores.values() for metric in score.metrics)
            conclusions = (conclusion(name, score) for name, score in self._scores.items())
            text = [*conclusions, "", *task_lines(self._scores), *filter(None, map(_METRICS.get, metrics))]
        self._panel.retitle("The test did not work" if self.problems else "Scores" if self._scores else "Testing")
        self._panel.show(lines([*text, "", *self.notices]))
        if not self.child:
            self.call_after_refresh(self._panel.focus)  # a long table has to be scrolled

    def action_done(self) -> None:
        if not self.child:
            super().action_back()

    def action_back(self) -> None:
        self.go(Use("test", self.checkpoint))


def conclusion(name: str, score: TaskScore) -> Words:
    """Say in one sentence what a task's first metric shows."""
    if score.recovery is None:
        return f"On {name}, the source scores {score.source:.4g} and the result {score.result:.4g}."
    said = f"On {name}, the result gets {score.recovery:.1f}% of the source's score."
    if score.recovery_error is None or score.source == score.result:
        return said
    if abs(score.recovery - 100) <= 2 * score.recovery_error:
        return plain(f"{said} That gap may be chance.", GOOD)
    return plain(f"{said} That is a real loss.", WARY) if score.recovery < 100 else said
