"""Spaces out the saves that a job could do without, so that a slow disk does not hold it up."""

import time

_REST = 4  # times as long as the last save took


class SaveThrottle:
    def __init__(self) -> None:
        self._next_at = 0.0

    @property
    def is_rested(self) -> bool:
        """Whether saving again would now take only a small share of the time."""
        return time.monotonic() >= self._next_at

    def rest_after(self, seconds: float) -> None:
        """Notes that a save which took this long has just ended."""
        self._next_at = time.monotonic() + _REST * seconds
