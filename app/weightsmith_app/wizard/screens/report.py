"""The last screen. It says how good a finished checkpoint is, and offers to try, test, serve and publish it."""

from functools import partial
from pathlib import Path, PurePath
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll

from weightsmith import HubAccess, Quality, Refused, Report, Verdict
from weightsmith.jobs import Job
from weightsmith.wording import duration, size

from ...drawing import ACCENT, FAINT, Words, bar, joined, lines, plain, short_path, table_rows
from ...scoreboard import scored_text
from ...summaries import as_table, mix_of, next_step, peak_memory
from ..messages import Checkpoint, Resume, ShowJobs, ShowReport, Use, UseName
from ..state import WizardState, access_of
from ..uses import USE_BINDINGS, use_rows
from ..widgets.meters import judged_errors
from ..widgets.panels import Keys, TextPanel
from .benchmark import conclusion
from .page import Page, remarks

_GOOD_KL, _FAIR_KL = 0.05, 0.5
_DECIDE = "To decide whether it is good enough for you, chat with it or test it."


class ReportScreen(Page):
    NAME = "The converted model is ready"
    TERMS = ("Source, result", "Token (text)", "KL", "Perplexity", "Layer error", "Recipe")
    AUTO_FOCUS = "#report"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter,q", "app.quit"),
        Binding("f", "other_format"),
        *USE_BINDINGS,
    ]

    def __init__(self, job: Job, report: Report, access: HubAccess) -> None:
        super().__init__()
        self._job, self._report, self._access = job, report, access

    def context(self) -> str:
        return f"It is in the folder {short_path(self._report.output)}"

    def keys(self) -> Keys:
        return [("enter", "Finish"), ("esc", "Jobs"), ("up/down", "Scroll for more")]

    def main(self) -> ComposeResult:
        report, quality = self._report, self._report.quality
        with VerticalScroll(id="report"):
            if quality:
                tone = "good" if quality.kl <= _GOOD_KL else "wary" if quality.kl <= _FAIR_KL else "bad"
                verdict = Verdict.of(quality, report.format)
                yield TextPanel(verdict.summary, _judgement(verdict, quality), classes=tone)
            else:
                yield TextPanel("Not measured", "'weightsmith verify DIR' compares it with its source.", classes="wary")
            if warnings := [text for text in report.warnings if not (quality and text == quality.warning)]:
                yield TextPanel("Before you use it", lines(remarks(warnings=warnings)), classes="wary")
            yield TextPanel("Your tests", id="tests")
            yield TextPanel(
                "What next?", lines([_DECIDE, *use_rows(("f", "Format", "convert again, in another format"))])
            )
            with Horizontal(classes="pair"):
                yield TextPanel("Size of the weights", id="sizes")
                yield TextPanel("What the job took", self._costs(), id="costs")
            yield TextPanel("More about it", as_table(self._details()))
            if report.command:
                loads = [f"It loads in {report.loads_in}."] if report.loads_in else []
                yield TextPanel(next_step(report).rstrip(":"), lines([plain(report.command, ACCENT), *loads]))

    def on_mount(self) -> None:
        # The folder's own report has the scores of later tests. If it is gone, the keys that need it say so.
        self.background.run("tasks", partial(Report.load, Path(self._report.output)), self._show_tests, lambda _: None)

    def _show_tests(self, stored: Report) -> None:
        panel = self.query_one("#tests", TextPanel)
        panel.show(lines(conclusion(name, score) for name, score in stored.tasks.items()))
        panel.display = bool(stored.tasks)

    def _costs(self) -> Text:
        report = self._report
        device = "the CPU" if report.device == "cpu" else report.device
        return lines([f"{duration(report.seconds)} on {device}", f"At most {peak_memory(report)}"])

    def _details(self) -> list[tuple[str, str]]:
        report, quality = self._report, self._report.quality
        rows = [
            ("Source", PurePath(report.model).name),
            ("Format", f"{report.format}, for {report.quantized_share:.0%} of the weights"),
            *([("Mix", mix_of(report.layer_formats))] if report.layer_formats else []),
        ]
        if quality:
            name, value = quality.headline
            rows.append((name, f"{value} (lower is better)" if quality.perplexity else value))
            if quality.kl_without_cache is not None:
                rows.append(("KL", f"{quality.kl_without_cache:.4f} if the KV cache stayed in 16 bits"))
            if quality.draft_top1 is not None:
                rows.append(("Draft", f"{quality.draft_top1:.1%} of its guesses agree with the source's"))
        if report.layer_errors:
            rows.append(("Layer errors", judged_errors(report.layer_errors).plain))
        if sample := report.continuation:
            prompt, before, after = (" ".join(t.split()) for t in (sample.prompt, sample.source, sample.converted))
            same = "the same, word for word"
            rows.append(("A sample", f"How each model goes on after “{prompt}”:"))
            rows += [("  source", before), ("  result", same if after == before else after)]
        return [*rows, ("Also there", "A model card (README.md), this report, and the recipe.")]

    def on_resize(self) -> None:
        report, length = self._report, max(self.app.size.width, 80) // 2 - 25
        largest = max(report.source_bytes, report.weight_bytes, 1)
        rows: list[list[Words]] = [
            [plain(name, "bold"), joined(bar(amount / largest, length, ACCENT), "  ", size(amount))]
            for name, amount in (("Source", report.source_bytes), ("Result", report.weight_bytes))
        ]
        self.query_one("#sizes", TextPanel).show(lines(table_rows(rows)))

    def action_use(self, name: UseName) -> None:
        back = partial(ShowReport, self._job, self._report)
        self.go(Use(name, Checkpoint(self._report, access_of(self._job, self._access), back)))

    def action_other_format(self) -> None:
        try:
            self.go(Resume(WizardState.of_job(self._job, self._access), "format"))
        except Refused as error:
            self.refuse(error)

    def action_back(self) -> None:
        self.go(ShowJobs(self._job))


def _judgement(verdict: Verdict, quality: Quality) -> Text:
    figure = f"Its loss is KL {quality.kl_text}, where 0 means identical."
    said = [verdict.meaning, " ".join(filter(None, (figure, verdict.comparison))), verdict.advice or quality.warning]
    return lines([*filter(None, said), plain(f"Measured on {scored_text(quality)}.", FAINT)])
