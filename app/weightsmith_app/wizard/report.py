from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Static

from weightsmith import Report
from weightsmith.recipe_file import RECIPE_FILE

from ..summaries import as_table, next_step, report_rows
from .draft import Draft
from .step import Step


class ReportScreen(Step):
    NAME = "Report"
    QUESTION = "The checkpoint is ready."
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "app.quit", "Finish")]

    def __init__(self, draft: Draft, report: Report) -> None:
        super().__init__(draft)
        self._report = report

    def body(self) -> ComposeResult:
        yield Static(as_table(report_rows(self._report)), id="facts")
        if self._report.command:
            yield Static(f"{next_step(self._report)}\n  {self._report.command}", id="command", markup=False)

    def on_mount(self) -> None:
        text = (
            f"The folder's {RECIPE_FILE} makes the same files again. This report stays in the terminal when you finish."
        )
        self.explain(text, warnings=self._report.warnings)
