"""The base class of the screens that show a list."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.console import RenderableType
from textual import on
from textual.app import ComposeResult
from textual.widget import Widget
from textual.widgets import OptionList, Static

from weightsmith import Refused, WeightsmithError

from ...drawing import FAINT, Words, lines, plain
from ..glossary import defined
from ..widgets.choices import Choice, ChoiceList
from ..widgets.panels import Explanation, Panel, TextPanel
from .page import Page, remarks

_ROOM_FOR_TERMS, _FEWEST_ROWS = 12, 4
_ROWS_OF_FRAME = 8  # the headings, the keys, and the borders of the list and of the explanation
_ABOUT = (
    "It turns a language model into a checkpoint for NVIDIA GPUs, one layer at a time.\n\n"
    "It tells you before any download whether a choice will work, and afterwards measures what it wrote.\n\n"
    "Nothing is written until the review, and Esc never loses an answer."
)


class Menu(Page):
    """A screen that asks for one row of a list, and explains the row under the cursor."""

    QUESTION: ClassVar[str]
    RIGHT: ClassVar[Sequence[int]] = ()  # the columns that are aligned right
    ROWS_ELSEWHERE: ClassVar[int] = 13  # the terminal rows that the list must leave for the rest of the screen
    TAKES_KEYS_AHEAD: ClassVar[bool] = True  # whether keys pressed before the rows appear are applied to them

    def __init__(self) -> None:
        super().__init__()
        self.list = ChoiceList()

    def heading(self) -> Sequence[str]:
        return ()

    def choices(self) -> Sequence[Choice]:
        """Build the rows. This is called in a background thread."""
        raise NotImplementedError

    def question(self) -> Widget:
        """Build the panel that holds the list."""
        top = Static(plain("   Working it out ...", FAINT), id="heading", classes="unwrapped")
        return Panel(self.QUESTION, top, self.list, id="question")

    def main(self) -> ComposeResult:
        yield self.question()
        yield Explanation("", id="explanation", classes="rest")
        yield TextPanel("Terms", defined(self.TERMS), id="terms", classes="rest")

    def side(self) -> ComposeResult:
        yield TextPanel("", id="detail", classes="rest")

    def on_mount(self) -> None:
        self.call_after_refresh(self.reload)

    def reload(self) -> None:
        self.later("choices", self.choices, self.fill)

    def fill(self, choices: Sequence[Choice]) -> None:
        top = self.query_one("#heading", Static)
        top.update(self.list.fill(choices, self.heading(), self.RIGHT))
        top.display = bool(self.heading())
        marks = {"* recommended": "is_recommended", "x unavailable": "problems"}
        legend = (mark for mark, field in marks.items() if any(getattr(choice, field) for choice in choices))
        if self.QUESTION:
            self.query_one("#question", Panel).retitle(self.QUESTION, "  ".join(legend))
        self.on_resize()
        self.refresh_frame()
        self.list.replay_keys(is_wanted=self.TAKES_KEYS_AHEAD)

    def on_resize(self) -> None:
        height = self.app.size.height
        room = height - self.ROWS_ELSEWHERE - (height - 24) // 4 + (0 if self.heading() else 1)
        self.list.styles.max_height = max(min(room, height - self._rows_for_warnings()), min(room, _FEWEST_ROWS), 2)
        self.set_class(height - self.ROWS_ELSEWHERE - len(self.list.choices) >= _ROOM_FOR_TERMS, "-roomy")
        self.call_after_refresh(self.list.scroll_to_highlight)

    def _rows_for_warnings(self) -> int:
        """Count the terminal rows that the list must leave, for any row's warnings to be read without scrolling."""
        width = max(self.query_one("#main").size.width, 78) - 5
        warnings = (lines(remarks(warnings=warnings)) for warnings in {tuple(c.warnings) for c in self.list.choices})
        return _ROWS_OF_FRAME + max((len(text.wrap(self.app.console, width)) for text in warnings), default=0)

    def explain(self, text: Sequence[Words], title: str = "") -> None:
        self.explanation, panel = text, self.query_one("#explanation", Explanation)
        panel.retitle(title)
        panel.explain(text)

    def show_detail(self, title: str, content: RenderableType) -> None:
        self.detail, panel = content, self.query_one("#detail", TextPanel)
        panel.retitle(title)
        panel.show(content)

    def refuse(self, error: WeightsmithError) -> None:
        if not self.list.choices:
            self.query_one("#heading", Static).update("   That did not work.")
        self.explain(remarks(error.problems))

    def describe(self, choice: Choice) -> None:
        text = [*remarks(choice.problems, choice.warnings), *choice.explanation]
        self.explain(text, plain(choice.cells[0]).plain)
        self.show_detail(*choice.detail or self.usual_detail())
        self.detail = choice.detail[1] if choice.detail else ""

    def usual_detail(self) -> tuple[str, RenderableType]:
        return "weightsmith", _ABOUT

    @on(OptionList.OptionHighlighted)
    def _describe_row(self) -> None:
        if self.list.current and self.query("#explanation"):
            self.describe(self.list.current)

    @on(OptionList.OptionSelected)
    def _choose_row(self, event: OptionList.OptionSelected) -> None:
        if self.is_leaving or not self.is_active or event.option not in self.list.options:
            return
        choice = self.list.choices[event.option_index]
        if choice.problems or not choice.act:
            self.app.bell()
        else:
            choice.act()

    def ask(self, title: str, text: str, value: object, accept: Callable[[str], Any], **settings: Any) -> None:
        from ..widgets.dialogs import Ask  # its library would delay the first frame

        shown = "" if value is None else str(value)
        settings.setdefault("then", self.reload)
        self.app.push_screen(Ask(title, text, shown, accept, **settings))

    def ask_token(self, right: str, store: Callable[[str | None], Any]) -> None:
        """Ask for a Hub token that has the right to "read" or to "write"."""

        def accept(token: str) -> None:
            if not re.fullmatch(r"[!-~]*", token):
                raise Refused("A token has no spaces, and only ASCII letters.", "Paste it again.")
            store(token or None)

        text = (
            f"Make one that may {right} at huggingface.co/settings/tokens, and paste it here. It is written nowhere; "
            "'hf auth login' keeps one for good."
        )
        self.ask("Hub token", text, None, accept, is_secret=True)

    def pick(self, title: str, text: Words, choices: Sequence[Choice]) -> None:
        from ..widgets.dialogs import Pick

        self.app.push_screen(Pick(title, text, choices))
