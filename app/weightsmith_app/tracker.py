"""A job's progress events, folded into what a progress display shows."""

from dataclasses import dataclass

from weightsmith import Progress
from weightsmith.events import Stage
from weightsmith.wording import duration, size

TITLES: dict[Stage, str] = {"prepare": "Prepare", "download": "Download", "convert": "Convert", "verify": "Verify"}


@dataclass
class StageState:
    first: Progress
    last: Progress
    paced_from: Progress  # the first steps pay for start-up, and say little about the rest

    @property
    def title(self) -> str:
        return TITLES[self.last.stage]

    @property
    def fraction(self) -> float:
        return self.last.done / self.last.total

    @property
    def status(self) -> str:
        last = self.last
        if last.done == last.total:
            return f"done in {duration(last.at - self.first.at)}"
        where = f"{size(last.done)} of {size(last.total)}" if last.stage == "download" else last.detail
        if (steps := last.done - self.paced_from.done) > 0:
            return f"{where}, {duration((last.at - self.paced_from.at) / steps * (last.total - last.done))} left"
        return where


class Tracker:
    def __init__(self) -> None:
        self.stages: dict[Stage, StageState] = {}

    def add(self, event: Progress) -> StageState:
        state = self.stages.setdefault(event.stage, StageState(event, event, event))
        state.last = event
        if event.done <= state.first.done + 2:
            state.paced_from = event
        return state
