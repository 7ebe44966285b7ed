"""Estimates the time that a job has left, by scaling the plan's estimate with the pace so far."""

from itertools import accumulate

from ..events import Progress
from ..planning.estimates.duration import Duration

_UNTIMED_EVENTS = 2  # a job's first steps include its start-up


class TimeLeft:
    def __init__(self, duration: Duration) -> None:
        self._duration, self._before_block = duration, list(accumulate(duration.blocks, initial=0.0))
        self._seen, self._from = 0, (0.0, 0.0)  # the time and the estimated work at which timing began

    def seconds(self, event: Progress) -> float | None:
        """The time until the whole job is done, verification included. It is None until a step has been timed."""
        if (done := self._work_done(event)) is None:
            return None
        self._seen += 1
        if self._seen <= _UNTIMED_EVENTS or done < self._from[1]:
            self._from = event.at, done
        if done <= self._from[1]:
            return None
        pace = (event.at - self._from[0]) / (done - self._from[1])
        return round(pace * max(self._duration.total - self._duration.start - done, 0), 1)

    def _work_done(self, event: Progress) -> float | None:
        """The estimated seconds of all the work before this event."""
        duration, share = self._duration, event.done / max(event.total, 1)
        match event.stage:
            case "search" | "gradients":
                return duration.passes * share
            case "convert":  # whose first steps may be those of a base model
                blocks = max(0, event.done - event.total + len(duration.blocks))
                return duration.passes + self._before_block[blocks]
            case "verify":  # whose last step is the head
                layers = duration.verification * min(1, event.done / max(event.total - 1, 1))
                return duration.passes + self._before_block[-1] + layers + duration.scoring * (share == 1)
        return None
