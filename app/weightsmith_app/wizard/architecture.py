from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from weightsmith import Inspection

from ..summaries import as_table, model_rows
from .step import Step


class ArchitectureStep(Step):
    NAME = "Model"
    QUESTION = "This is what the model is."
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "accept", "Continue")]

    def body(self) -> ComposeResult:
        assert self.draft.model
        yield Static(as_table(model_rows(Inspection.of(self.draft.model))), id="facts")

    def on_mount(self) -> None:
        model = self.draft.model
        assert model
        found = f"config.json describes a {model.family.title} model"
        if model.family.is_general:
            found = f"No family is declared for {model.family.title}, so its layers were found from transformers' class"
        if model.headers:
            self.explain(f"{found}, and the names and shapes of all {len(model.headers)} tensors agree.")
        else:
            self.explain(f"{found}. There are no weights here, so you can plan and save a recipe, but not convert.")

    def action_accept(self) -> None:
        self.finish()
