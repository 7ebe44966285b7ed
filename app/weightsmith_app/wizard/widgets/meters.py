"""The charts of a running job: its stages, its memory over time, and the quantization error of each layer."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from math import ceil

from rich.text import Text

from weightsmith.hardware import GIB, Memory

from ...drawing import ACCENT, BAD, FAINT, GOOD, WARY, Words, bar, columns, joined, lines, plain, table_rows
from ...tracker import Tracker

_LONGEST_HISTORY, _MOST_IN_ONE_COLUMN, _TALLEST_CHART = 240, 4, 4


def stage_rows(tracker: Tracker, expected: Sequence[str], width: int, *, is_running: bool) -> Text:
    rows: list[Sequence[Words]] = []
    states, length = {str(name): state for name, state in tracker.stages.items()}, max(width - 60, 16)
    for name in dict.fromkeys([*(name for name in states if name not in expected[1:]), *expected]):
        if (state := states.get(name)) is None:
            rows.append([plain(word, FAINT) for word in ("", name.capitalize(), "·" * length, "", "")])
            continue
        mark = plain("done", GOOD) if state.is_done else plain("now" if is_running else "", f"bold {ACCENT}")
        filled = bar(state.fraction, length, GOOD if state.is_done else ACCENT)
        rows.append(
            (
                mark,
                state.title,
                filled,
                f"{state.fraction:.0%}",
                state.status.removeprefix("done ") if is_running or state.is_done else state.last.detail,
            )
        )
        if (batch := tracker.batch) and name != "download" and is_running and not state.is_done:
            status = f"batch {batch.done} of {batch.total}, {batch.tokens_per_second:,.0f} tokens/s"
            rows.append(("", plain("  layer", FAINT), bar(batch.done / batch.total, length, "blue"), "", status))
    return lines(table_rows(rows, right=[3]))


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
            figures += "" if is_brief else f" GiB, peak {self._peaks[memory.name] / GIB:5.1f}"
            now = joined(bar(share, 6 if is_brief else 10, style), " ")
            length = max(width - len(label) - len(now) - len(figures) - 1, 4)
            yield joined(label, now, columns(list(self._used[memory.name]), memory.total, length)[0], figures)


def error_chart(errors: Mapping[str, float], width: int, height: int) -> Text:
    """Draw a column for each layer's error, on a scale from zero to the worst."""
    if not errors:
        return plain("It appears as each is finished.", FAINT)
    worst, rows = max(errors, key=errors.__getitem__), min(max(height - 2, 1), _TALLEST_CHART)
    latest = list(errors)[::-1][: max(height - rows - 1, 1)]
    named = [("worst", worst), *(("" if index else "latest", name) for index, name in enumerate(latest))]
    figures = [(plain(label, FAINT), f"{errors[name]:.2%}", layer_name(name)) for label, name in named]
    return lines([*columns(list(errors.values()), errors[worst], width, rows), *table_rows(figures, right=[1])])


def worst_layers(errors: Mapping[str, float], count: int, width: int) -> Text:
    """Draw a bar for each of the layers with the most error, and one for the median to judge them by."""
    ranked = [(layer_name(name), error) for name, error in sorted(errors.items(), key=lambda item: -item[1])]
    shown = ranked if len(ranked) <= count else [*ranked[: count - 1], ("median", ranked[len(ranked) // 2][1])]
    length, top = max(width - max(len(name) for name, _ in shown) - 11, 4), ranked[0][1] or 1
    return lines(table_rows([(name, bar(e / top, length, ACCENT), f"{e:.2%}") for name, e in shown], right=[2]))


def layer_name(name: str) -> str:
    return name.partition(" of ")[0]
