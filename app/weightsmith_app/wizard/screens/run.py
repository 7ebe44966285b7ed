"""The screen that follows a detached job. It only reads the job's events, so leaving it does not stop the job."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message

from weightsmith import Event, HubAccess, Notice, Progress, Refused, Report, hardware, load_recipe
from weightsmith.frontend import Ended
from weightsmith.jobs import EventReader, Job
from weightsmith.wording import duration

from ...drawing import BAD, FAINT, WARY, Words, joined, lines, plain, short_path
from ...tracker import Tracker
from ..messages import Resume, ShowComparison, ShowJobs, ShowReport
from ..state import WizardState
from ..widgets.choices import Choice
from ..widgets.dialogs import Pick
from ..widgets.meters import MemoryHistory, error_chart, in_plain_words, stage_rows
from ..widgets.panels import Keys, TextPanel
from .page import Page

_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_READINGS = 0.25, 1
_LOG_LINES = 2000
_RESUMES = "Its finished layers are kept: converting again goes on from there."


class RunScreen(Page):
    NAME = "Converting"
    TERMS = ("Job", "Detach", "Layer", "Layer error", "Calibration", "Token (text)")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("d", "detach"),
        Binding("c", "cancel"),
        Binding("l", "log"),
        Binding("enter", "review"),
    ]

    def __init__(self, job: Job, state: WizardState | None, access: HubAccess) -> None:
        super().__init__()
        self._access = access
        self._job, self._state, self._events = job, state, EventReader(job)
        self._tracker, self._memory = Tracker(), MemoryHistory()
        self._log: deque[Text] = deque(maxlen=_LOG_LINES)
        self._logged: tuple[str, str] | None = None
        self._ended: Ended | None = None
        self._is_cancelling = False
        self._if_stopped = "A comparison keeps nothing, and would start again." if job.formats else _RESUMES
        self._expected = ["prepare", "compare" if job.formats else "convert"]
        with suppress(Refused):
            if not job.formats:
                recipe = load_recipe(job.recipe_path)
                if recipe.format == "auto" and not recipe.layer_formats:
                    self._expected.insert(1, "search")
                if recipe.verify:
                    self._expected.append("verify")

    def trail(self) -> Text:
        return plain("Comparing", "bold") if self._job.formats else super().trail()

    def context(self) -> str:
        facts = self._job.facts
        text = f"{PurePath(facts['model']).name} · {facts['format']}"
        return f"{text} · to {short_path(facts['output'])}" if facts["output"] else text

    def main(self) -> ComposeResult:
        yield TextPanel("Starting", id="stages")
        yield TextPanel("Memory", id="memory", classes="unwrapped")
        with Horizontal(classes="pair rest"):
            if not self._job.formats:
                yield TextPanel("How much rounding changes a layer", id="errors", classes="rest")
            yield TextPanel("Log", id="log", classes="rest")

    def keys(self) -> Keys:
        if self._ended:
            return [
                ("enter", "All formats" if self._job.formats else "Review and resume"),
                ("esc", "Jobs"),
                ("l", "Log"),
            ]
        return [("d", "Leave it running"), ("esc", "Jobs"), ("c", "Cancel the job"), ("l", "Log")]

    def _panel(self, name: str) -> TextPanel:
        return self.query_one(f"#{name}", TextPanel)

    def on_mount(self) -> None:
        self._polls = [
            self.set_interval(_SECONDS_BETWEEN_LOOKS, self._follow),
            self.set_interval(_SECONDS_BETWEEN_READINGS, self._measure),
        ]
        self.call_after_refresh(self._follow)
        self._measure()

    def on_resize(self) -> None:
        self.call_after_refresh(self._draw)

    def _follow(self) -> None:
        if events := self._events.read():
            for event in events:
                self._take(event)
            self._draw()
        if self._ended and self._ended.state == "done" and self.is_active:
            self._stop_polling()
            if self._ended.report:
                self.go(ShowReport(self._job, Report.model_validate(self._ended.report)))
            else:
                self._go_with_state(partial(ShowComparison, self._job))

    def _go_with_state(self, message: Callable[[WizardState], Message]) -> None:
        try:
            self.go(message(self._state or WizardState.of_job(self._job, self._access)))
        except Refused as error:
            self.refuse(error)

    def _take(self, event: Event) -> None:
        state = self._tracker.add(event)
        if isinstance(event, Ended):
            self._ended = event
        elif isinstance(event, Notice):
            self._log.append(plain(event.text, WARY if event.warning else ""))
        elif isinstance(event, Progress) and state:
            what = "done" if state.is_done else "" if event.stage == "download" else in_plain_words(event.detail)
            if self._logged != (event.stage, what):
                self._logged = (event.stage, what)
                moment = duration(max(event.at - self._job.facts["started"], 0))
                self._log.append(
                    joined(
                        (f"{moment} ", FAINT),
                        what if event.stage == "prepare" and not state.is_done else f"{state.title} {what}",
                    )
                )

    def _draw(self) -> None:
        if not self.query("#log"):
            return
        stages, log = self._panel("stages"), self._panel("log")
        stages.show(stage_rows(self._tracker, self._expected, self.app.size.width - 4, is_running=not self._ended))
        for errors in self.query("#errors").results(TextPanel):
            errors.show(error_chart(self._tracker.errors, *errors.content_size, self.app.console))
        width, height = (max(length, 1) for length in log.content_size)
        log.show(lines(list(lines(list(self._log)[-height:]).wrap(self.app.console, width))[-height:]))
        if self._ended and self._ended.state != "done":
            self._show_ending(self._ended)
        else:
            self._show_title()

    def _show_title(self) -> None:
        elapsed = duration(max(time.time() - self._job.facts["started"], 0))
        title = "Cancelling ..." if self._is_cancelling else f"Running for {elapsed}"
        self._panel("stages").retitle(title, f"Safe to close. To come back: weightsmith attach {self._job.id}")

    def _show_ending(self, ended: Ended) -> None:
        self._stop_polling()
        is_failure, panel = ended.state == "failed", self._panel("memory")
        self.explanation = [plain(ended.message, BAD)] if is_failure else [self._if_stopped]
        if ended.state == "interrupted":
            self.explanation = [
                "Its process was stopped from outside: by a reboot, a kill, or a lack of RAM.",
                self._if_stopped,
            ]
        self._panel("stages").retitle("Stopped", "")
        panel.set_classes("bad" if is_failure else "wary")
        panel.retitle("The job failed" if is_failure else f"The job was {ended.state}", "")
        panel.show(lines(self.explanation))
        self.refresh_frame()

    def _stop_polling(self) -> None:
        self.background.drop("memory")
        for timer in self._polls:
            timer.stop()

    def _measure(self) -> None:
        """Read the memory in use. This runs in the background, since a busy driver can be slow to answer."""
        if self._ended or not self.query("#memory"):
            return
        if not self._job.is_here:
            self._panel("memory").show(
                plain(f"The job runs on {self._job.facts['host']}; attach there to see it.", FAINT)
            )
        elif "memory" not in self.background:
            self.later("memory", lambda: [*hardware.visible_gpus(), hardware.host_memory()], self._show_memory)

    def _show_memory(self, readings: list[hardware.Memory]) -> None:
        self._memory.add(readings)
        panel = self._panel("memory")
        panel.retitle("Memory in use by all programs: now, and over time")
        panel.show(self._memory.draw(self.app.size.width - 4, self.app.size.height - 24))
        self._show_title()
        self.call_after_refresh(self._draw)

    def action_log(self) -> None:
        printed = self._job.log_tail()
        tail: list[Words] = ["", plain(f"The end of {self._job.log_path}", "bold"), *printed] if printed else []
        self.read("Log", lines([*self._log, *tail]))

    def action_detach(self) -> None:
        self.app.exit()

    def action_back(self) -> None:
        self.go(ShowJobs())

    def action_review(self) -> None:
        if self._ended:
            self._go_with_state(lambda state: Resume(state, "format" if self._job.formats else "review"))

    def action_cancel(self) -> None:
        if not self._ended:
            rows = [Choice(("Let it run",), lambda: None), Choice(("Cancel the job",), self._cancel)]
            self.app.push_screen(Pick("Cancel the job?", self._if_stopped, rows))

    def leave(self) -> None:
        if self._ended:
            self.app.exit()
            return
        rows = [
            Choice(("Detach", "the job goes on, and 'weightsmith attach' comes back"), self.app.exit),
            Choice(("Cancel the job", "" if self._job.formats else "its finished layers are kept"), self._cancel),
        ]
        self.app.push_screen(Pick("The job is still running", "Leaving does not stop it.", rows))

    def _cancel(self) -> None:
        if not self._ended:
            self._is_cancelling = True
            self._show_title()
            self.later("cancel", self._job.cancel, lambda _: None)
