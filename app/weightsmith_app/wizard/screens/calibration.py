"""The step that asks how much text to calibrate on, and which. It shows the start of that text."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from rich.text import Text

from weightsmith import HubAccess, Plan, WeightsmithError
from weightsmith.frontend import (
    BUILTIN,
    DEFAULT_SAMPLES,
    Chat,
    Data,
    Document,
    Tokens,
    dataset_documents,
    find_data,
    kept_format,
    make_plan,
    needs_calibration,
    pinned,
)

from ...drawing import FAINT, joined, lines, plain, short_path
from ..state import WizardState
from ..timing import job_time, where_timed
from ..widgets.choices import Choice
from .page import remarks
from .step import Step

_AMOUNTS = {8: "Quick", DEFAULT_SAMPLES: "Standard", 80: "Thorough"}
_WHY = "Calibration runs sample text through the model to see how large its numbers get. It is not training."
_DATA = (
    "Text like what the model will be asked serves best. Give a file, a folder of text or code, a dataset's folder, "
    "a Hub dataset (owner/name, cnn_dailymail, pileval or wikitext), or builtin. A file may be compressed."
)
_COLUMN = "Name the column that holds the text. With no name, it is found by the usual ones, such as text or messages."
_PREVIEW_DOCUMENTS, _PREVIEW_LETTERS = 3, 200


class CalibrationStep(Step):
    NAME = "Calibration"
    QUESTION = "How much text should it be calibrated on?"
    TERMS = ("Calibration", "Token (text)", "Activations")
    RIGHT = (1,)

    def __init__(self, state: WizardState) -> None:
        super().__init__(state)
        self._data: Data | None = None
        self._preview: list[Text] = []

    @classmethod
    def applies(cls, state: WizardState) -> bool:
        return needs_calibration(state.recipe) and not kept_format(state.recipe, state.model)

    def heading(self) -> Sequence[str]:
        return ("Amount", "Samples x tokens", "The whole job takes")

    def choices(self) -> list[Choice]:
        plan = make_plan(self.state.recipe.changed(output=None), self.state.model)
        self._data, current = plan.data, plan.recipe.calibration.samples or DEFAULT_SAMPLES
        data = self.state.recipe.calibration.data
        text = "the built-in mix of prose, code and chat" if data == BUILTIN else short_path(data)
        needs_column = any("--calib-column" in problem.fix for problem in plan.problems)
        column = self.state.recipe.calibration.column or "found by its name"
        column_choice = Choice(
            (joined("The column of text ...  ", (f"now {column}", FAINT)),),
            self._ask_column,
            [*remarks(plan.problems), _COLUMN],
            is_default=needs_column,
        )
        amounts = sorted(({current: "Your number"} | _AMOUNTS).items())
        return [
            *(self._choice(plan, count, name, is_default=count == current and plan.ok) for count, name in amounts),
            Choice(("Another amount ...",), self._ask_amount, [_WHY]),
            Choice(
                (joined("Your own text ...  ", (f"now {text}", FAINT)),),
                self._ask_data,
                [*remarks(plan.problems), _DATA],
                is_default=not (plan.ok or needs_column),
            ),
            *([] if data == BUILTIN else [column_choice]),
        ]

    def _choice(self, plan: Plan, count: int, name: str, *, is_default: bool) -> Choice:
        settings = plan.recipe.calibration.model_copy(update={"samples": count})
        recipe = plan.recipe.model_copy(update={"calibration": settings})
        time = job_time(recipe, plan.model) if plan.ok else ""
        cells = (name, f"{count} x {settings.length}" if settings.length else str(count), time)
        return Choice(
            cells,
            partial(self._choose, count),
            [f"{_WHY} {where_timed(recipe)}"],
            plan.problems,
            is_default=is_default,
            is_recommended=count == DEFAULT_SAMPLES,
        )

    def _choose(self, count: int) -> None:
        if count != (self.state.recipe.calibration.samples or DEFAULT_SAMPLES):
            self.state.calibrate(samples=None if count == DEFAULT_SAMPLES else count)
        self.advance()

    def fill(self, choices: Sequence[Choice]) -> None:
        self._preview = []
        if self._data:
            self._preview = [plain("Reading the start of the text ...", FAINT)]
            self.background.run("preview", partial(_preview, self._data, self.state.access), self._show, self._failed)
        super().fill(choices)

    def _show(self, preview: list[Text]) -> None:
        self._preview = preview
        if self.list.current:
            self.describe(self.list.current)

    def _failed(self, error: WeightsmithError) -> None:
        self._show(remarks(error.problems))

    def describe(self, choice: Choice) -> None:
        super().describe(choice)
        if self._preview:
            start = lines([plain("The text starts:", "bold"), *self._preview[:1]])
            self.explain([*self.explanation, start], plain(choice.cells[0]).plain.partition(" ...")[0])
            self.show_detail("The first samples", lines(line for text in self._preview for line in (text, "")))

    def _ask_amount(self) -> None:
        def accept(key: str, text: str) -> None:
            self.state.calibrate(**{key: text or None})

        def ask_length() -> None:
            self.ask(
                "Length", "Tokens in each sample. Empty means the default.", settings.length, partial(accept, "length")
            )

        settings = self.state.recipe.calibration
        self.ask("Samples", "How many samples.", settings.samples, partial(accept, "samples"), then=ask_length)

    def _ask_column(self) -> None:
        def accept(text: str) -> None:
            self.state.calibrate(column=text or None)

        self.ask("The column of text", _COLUMN, self.state.recipe.calibration.column, accept)

    def _ask_data(self) -> None:
        def accept(text: str) -> None:
            settings = self.state.recipe.calibration
            if (data := text or BUILTIN) != settings.data:
                # A column or a split belongs to the data that it was given for.
                values = dict.fromkeys(("config", "split", "column", "revision")) | {"data": data}
                find_data(settings.model_copy(update=values))
                self.state.calibrate(**values)

        self.ask("Text to calibrate on", _DATA, self.state.recipe.calibration.data, accept, is_path=True)


def _preview(data: Data, access: HubAccess) -> list[Text]:
    found = dataset_documents(pinned(data, access), access) if data.is_dataset else data.plain_documents()
    return [plain(_start_of(document), "italic") for document in islice(found, _PREVIEW_DOCUMENTS)]


def _start_of(document: Document) -> str:
    if isinstance(document, Chat):
        text = " ".join(f"{message['role']}: {message['content']}" for message in document.messages)
    else:
        text = f"token ids {document.ids[:40]}" if isinstance(document, Tokens) else document.text
    text = " ".join(text[: 4 * _PREVIEW_LETTERS].split())
    return text if len(text) <= _PREVIEW_LETTERS else f"{text[:_PREVIEW_LETTERS]} ..."
