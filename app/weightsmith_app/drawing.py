"""Text bars, charts and tables for the command line and the wizard. All of them can be read without colour."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.text import Text

from weightsmith.wording import printable

Words = str | Text
ACCENT, GOOD, WARY, BAD, FAINT = "cyan", "green", "yellow", "red", "dim"
VERDICT_STYLES = {"fits": GOOD, "tight": WARY, "too big": BAD}
_HEIGHTS = "▁▂▃▄▅▆▇█"


def plain(words: Words, style: str = "") -> Text:
    """Return the words as literal text, so that no path, config or Hub reply can inject markup or terminal escapes."""
    return words if isinstance(words, Text) else Text.assemble((printable(words), style))


def joined(*parts: Words | tuple[str, str]) -> Text:
    """Concatenate the parts, each of which is a text or a (text, style) pair."""
    return Text().join(plain(*part) if isinstance(part, tuple) else plain(part) for part in parts)


def lines(rows: Iterable[Words]) -> Text:
    return Text("\n").join(map(plain, rows))


def verdict(word: str | None) -> Text:
    return plain(word, VERDICT_STYLES[word]) if word else Text()


def bar(fraction: float, width: int, style: str = GOOD) -> Text:
    filled = max(min(round(fraction * width), width), 1 if fraction > 0 else 0)
    return Text.assemble(("■" * filled, style), ("·" * (width - filled), FAINT))


def columns(values: Sequence[float], top: float, width: int, height: int = 1, style: str = ACCENT) -> list[Text]:
    """Draw the latest values as upright bars, on a fixed scale from zero to `top`."""
    steps = len(_HEIGHTS)
    levels = [max(1, round(min(value / top, 1) * steps * height)) if top else 1 for value in values[-width:]]
    rows = []
    for floor in range(steps * (height - 1), -1, -steps):
        marks = "".join(_HEIGHTS[min(level - floor, steps) - 1] if level > floor else " " for level in levels)
        rows.append(Text.assemble((marks, style), ((" " if floor else "·") * (width - len(marks)), FAINT)))
    return rows


def table_rows(rows: Sequence[Sequence[Words]], right: Iterable[int] = (), gap: int = 2) -> list[Text]:
    """Align cells in columns. A row's last cell does not widen its column, unless that column is in `right`."""
    cells, right, widths = [[plain(cell) for cell in row] for row in rows], set(right), dict[int, int]()
    most = max(map(len, cells), default=0)

    def runs_on(row: list[Text], index: int) -> bool:
        return index == len(row) - 1 and not (index in right and len(row) == most)

    for row in cells:
        for index, cell in enumerate(row):
            widths[index] = max(widths.get(index, 0), 0 if runs_on(row, index) else cell.cell_len)

    def padded(row: list[Text], index: int) -> Text:
        room = Text(" " * (0 if runs_on(row, index) else widths[index] - row[index].cell_len))
        return room + row[index] if index in right else Text() + row[index] + room

    return [Text(" " * gap).join(padded(row, index) for index in range(len(row))) for row in cells]


def short_path(name: str | Path) -> str:
    """Abbreviate a path that lies under the current folder or the home folder."""
    path = Path(name)
    for start, mark in ((Path.cwd(), "."), (Path.home(), "~")):
        if path.is_absolute() and path.is_relative_to(start) and start.parent != start:
            return f"{mark}/{path.relative_to(start)}"
    return str(name)


def counted(number: int) -> str:
    """Abbreviate a count, as in 8.0B or 135M."""
    for limit, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k")):
        if number >= limit:
            return f"{number / limit:.{1 if number < 10 * limit else 0}f}{letter}"
    return str(number)


def plural(count: int, word: str) -> str:
    return f"{count:,} {word}{'' if count == 1 else 's'}"


def roughly(seconds: float) -> str:
    if seconds < 115:
        return f"about {max(round(seconds / 10), 1) * 10} seconds"
    if seconds < 90 * 60:
        return f"about {plural(round(seconds / 60), 'minute')}"
    return f"about {round(seconds / 3600)} hours" if seconds < 48 * 3600 else f"about {round(seconds / 86400)} days"
