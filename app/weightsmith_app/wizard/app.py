"""The order of the screens."""

import os
from typing import ClassVar

from textual.app import App
from textual.binding import Binding, BindingType

from weightsmith import HubAccess, Recipe, Refused, jobs

from .architecture import ArchitectureStep
from .calibration import CalibrationStep
from .draft import DEMO_MODEL, Draft
from .format import FormatStep
from .model import ModelStep
from .parallelism import PipelineParallelStep, TensorParallelStep
from .report import ReportScreen
from .review import ReviewStep
from .run import Reported, RunScreen
from .runtime import RuntimeStep
from .step import Step

_STEPS: tuple[type[Step], ...] = (
    ModelStep,
    ArchitectureStep,
    RuntimeStep,
    TensorParallelStep,
    PipelineParallelStep,
    FormatStep,
    CalibrationStep,
    ReviewStep,
)


class Wizard(App[None]):
    TITLE = "weightsmith"
    CSS_PATH = "wizard.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", "Leave", priority=True)]

    def __init__(self, start: Recipe | str | None, access: HubAccess) -> None:
        super().__init__()
        self.animation_level = "none"
        self.draft = Draft(start if isinstance(start, Recipe) else Recipe(model=start or DEMO_MODEL), access)
        self.job: jobs.Job | None = None
        self._goes_to_review = isinstance(start, Recipe)

    async def on_mount(self) -> None:
        if os.environ.get("NO_COLOR"):
            self.theme = "ansi-dark"
        await self.push_screen(step := ModelStep(self.draft))
        if self._goes_to_review:
            step.action_open()

    def on_finished(self) -> None:
        if isinstance(self.screen, ReviewStep):
            self._start(self.screen)
        elif self._goes_to_review:
            self._goes_to_review = False
            self.switch_screen(ReviewStep(self.draft))
        else:
            self._move(+1)

    def on_reported(self, event: Reported) -> None:
        self.switch_screen(ReportScreen(self.draft, event.report))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action != "previous_step":
            return True
        if isinstance(self.screen, RunScreen):
            return self.screen.has_ended
        return type(self.screen) in _STEPS[1:]

    def action_previous_step(self) -> None:
        if isinstance(self.screen, RunScreen):
            self.switch_screen(ReviewStep(self.draft))
        else:
            self._move(-1)

    def _move(self, direction: int) -> None:
        """Each screen is built anew from the draft, so going back loses nothing and shows nothing stale."""
        steps = [step for step in _STEPS if step.applies(self.draft)]
        here = next(index for index, step in enumerate(steps) if isinstance(self.screen, step))
        self.switch_screen(steps[here + direction](self.draft))

    def _start(self, review: ReviewStep) -> None:
        try:
            self.job = jobs.start_detached(self.draft.recipe, access=self.draft.access)
        except Refused as error:
            review.explain(problems=error.problems)
        else:
            self.switch_screen(RunScreen(self.draft, self.job))
