from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Input
from textual.worker import get_current_worker

from weightsmith import WeightsmithError
from weightsmith.sources.model import Model

from .step import Field, Step


class Opened(Message):
    def __init__(self, name: str, outcome: Model | WeightsmithError) -> None:
        super().__init__()
        self.name, self.outcome = name, outcome


class ModelStep(Step):
    NAME = "Model"
    QUESTION = "Which model do you want to convert?"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "open", "Continue", priority=True)]
    HINT = (
        "Type a Hugging Face Hub id, such as owner/name, or the path of a folder. "
        "Only its config and tensor headers are read now; the weights are downloaded when you start the job."
    )

    def body(self) -> ComposeResult:
        yield Field(self.draft.recipe.model, placeholder="owner/name, or a folder")

    @on(Input.Changed)
    def _hint(self) -> None:
        self.explain(self.HINT)

    def action_open(self) -> None:
        if name := self.query_one(Field).value.strip():
            self.explain(f"Reading the headers of {name} ...")
            self._open(name)

    @work(thread=True, exclusive=True)
    def _open(self, name: str) -> None:
        try:
            outcome: Model | WeightsmithError = self.draft.open_model(name)
        except WeightsmithError as error:
            outcome = error
        if not get_current_worker().is_cancelled:
            self.post_message(Opened(name, outcome))

    def on_opened(self, event: Opened) -> None:
        if isinstance(event.outcome, WeightsmithError) or event.outcome.problems:
            self.explain(problems=event.outcome.problems)
        else:
            self.draft.choose_model(event.name, event.outcome)
            self.finish()
