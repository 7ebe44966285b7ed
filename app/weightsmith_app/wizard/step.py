"""What every screen shares: the heading, an area that explains the current choice, and the row of keys."""

from collections.abc import Iterable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Input, Static

from .draft import Draft

STEP_NAMES = ("Model", "Serving", "Format", "Calibration", "Review")


class Finished(Message):
    """A step has its answer."""


class Field(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False  # every blink is a redraw over SSH


class Step(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "app.previous_step", "Back")]
    NAME: ClassVar[str]
    QUESTION: ClassVar[str]

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.draft = draft

    @classmethod
    def applies(cls, draft: Draft) -> bool:
        return True

    def compose(self) -> ComposeResult:
        trail = " > ".join(f"[{name}]" if name == self.NAME else name for name in STEP_NAMES)
        yield Static(
            Text.assemble(("weightsmith   ", "bold"), trail if self.NAME in STEP_NAMES else self.NAME), id="trail"
        )
        yield Static(self.QUESTION, id="question", markup=False)
        with VerticalScroll(id="body", can_focus=False):
            yield from self.body()
        yield Static(id="explanation")
        yield Footer(show_command_palette=False, compact=True)

    def body(self) -> ComposeResult:
        yield from ()

    def explain(self, text: str = "", problems: Iterable[object] = (), warnings: Iterable[str] = ()) -> None:
        lines = [
            *(Text.assemble(("Cannot: ", "bold red"), str(problem)) for problem in problems),
            *(Text.assemble(("Note: ", "bold yellow"), warning) for warning in warnings),
            *([Text(text)] if text else []),
        ]
        self.query_one("#explanation", Static).update(Text("\n").join(lines))

    def finish(self) -> None:
        self.post_message(Finished())
