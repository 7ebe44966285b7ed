"""The screen that shows a finished checkpoint's quality and size, and the command that serves it."""

from pathlib import PurePath
from typing import ClassVar

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll

from weightsmith import Report
from weightsmith.wording import duration, size

from ...drawing import ACCENT, Words, bar, joined, lines, plain, short_path, table_rows
from ...summaries import as_table, mix_of, next_step, peak_memory, quality_rows
from ..messages import ShowJobs
from ..widgets.meters import worst_layers
from ..widgets.panels import Keys, TextPanel
from .page import Page, remarks

_GOOD_KL, _FAIR_KL = 0.05, 0.5


class ReportScreen(Page):
    NAME = "The checkpoint is ready"
    TERMS = ("KL", "Perplexity", "Top-1", "Layer error", "Recipe")
    AUTO_FOCUS = "#report"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter,q", "app.quit")]

    def __init__(self, report: Report) -> None:
        super().__init__()
        self._report = report

    def context(self) -> str:
        report = self._report
        format = f"{report.format}, {report.quantized_share:.0%} quantized"
        return f"{PurePath(report.model).name}  ·  {format}  ·  in {short_path(report.output)}"

    def keys(self) -> Keys:
        return [("enter", "Finish, and print this"), ("esc", "Jobs"), ("up/down", "Scroll")]

    def main(self) -> ComposeResult:
        report, quality = self._report, self._report.quality
        with VerticalScroll(id="report"):
            if quality:
                tone = "good" if quality.kl <= _GOOD_KL else "wary" if quality.kl <= _FAIR_KL else "bad"
                advice = [("Warning", quality.warning)] if quality.warning else []
                yield TextPanel(quality.verdict, as_table([*advice, *quality_rows(quality)]), classes=tone)
            else:
                yield TextPanel(
                    "Not verified", "'weightsmith verify DIR' measures it against its source.", classes="wary"
                )
            with Horizontal(classes="pair"):
                yield TextPanel("Size and cost", id="sizes", classes="unwrapped")
                if report.layer_errors:
                    yield TextPanel("Layers that rounding changed most", id="worst", classes="unwrapped")
            if sample := report.continuation:
                yield TextPanel(f"After “{_one_line(sample.prompt)}”", _continuations(sample.source, sample.converted))
            if report.layer_formats:
                yield TextPanel("The mix that was measured to be best", plain(mix_of(report.layer_formats)))
            if report.command:
                yield TextPanel(
                    next_step(report).rstrip(":"),
                    lines([plain(report.command, ACCENT), *filter(None, [report.loads_in])]),
                )
            folder = "The folder has a model card (README.md), this report, and the recipe."
            yield TextPanel("Also", lines([*remarks(warnings=report.warnings), folder]))

    def on_resize(self) -> None:
        report, width = self._report, max(self.app.size.width, 80) // 2 - 5
        count, length = 4 + max(self.app.size.height - 24, 0) // 2, width - 20
        largest = max(report.source_bytes, report.weight_bytes)
        rows: list[list[Words]] = [
            [plain(name, "bold"), joined(bar(amount / largest, length, ACCENT), "  ", size(amount))]
            for name, amount in (("Before", report.source_bytes), ("After", report.weight_bytes))
        ]
        rows.append([plain("Time", "bold"), f"{duration(report.seconds)} on {report.device}"])
        rows.append([plain("Peak", "bold"), peak_memory(report)])
        self.query_one("#sizes", TextPanel).show(lines(table_rows(rows)))
        if report.layer_errors:
            self.query_one("#worst", TextPanel).show(worst_layers(report.layer_errors, count, width))
            self.query_one("#sizes").styles.height = max(min(count, len(report.layer_errors)), len(rows)) + 2
            self.query_one("#worst").styles.height = self.query_one("#sizes").styles.height

    def action_back(self) -> None:
        self.go(ShowJobs())


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _continuations(source: str, converted: str) -> Table:
    before, after = _one_line(source), _one_line(converted)
    return as_table([("Before", before), ("After", "(the same, word for word)" if after == before else after)])
