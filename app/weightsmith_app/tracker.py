"""Accumulates a job's events into the state that a progress display shows."""

import re
from dataclasses import dataclass

from weightsmith import Batch, Event, LayerError, Progress
from weightsmith.frontend import Stage
from weightsmith.wording import duration, size


@dataclass
class StageState:
    """The progress of one stage of a job, such as downloading or converting."""

    first: Progress
    last: Progress
    paced_from: Progress  # where the estimate of speed starts; the first steps include start-up, and are left out

    @property
    def title(self) -> str:
        return self.last.stage.capitalize()

    @property
    def fraction(self) -> float:
        return self.last.done / self.last.total if self.last.total else 1

    @property
    def is_done(self) -> bool:
        return self.last.done >= self.last.total

    @property
    def status(self) -> str:
        last = self.last
        if self.is_done:
            return f"done in {duration(last.at - self.first.at)}"
        where = f"{size(last.done)} of {size(last.total)}" if last.stage in ("download", "upload") else last.detail
        return where if self.seconds_left is None else f"{where}, {duration(self.seconds_left)} left"

    @property
    def seconds_left(self) -> float | None:
        """The time left of the whole job if the core has said it, or else an estimate for this stage.

        It is None until a step has been timed, and at the head, which is unlike a layer.
        """
        if self.last.left is not None:
            return self.last.left
        steps = self.last.done - self.paced_from.done
        if steps <= 0 or self.last.detail == "head":
            return None
        return (self.last.at - self.paced_from.at) / steps * self._steps_left

    @property
    def _steps_left(self) -> int:
        """Count the steps left. While converting, only layers count, since the head takes almost no time."""
        layer = re.fullmatch(r"layer (\d+) of (\d+)", self.last.detail) if self.last.stage == "convert" else None
        return int(layer[2]) - int(layer[1]) + 1 if layer else self.last.total - self.last.done


class Tracker:
    """The progress of a job: its stages, its latest calibration batch and the error of each layer."""

    def __init__(self) -> None:
        self.stages: dict[Stage, StageState] = {}
        self.batch: Batch | None = None  # the latest
        self.errors: dict[str, float] = {}

    def add(self, event: Event) -> StageState | None:
        """Take in an event, and return the stage that it advanced, if any."""
        if isinstance(event, Batch):
            self.batch = event
        elif isinstance(event, LayerError):
            self.errors[event.name] = event.error
        if not isinstance(event, Progress):
            return None
        if event.stage in self.stages and self.stages[event.stage].is_done and event.done < event.total:
            del self.stages[event.stage]  # discarded shards are downloaded a second time
        state = self.stages.setdefault(event.stage, StageState(event, event, event))
        state.last = event
        if event.done <= state.first.done + 2:
            state.paced_from = event
        if state.is_done and event.stage != "download":
            self.batch = None
        return state
