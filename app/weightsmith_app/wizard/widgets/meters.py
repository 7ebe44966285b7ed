"""The charts of a running job: its stages, its memory over time, and the quantization error of each layer."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from statistics import median

from rich.console import Console
from rich.text import Text

from weightsmith.hardware import GIB, Memory

from ...drawing import ACCENT, BAD, FAINT, GOOD, WARY, Words, bar, columns, joined, lines, plain, table_rows
from ...tracker import Tracker

_LONGEST_HISTORY, _MOST_IN_ONE_COLUMN, _TALLEST_CHART = 240, 4, 4
_STANDS_OUT = 2  # times the median layer's error
_PURPOSES = {
    "prepare": "reads the model and loads libraries",
    "search": "finds which matrices need more bits",
    "gradients": "finds which weights matter most",
    "convert": "quantizes one layer after another",
    "compare": "runs the model in each format",
    "verify": "compares the result with the original",
    "finish": "writes the report and the last files",
}


def unfinished(fraction: float, length: int) -> tuple[Text, str]:
    """Return a bar and a percentage for work that goes on, so neither is rounded up to full."""
    return bar(min(fraction, (length - 1) / length), length, ACCENT), f"{min(fraction, 0.99):.0%}"


def in_plain_words(status: str) -> str:
    """Rename the first and the last block of a model, whose own names tell a newcomer nothing."""
    return re.sub(r"\bhead\b", "output layer", re.sub(r"\bembeddings\b", "input layer", status))


def stage_rows(tracker: Tracker, expected: Sequence[str], width: int, *, is_running: bool) -> Text:
    """Draw a row for each stage. While the job runs, one of them is always marked as under way."""
    rows: list[Sequence[Words]] = []
    states, length = {str(name): state for name, state in tracker.stages.items()}, max(width - 64, 12)
    first = [name for name in ("prepare", "download") if name in states]
    names = list(dict.fromkeys([*first, *states, *expected, "finish"]))
    now = plain("now" if is_running else "", f"bold {ACCENT}")
    is_between = all(state.is_done for state in states.values())
    upcoming = names[max(map(names.index, states), default=-1) + 1] if is_between else None
    for name in names:
        if (state := states.get(name)) is None:
            cells = (name.capitalize(), "·" * length, "", _PURPOSES.get(name, ""))
            rows.append((now, *cells) if name == upcoming else ("", *(plain(cell, FAINT) for cell in cells)))
        elif state.is_done:
            rows.append((plain("done", GOOD), state.title, bar(1, length), "", state.status.removeprefix("done ")))
        else:
            status = in_plain_words(state.status if is_running else state.last.detail)
            rows.append((now, state.title, *unfinished(state.fraction, length), status))
            if (batch := tracker.batch) and name != "download" and is_running:
                status = f"batch {batch.done} of {batch.total}, {batch.tokens_per_second:,.0f} tokens/s"
                rows.append(("", plain("  layer", FAINT), unfinished(batch.done / batch.total, length)[0], "", status))
    busy = [name for name, state in states.items() if is_running and not state.is_done and name in _PURPOSES]
    purpose = [plain(f"The job now {_PURPOSES[name]}.", FAINT) for name in busy[-1:]]
    return lines([*table_rows(rows, right=[3]), *purpose])


class MemoryHistory:
    """The recent memory readings of each GPU and of the host."""

    def __init__(self) -> None:
        self._latest: Sequence[Memory] = ()
        self._used: dict[str, deque[int]] = {}
        self._peaks: dict[str, int] = {}

    def add(self, readings: Sequence[Memory]) -> None:
        self._latest = readings
        for memory in readings:
            self._used.setdefault(memory.name, deque(maxlen=_LONGEST_HISTORY)).append(memory.used)
            self._peaks[memory.name] = max(memory.used, self._peaks.get(memory.name, 0))

    def draw(self, width: int, room: int) -> Text:
        """Draw each device on a scale from zero to its total, in two columns if `room` has too few lines."""
        if len(self._latest) <= max(room, _MOST_IN_ONE_COLUMN):
            return lines(self._rows(self._latest, width, is_brief=False))
        half = ceil(len(self._latest) / 2)
        cells = list(self._rows(self._latest, (width - 3) // 2, is_brief=True))
        return lines(joined(left, "   ", *cells[half + i : half + i + 1]) for i, left in enumerate(cells[:half]))

    def _rows(self, readings: Sequence[Memory], width: int, *, is_brief: bool) -> Iterator[Text]:
        names = [" ".join(memory.name.split()[: 2 if is_brief else 4])[:22] for memory in readings]
        for name, memory in zip(names, readings, strict=True):
            share, label = memory.used / memory.total, name.ljust(max(map(len, names)) + 1)
            style = BAD if share > 0.95 else WARY if share > 0.85 else GOOD
            figures = f" {memory.used / GIB:5.1f}/{memory.total / GIB:<4.{1 if memory.total < 100 * GIB else 0}f}"
            figures += "" if is_brief else f" GiB, most {self._peaks[memory.name] / GIB:5.1f}"
            now = joined(bar(share, 6 if is_brief else 10, style), " ")
            length = max(width - len(label) - len(now) - len(figures) - 1, 4)
            yield joined(label, now, columns(list(self._used[memory.name]), memory.total, length)[0], figures)


def error_chart(errors: Mapping[str, float], width: int, height: int, console: Console) -> Text:
    """Draw a column for each layer's error. Those of usual layers are half as tall as the chart."""
    if not errors:
        return plain("A bar appears as each layer is finished.", FAINT)
    words = judged_errors(errors)
    rows = min(max(height - len(words.wrap(console, max(width, 1))), 1), _TALLEST_CHART)
    top = max(*errors.values(), _STANDS_OUT * median(errors.values()))
    return lines([*columns(list(errors.values()), top, width, rows), words])


def judged_errors(errors: Mapping[str, float]) -> Text:
    """Say whether rounding changed any layer much more than the others, which is all that these figures can tell."""
    worst, usual = max(errors, key=errors.__getitem__), median(errors.values())
    if errors[worst] <= _STANDS_OUT * usual:
        return joined(f"About {usual:.1%} each. ", ("None stands out, which is good.", GOOD))
    return joined(f"About {usual:.1%} each, but ", (f"{errors[worst]:.1%} in {worst.partition(' of ')[0]}.", WARY))
