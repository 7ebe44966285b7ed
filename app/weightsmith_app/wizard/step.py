"""One of the questions that lead to a recipe."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from weightsmith import Refused, jobs

from ..drawing import ACCENT, FAINT, GOOD, joined, plain
from ..summaries import as_table, model_rows
from .draft import Draft
from .menu import Menu
from .widgets import Keys, TextPanel

if TYPE_CHECKING:
    from weightsmith import Recipe
    from weightsmith.sources.model import Model

CHAPTERS = ("Model", "Serving", "Format", "Calibration", "Review")


def facts_of(model: "Model") -> tuple[str, RenderableType]:
    from weightsmith import Inspection

    return "The model", as_table(model_rows(Inspection.of(model))[1:])


class Step(Menu):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+o,f2,o", "options")]
    PLACE: ClassVar[str] = ""  # within its chapter

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.draft = draft

    @classmethod
    def applies(cls, draft: Draft) -> bool:
        return True

    def trail(self) -> Text:
        if self.NAME not in CHAPTERS:
            return super().trail()
        here = CHAPTERS.index(self.NAME)
        names = [plain(name, GOOD if index < here else FAINT) for index, name in enumerate(CHAPTERS)]
        names[here] = plain(f"[{self.NAME}{self.PLACE and ' '}{self.PLACE}]", f"bold {ACCENT}")
        return plain(" > ", FAINT).join(names)

    def context(self) -> str:
        return "  ·  ".join(value for _, value in self._answers())

    def _answers(self) -> Iterator[tuple[str, str]]:
        if not (self.draft.opened() and "model" in self.draft.answered):
            return
        from weightsmith.planning.advice import title_of
        from weightsmith.planning.runtimes.support import RUNTIMES

        recipe, answered = self.draft.recipe, self.draft.answered
        yield "Model", PurePath(recipe.model).name or recipe.model
        if recipe.runtime:
            yield "Runtime", RUNTIMES[recipe.runtime].title
        if recipe.gpu:
            yield "GPU", recipe.gpu
        if "tp" in answered:
            yield "Layout", f"TP {recipe.tp} x PP {recipe.pp}"
        if "format" in answered:
            yield "Format", title_of(recipe.format)

    def side(self) -> ComposeResult:
        yield from super().side()
        if answers := list(self._answers()):
            yield TextPanel("So far", as_table(answers))

    def usual_detail(self) -> tuple[str, RenderableType]:
        model = self.draft.opened() if CHAPTERS[0] != self.NAME else None
        return facts_of(model) if model else super().usual_detail()

    def keys(self) -> Keys:
        return [("enter", "Choose"), ("esc", "Back"), *self.more_keys(), ("o", "Options")]

    def more_keys(self) -> Keys:
        return []

    def answer(self, **values: Any) -> None:
        self.draft.change(**values)
        self.wizard.advance()

    def start_job(self, recipe: "Recipe", formats: Sequence[str] = ()) -> None:
        try:
            job = jobs.start_detached(recipe, overwrite=self.draft.overwrite, access=self.draft.access, formats=formats)
        except Refused as error:
            self.refuse(error)
        else:
            self.wizard.follow(job, is_own=True)

    def action_back(self) -> None:
        self.wizard.go_back()

    def action_options(self) -> None:
        """With the cursor on the first option that the explanation names."""
        self.wizard.open_options(joined(*self.explanation).plain)
