"""The wizard's app, which is the only place that decides which screen comes next.

Screens post the messages in `messages.py`. Each is built anew from the state, so going back loses nothing. All but the
first are imported when they are needed, so that the first frame does not wait for the planner.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

import weightsmith
from weightsmith import HubAccess, jobs

from .messages import Follow, Open, RecipeSaved, Resume, ShowComparison, ShowJobs, ShowReport, StepName, Use
from .screens.model import ModelStep
from .screens.page import Page
from .screens.step import Step
from .state import WizardState, simulation
from .themes import DARK_PALETTE, LIGHT_PALETTE, THEMES, first_theme

ORDER: tuple[StepName, ...] = (
    *("model", "runtime", "gpu", "load", "cache", "layout"),
    *("format", "method", "calibration", "review"),
)


def step_class(name: StepName) -> type[Step]:
    """Return the screen of a step. All but the first import the planner, so they are imported after the first frame."""
    if name == "model":
        return ModelStep
    from .screens import (
        cache,
        calibration,
        format,
        gpu,
        layout,
        load,
        measure,
        method,
        options,
        refine,
        review,
        runtime,
    )

    classes: dict[StepName, type[Step]] = {
        "runtime": runtime.RuntimeStep,
        "gpu": gpu.GpuStep,
        "load": load.LoadStep,
        "cache": cache.CacheStep,
        "layout": layout.LayoutStep,
        "format": format.FormatStep,
        "method": method.MethodStep,
        "calibration": calibration.CalibrationStep,
        "review": review.ReviewStep,
        "options": options.OptionsStep,
        "measure": measure.MeasureStep,
        "refine": refine.RefineStep,
    }
    return classes[name]


class Wizard(App[None]):
    """The Textual app. It starts from a model's name, a recipe to review, a job to follow, or nothing."""

    TITLE = "weightsmith"
    CSS_PATH = "wizard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+c,ctrl+q", "leave", priority=True),
        Binding("f3", "next_theme", priority=True),
    ]

    def __init__(self, start: weightsmith.Recipe | str | jobs.Job | None, access: HubAccess) -> None:
        simulation()  # a wrong description is refused before the first frame
        is_colourless = "NO_COLOR" in os.environ
        # Textual would otherwise turn the terminal's own colours into black on black.
        super().__init__(ansi_color=is_colourless or None)
        self.animation_level = "none"
        # Set without their watchers, each of which would parse the stylesheet again.
        self.set_reactive(App.ansi_theme_dark, DARK_PALETTE)
        self.set_reactive(App.ansi_theme_light, LIGHT_PALETTE)
        for theme in THEMES:
            self.register_theme(theme)
        self.theme = first_theme()
        self.state = WizardState(None if isinstance(start, jobs.Job) else start, access)
        # The command prints these once the app has closed, so that they stay in the scrollback.
        self.job: jobs.Job | None = None
        self.saved: Path | None = None
        self.crash: BaseException | None = None
        self.has_jobs = start is None and bool(jobs.list_jobs() or any(Path().glob(jobs.PARTIAL_PATTERN)))
        self._start, self._state_is_of_a_job = start, False
        self._step: StepName = "model"  # the step that was shown last
        self._returns: list[StepName] = []  # the steps that opened another to change one answer, innermost last

    def on_mount(self) -> None:
        if isinstance(self._start, jobs.Job):
            self.on_follow(Follow(self._start))
        elif self._start and not isinstance(self._start, str):
            self.on_resume(Resume(self.state))
        elif self.has_jobs:
            self.on_show_jobs()
        else:
            self._show_step("model")

    def on_next(self) -> None:
        if self._step == "format" and step_class("method").applies(self.state):
            self._show_step("method")  # also when the review asked only for the format, since the method depends on it
        elif self._returns:
            self._return()
        else:
            self._move(+1)

    def on_back(self) -> None:
        if self._returns and (self.state.opened() or self._step != "model"):
            self._return()
        elif self._step != "model":
            self._move(-1)
        elif self.has_jobs:
            self.on_show_jobs()
        else:  # a new token has closed the model, so the step that opened this one cannot be shown yet
            self._show_step("model")

    def on_open(self, message: Open) -> None:
        self._returns.append(self._step)
        self._show_step(message.step, **({"hint": message.hint} if message.hint else {}))

    def on_new_conversion(self) -> None:
        if self._state_is_of_a_job:  # above all, its permission to overwrite must not pass to another conversion
            self.state, self._state_is_of_a_job = WizardState(None, self.state.access), False
        self.job, self._returns = None, []
        self._show_step("model")

    def on_resume(self, message: Resume) -> None:
        self.state, self._state_is_of_a_job = message.state, True
        self.job, self._returns = None, [message.step]
        self._return()

    def on_show_jobs(self, message: ShowJobs | None = None) -> None:
        from .screens.start import StartScreen

        self.job, self.has_jobs = None, True
        self._show(StartScreen(self.state.access, message.cursor if message else None))

    def on_follow(self, message: Follow) -> None:
        from .screens.run import RunScreen

        self.job, self.has_jobs, self._state_is_of_a_job = message.job, True, True
        self._show(RunScreen(message.job, message.state, self.state.access))

    def on_show_report(self, message: ShowReport) -> None:
        from .screens.report import ReportScreen

        self._show(ReportScreen(message.job, message.report, self.state.access))

    def on_use(self, message: Use) -> None:
        from .screens import benchmark, chat, push, serve

        screens = {
            "chat": chat.ChatScreen,
            "test": benchmark.TestScreen,
            "scores": benchmark.ScoresScreen,
            "serve": serve.ServeScreen,
            "push": push.PushScreen,
            "upload": push.UploadScreen,
        }
        self._show(screens[message.name](message.checkpoint))

    def on_show_comparison(self, message: ShowComparison) -> None:
        from .screens.measure import ComparisonScreen

        self._show(ComparisonScreen(message.job, message.state))

    def on_recipe_saved(self, message: RecipeSaved) -> None:
        self.saved = message.path

    def _move(self, direction: int) -> None:
        onward = ORDER[ORDER.index(self._step) :: direction][1:]
        self._show_step(next(name for name in onward if step_class(name).applies(self.state)))

    def _return(self) -> None:
        if self._returns[-1] == "model" or self.state.opened():
            self._show_step(self._returns.pop())
        else:  # the model is not open yet, or an option has changed what it is read from
            self._show_step("model", opens_at_once=True)

    def _show_step(self, name: StepName, **settings: Any) -> None:
        if name == "model":
            settings["can_go_back"] = self.has_jobs or bool(self._returns and self.state.opened())
        self._step = name
        self._show(step_class(name)(self.state, **settings))

    def _show(self, page: Page) -> None:
        while len(self.screen_stack) > 2:  # a dialog was opened while the message was on its way
            self.pop_screen()
        if len(self.screen_stack) > 1:
            self.switch_screen(page)
        else:
            self.push_screen(page)

    def action_leave(self) -> None:
        if isinstance(self.screen, Page):
            self.screen.leave()
        else:
            self.exit()

    def action_next_theme(self) -> None:
        names = [theme.name for theme in THEMES]
        if not self.no_color:
            self.theme = names[(names.index(self.theme) + 1) % len(names)]

    def _fatal_error(self) -> None:
        """Keep the exception for the command to report. Textual would print all locals, which may hold a token."""
        self.crash = sys.exception()
        self._close_messages_no_wait()
