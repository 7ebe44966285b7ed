"""Draws measured formats as a table, and plots the loss of formats against their size."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import log10
from string import ascii_uppercase
from typing import NamedTuple

from rich.text import Text

from weightsmith import Quality, frontend
from weightsmith.wording import size

from .drawing import ACCENT, BAD, FAINT, Words, joined, lines, plain, verdict

HEADING = ("", "Format", "Weights", "Per GPU", "", "KL", "Perplexity", "Top-1")
RIGHT = (2, 3, 5, 6, 7)
_LEAST_KL = 1e-4


class Point(NamedTuple):
    """One format in a plot."""

    size: int
    kl: float
    label: str  # for the axis of loss


def cells_of(rows: Sequence[frontend.Measured]) -> list[list[Words]]:
    """Return a table row for each format, starting with the letter that marks it in the plot."""
    return [
        [
            *(plain(letter, f"bold {ACCENT}"), row.format, size(row.weight_bytes)),
            *(size(row.memory_per_gpu), verdict(row.fit)),
            plain(f"{row.quality.kl:.4f}", BAD if row.quality.warning else ""),
            *(f"{row.quality.perplexity:.2f}" if row.quality.perplexity else "-", f"{row.quality.top1:.1%}"),
        ]
        for letter, row in zip(ascii_uppercase, rows, strict=False)
    ]


def scored_text(quality: Quality) -> str:
    return f"{quality.tokens:,} tokens of {'the built-in test text' if quality.text == 'builtin' else quality.text}"


def scored_on(rows: Sequence[frontend.Measured]) -> str:
    quality = rows[0].quality
    text = scored_text(quality)
    if quality.source_perplexity is None:
        return f"This model predicts no tokens, so on {text} KL and top-1 compare what it would rank first."
    return f"On {text}, the source's perplexity is {quality.source_perplexity:.2f}."


def plot(rows: Sequence[frontend.Measured], width: int, height: int, marked: int | None = None) -> Text:
    points = [Point(row.weight_bytes, row.quality.kl, f"KL {row.quality.kl:.4f}") for row in rows]
    return loss_plot(points, width + 12, height, marked)


def loss_plot(points: Sequence[Point], width: int, height: int, marked: int | None = None) -> Text:
    """Plot KL divergence (on a log scale) against size, in `width` columns and `height` + 2 lines.

    The points are lettered in their order. Letters that fall on one spot are drawn side by side.
    """
    # An unquantized format has a KL of 0, which a log scale cannot show.
    floor = max(min((point.kl for point in points if point.kl > 0), default=0) / 2, _LEAST_KL)
    sizes, losses = [point.size for point in points], [log10(max(point.kl, floor)) for point in points]
    margin = max(len(point.label) for point in points)
    room, labels = width - margin - 1, dict[int, str]()
    grid: list[dict[int, Text]] = [{} for _ in range(height)]
    levels = _levels(losses, [point.label for point in points], height)
    for index, point in enumerate(points):
        line, wanted = height - 1 - levels[index], _place(point.size, sizes, room)
        column = min((n for n in range(room) if n not in grid[line]), key=lambda n: abs(n - wanted - 0.1))
        style = f"bold {ACCENT} reverse" if index == marked else f"bold {ACCENT}"
        grid[line][column] = plain(ascii_uppercase[index], style)
        labels.setdefault(line, point.label)
    body = [
        joined((f"{labels.get(n, ''):>{margin}}│", FAINT), *(row.get(x, " ") for x in range(max(row, default=-1) + 1)))
        for n, row in enumerate(grid)
    ]
    least, most = size(min(sizes)), size(max(sizes)) if len(set(sizes)) > 1 else ""
    ends = f"{least} {most:>{room - len(least) - 1}}".rjust(width).rstrip()
    return lines([*body, plain(f"{'':{margin}}└{'─' * room}", FAINT), plain(ends, FAINT)])


def _levels(losses: Sequence[float], labels: Sequence[str], height: int) -> list[int]:
    """Each point's line, from the bottom. Where there is room, none shares a line with a point of another label."""
    levels, order = (
        [_place(loss, losses, height) for loss in losses],
        sorted(range(len(losses)), key=losses.__getitem__),
    )
    steps = [(low, high, int(labels[low] != labels[high])) for low, high in pairwise(order)]
    if sum(step for *_, step in steps) < height:
        for low, high, step in steps:
            levels[high] = max(levels[high], levels[low] + step)
        levels[order[-1]] = min(levels[order[-1]], height - 1)
        for low, high, step in reversed(steps):
            levels[low] = min(levels[low], levels[high] - step)
    return levels


def _place(value: float, values: Sequence[float], cells: int) -> int:
    span = max(values) - min(values)
    return round((value - min(values)) / span * (cells - 1)) if span else 0
