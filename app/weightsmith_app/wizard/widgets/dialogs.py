"""The dialogs that open over a screen."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rich.console import RenderableType
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static
from textual_autocomplete import AutoComplete, DropdownItem, TargetState

from weightsmith import Refused
from weightsmith.frontend import path_completions
from weightsmith.wording import printable

from ...drawing import BAD, Words, plain
from .choices import Choice, ChoiceList
from .panels import Field, Panel, TextPanel


class Dialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close", priority=True)]

    def action_close(self) -> None:
        if self.is_active:
            self.dismiss()


class Reader(Dialog):
    """A dialog that shows text to scroll through."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,f1,question_mark,q", "close")]

    def __init__(self, title: str, content: RenderableType) -> None:
        super().__init__()
        self._panel = TextPanel(title, content)
        self._panel.border_subtitle = "up/down Scroll  esc Close"

    def compose(self) -> ComposeResult:
        yield self._panel

    def on_mount(self) -> None:
        self.call_after_refresh(self._panel.focus)


class Pick(Dialog):
    """A dialog that asks for one of a few choices."""

    def __init__(self, title: str, text: Words, choices: Sequence[Choice]) -> None:
        super().__init__()
        self._title, self._words, self._choices = title, text, choices

    def compose(self) -> ComposeResult:
        with Panel(self._title) as panel:
            panel.border_subtitle = "enter Choose  esc Close"
            yield Static(plain(self._words))
            yield ChoiceList()

    def on_mount(self) -> None:
        self.query_one(ChoiceList).fill(self._choices)

    @on(OptionList.OptionSelected)
    def _choose(self, event: OptionList.OptionSelected) -> None:
        if self.is_active and (act := self._choices[event.option_index].act):
            self.dismiss()
            self.app.call_later(act)


class PathCompletion(AutoComplete):
    """A dropdown that completes paths. The library's own handles neither `~` nor the root folder."""

    def get_candidates(self, target_state: TargetState) -> list[DropdownItem]:
        found = (typed for typed, _ in path_completions(target_state.text))
        return [DropdownItem(Content(typed)) for typed in found if printable(typed) == typed]

    def get_matches(self, target_state: TargetState, candidates: list[DropdownItem], search_string: str) -> Any:
        return candidates


class Ask(Dialog):
    """A dialog that asks for a line of text.

    `accept` gets the text, and keeps the dialog open by raising `Refused`. `then` runs once it has closed.
    """

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "accept", priority=True)]

    def __init__(
        self,
        title: str,
        text: str,
        value: str,
        accept: Callable[[str], Any],
        then: Callable[[], Any],
        *,
        is_path: bool = False,
        is_secret: bool = False,
        refusal: str = "",
    ) -> None:
        super().__init__()
        self._title, self._words, self._accept, self._then, self._is_path = title, text, accept, then, is_path
        self._field, self._refusal = Field(value, password=is_secret), refusal

    def compose(self) -> ComposeResult:
        with Panel(self._title) as panel:
            complete = "tab Complete  " if self._is_path else ""
            panel.border_subtitle = f"enter Accept  {complete}esc Close"
            yield Static(plain(self._words))
            yield self._field
            yield Static(plain(self._refusal, BAD), id="refusal")
        if self._is_path:
            yield PathCompletion(self._field)

    def action_accept(self) -> None:
        if not self.is_active:
            return
        try:
            self._accept(self._field.value.strip())
        except (Refused, OSError) as error:
            why = str(error) if isinstance(error, Refused) else f"That path cannot be used: {error.strerror}."
            self.query_one("#refusal", Static).update(plain(why, BAD))
        else:
            self.dismiss()
            self.app.call_later(self._then)
