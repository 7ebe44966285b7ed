"""The screen on which a checkpoint and its source answer the user's prompts, side by side."""

from functools import partial
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

from weightsmith import Answers

from ...drawing import ACCENT, FAINT, GOOD, WARY, joined, lines, plain
from .. import child_tasks
from ..child_tasks import Ready, Say, Trouble
from ..messages import Checkpoint
from ..widgets.panels import Field, Keys, Panel, TextPanel
from .page import remarks
from .task import TaskScreen

_MARK = ("»", f"reverse {WARY}")
_HOW = (
    "Type a question below, and press Enter. The original model and the converted one both answer it. Each always "
    "takes its likeliest next word, so any difference comes from the conversion."
)


class ChatScreen(TaskScreen):
    NAME = "Chat with both models"
    TERMS = ("Source, result", "Token (text)")
    AUTO_FOCUS = "Field"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "scroll_answers(-1)"),
        Binding("down", "scroll_answers(1)"),
        Binding("ctrl+n", "reset"),
    ]

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._field, self._panel = Field("", "such as: What is the capital of France?"), TextPanel("", classes="rest")
        self._turns: list[Answers] = []
        self._refusal: list[Text] = []
        self._is_loaded = self._is_answering = self._is_stopping = False
        self._follows_the_end = True
        self.explanation = [_HOW]

    def main(self) -> ComposeResult:
        yield self._panel
        yield Panel("Your question", self._field)

    def keys(self) -> Keys:
        if self.problems:
            return [("esc", "Back")]
        if self._can_stop:
            return [("esc", "Stop these answers"), ("up/down", "Scroll")]
        return [("enter", "Ask"), ("esc", "Back"), ("up/down", "Scroll"), ("^n", "New chat")]

    @property
    def _can_stop(self) -> bool:
        return bool(self.child) and self._is_loaded and self._is_answering and not self._is_stopping

    @property
    def is_working(self) -> bool:
        return self._is_answering or not self._is_loaded

    def on_mount(self) -> None:
        self.start(partial(child_tasks.chat, self.checkpoint.folder, self.checkpoint.access))

    @on(Input.Submitted)
    def _ask(self) -> None:
        """Send the prompt. One that is typed while the models load waits for them."""
        if not (self.child and (prompt := self._field.value.strip())) or self._is_answering:
            self.app.bell()
            return
        self.child.send(Say("prompt", prompt))
        self._turns.append(Answers(prompt))
        self._field.value, self._refusal, self._is_answering = "", [], True
        self._follows_the_end = True
        self.redraw()

    def take(self, value: object) -> None:
        if isinstance(value, Answers):
            self._turns[-1] = value
        elif isinstance(value, Trouble):
            self._refusal = remarks(value.problems)
            prompt = self._turns.pop().prompt
            if not self._field.value:
                self._field.insert_text_at_cursor(prompt)
        elif isinstance(value, Ready):
            if self._is_loaded:
                self._is_answering = self._is_stopping = False
            self._is_loaded = True
            self.redraw()

    def draw(self) -> None:
        parts: list[RenderableType] = [*self.notices] if self._turns or self.problems else [_HOW, *self.notices]
        for answers in self._turns:
            parts += [] if answers is self._turns[0] else [""]
            parts += [joined(("You: ", f"bold {ACCENT}"), (answers.prompt, "bold")), self._side_by_side(answers)]
            if not (self._is_answering and answers is self._turns[-1]):
                parts.append(_remark(answers))
        if self.problems or self._refusal:
            parts += ["", lines(remarks(self.problems) or self._refusal)]
        elif not self._is_loaded:
            parts += ["", self.progress()]
        state = "Answering ..." if self._is_answering else "Ready for your question"
        # The columns' own headings scroll out of view with a long answer.
        title = "The source answers on the left, and the result on the right"
        self._panel.retitle(title, "Stopped" if self.problems else state if self._is_loaded else "Loading")
        self._panel.show(Group(*parts))
        if self._follows_the_end or self.problems:
            self._panel.scroll_end(animate=False)

    def _side_by_side(self, answers: Answers) -> Table:
        table = Table(box=None, expand=True, pad_edge=False, padding=(0, 1), header_style="underline")
        for title in ("Source: the original", f"Result: converted to {self.checkpoint.report.format}"):
            table.add_column(plain(title), ratio=1, overflow="fold")
        table.add_row(*(_marked(text, answers.first_difference) for text in (answers.source, answers.result)))
        return table

    def action_scroll_answers(self, direction: int) -> None:
        self._follows_the_end = self._panel.scroll_y + 3 * direction >= self._panel.max_scroll_y
        self._panel.scroll_relative(y=3 * direction, animate=False)

    def action_reset(self) -> None:
        if self.child and not self._is_answering:
            self.child.send(Say("reset"))
            self._turns, self._refusal = [], []
            self.redraw()

    def action_back(self) -> None:
        if self.child and self._can_stop:
            self.child.send(Say("stop"))
            self._is_stopping = True
        else:
            super().action_back()


def _marked(text: str, place: int | None) -> Text:
    return plain(text) if place is None else joined(text[:place], _MARK, (text[place:], WARY))


def _remark(answers: Answers) -> Text:
    if not answers.is_finished:
        return plain("You stopped these answers, so the models forget this question.", FAINT)
    cut = (" A long answer is cut short." if answers.was_cut else "", FAINT)
    if answers.first_difference is None:
        return joined(("The answers are the same, word for word.", GOOD), cut)
    advice = " marks the first difference. Other words are normal: is the answer as good?"
    return joined(_MARK, (advice, FAINT), cut)
