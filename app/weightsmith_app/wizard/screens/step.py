"""The base class of the steps that lead to a recipe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

import weightsmith
from weightsmith import Refused, frontend, jobs

from ...drawing import ACCENT, FAINT, GOOD, joined, plain
from ...summaries import as_table, model_rows
from ..messages import Back, Follow, Next, Open
from ..state import WizardState
from ..widgets.panels import Keys, TextPanel
from .menu import Menu

CHAPTERS = ("Model", "Serving", "Format", "Calibration", "Review")


def facts_of(model: frontend.Model) -> tuple[str, RenderableType]:
    rows = dict(model_rows(weightsmith.Inspection.of(model))[1:]) | {"Family": model.family.title}
    return "The model", as_table(list(rows.items()))


class Step(Menu):
    """A menu that asks one question, and writes the answer into the wizard's state."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+o,f2,o", "options")]
    PLACE: ClassVar[str] = ""  # its position within its chapter, such as "2/4"

    def __init__(self, state: WizardState) -> None:
        super().__init__()
        self.state = state

    @classmethod
    def applies(cls, state: WizardState) -> bool:
        """Tell whether the step is needed, given the answers so far."""
        return True

    def trail(self) -> Text:
        if self.NAME not in CHAPTERS:
            return super().trail()
        here = CHAPTERS.index(self.NAME)
        names = [plain(name, GOOD if index < here else FAINT) for index, name in enumerate(CHAPTERS)]
        names[here] = plain(f"[{self.NAME} {self.PLACE}]" if self.PLACE else f"[{self.NAME}]", f"bold {ACCENT}")
        return plain(" > ", FAINT).join(names)

    def context(self) -> str:
        return " · ".join(value for _, value in self._answers())

    def _answers(self) -> Iterator[tuple[str, str]]:
        if not (self.state.opened() and "model" in self.state.answered):
            return

        recipe, answered = self.state.recipe, self.state.answered
        yield "Model", PurePath(recipe.model).name or recipe.model
        if recipe.runtime:
            yield "Runtime", frontend.RUNTIMES[recipe.runtime].title
        if recipe.gpu:
            yield "GPU", recipe.gpu
        if "tp" in answered:
            yield "Split", f"TP {recipe.tp} x PP {recipe.pp}"
        if "format" in answered:
            yield "Format", frontend.title_of(recipe.format)

    def side(self) -> ComposeResult:
        yield from super().side()
        if answers := list(self._answers()):
            yield TextPanel("So far", as_table(answers))

    def usual_detail(self) -> tuple[str, RenderableType]:
        model = self.state.opened() if CHAPTERS[0] != self.NAME else None
        return facts_of(model) if model else super().usual_detail()

    def keys(self) -> Keys:
        return [("enter", "Choose"), ("esc", "Back"), *self.more_keys(), ("o", "Options")]

    def more_keys(self) -> Keys:
        return []

    def advance(self) -> None:
        self.go(Next())

    def answer(self, **values: Any) -> None:
        self.state.change(**values)
        self.advance()

    def start_job(self, recipe: weightsmith.Recipe, formats: Sequence[str] = ()) -> None:
        try:
            job = jobs.start_detached(recipe, overwrite=self.state.overwrite, access=self.state.access, formats=formats)
        except Refused as error:
            self.refuse(error)
        else:
            self.go(Follow(job, self.state))

    def action_back(self) -> None:
        self.go(Back())

    def action_options(self) -> None:
        """Open the options, with the cursor on the first flag that the explanation names."""
        self.go(Open("options", joined(*self.explanation).plain))
