from typing import Any

from textual import on
from textual.app import ComposeResult
from textual.widgets import Input, Label

from weightsmith.calibration.data import BUILTIN, DEFAULT_SAMPLES
from weightsmith.planning.choices import needs_calibration

from .choice_step import Choice, ChoiceList, ChoiceStep
from .draft import Draft
from .step import Field

_AMOUNTS = {8: "Quick", DEFAULT_SAMPLES: "Standard", 80: "Thorough"}
_EXPLANATION = (
    "Calibration runs sample text through the model to see which values matter. Its time grows with the samples. "
    "Press Tab to use text of your own, ideally like what the model will be asked."
)
_DATA_HINT = (
    "builtin is varied text that ships with weightsmith. Or give a .txt, .jsonl, .json, .csv or .parquet file, "
    "a dataset folder, or a Hub dataset: cnn_dailymail, pileval, wikitext, or owner/name."
)


class CalibrationStep(ChoiceStep):
    NAME = "Calibration"
    QUESTION = "How much text should it be calibrated on?"

    @classmethod
    def applies(cls, draft: Draft) -> bool:
        return needs_calibration(draft.recipe)

    def choices(self) -> list[Choice]:
        settings = self.draft.plan().recipe.calibration
        amounts = {settings.samples or DEFAULT_SAMPLES: "From the recipe"} | _AMOUNTS
        return [
            Choice(
                f"{name:17}{count} samples" + (f" of {settings.length} tokens" if settings.length else ""),
                {"samples": count},
                _EXPLANATION,
                is_current=count == (settings.samples or DEFAULT_SAMPLES),
            )
            for count, name in sorted(amounts.items())
        ]

    def body(self) -> ComposeResult:
        yield from super().body()
        yield Label("Text to calibrate on", classes="label")
        yield Field(self.draft.recipe.calibration.data, placeholder=BUILTIN)

    def on_descendant_focus(self) -> None:
        self.explain(_DATA_HINT if isinstance(self.focused, Field) else _EXPLANATION)

    @on(Input.Submitted)
    def _submit(self) -> None:
        self.query_one(ChoiceList).action_select()

    def choose(self, choice: Choice) -> None:
        before = self.draft.recipe.calibration
        data = self.query_one(Field).value.strip() or BUILTIN
        # A column, a split or a recorded hash belongs to the data that it was given for.
        kept: set[str] | None = None if data == before.data else {"length", "batch_size", "seed"}
        settings: dict[str, Any] = before.model_dump(include=kept) | choice.values | {"data": data}
        if settings["samples"] != before.samples:
            settings["sha256"] = None
        if problems := self.draft.plan(calibration=settings).problems:
            self.explain(problems=problems)
        else:
            self.draft.change(calibration=settings)
            self.finish()
