"""A step that asks for one row of a list."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import OptionList, Static

from weightsmith import Problem

from .step import Step


@dataclass(frozen=True)
class Choice:
    label: str
    values: dict[str, Any]  # what choosing it changes in the recipe
    explanation: str
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_current: bool = False


class ChoiceList(OptionList):
    """Marks the cursor and unavailable rows in text. Those rows stay reachable, so that their reason can be read."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "select", "Choose")]

    def __init__(self, choices: list[Choice]) -> None:
        self.choices = choices
        super().__init__(*(self._row(index, None) for index in range(len(choices))), compact=True)

    def _row(self, index: int, cursor: int | None) -> Text:
        choice = self.choices[index]
        marks = (">" if index == cursor else " ") + ("x" if choice.problems else " ")
        return Text(f"{marks} {choice.label}", style="dim" if choice.problems and index != cursor else "")

    def on_mount(self) -> None:
        possible = next((index for index, choice in enumerate(self.choices) if not choice.problems), 0)
        self.highlighted = next((index for index, choice in enumerate(self.choices) if choice.is_current), possible)

    def on_option_list_option_highlighted(self) -> None:
        for index in range(len(self.choices)):
            self.replace_option_prompt_at_index(index, self._row(index, self.highlighted))


class ChoiceStep(Step):
    HEADING: ClassVar[str] = ""

    def choices(self) -> list[Choice]:
        return []

    def body(self) -> ComposeResult:
        if self.HEADING:
            yield Static(f"   {self.HEADING}", classes="heading", markup=False)
        yield ChoiceList(self.choices())

    def choose(self, choice: Choice) -> None:
        self.draft.change(**choice.values)
        self.finish()

    @on(OptionList.OptionHighlighted)
    def _explain_row(self, event: OptionList.OptionHighlighted) -> None:
        choice = self.query_one(ChoiceList).choices[event.option_index]
        self.explain(choice.explanation, choice.problems, choice.warnings)

    @on(OptionList.OptionSelected)
    def _choose_row(self, event: OptionList.OptionSelected) -> None:
        choice = self.query_one(ChoiceList).choices[event.option_index]
        if choice.problems:
            self.app.bell()
        else:
            self.choose(choice)
