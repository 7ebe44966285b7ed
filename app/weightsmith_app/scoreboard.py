"""Draws the results of a comparison of formats, as a table and as a plot of KL divergence against size."""

from __future__ import annotations

from collections.abc import Sequence
from math import log10
from string import ascii_uppercase

from rich.text import Text

from weightsmith import frontend
from weightsmith.wording import size

from .drawing import ACCENT, BAD, FAINT, Words, joined, lines, plain, verdict

HEADING = ("", "Format", "Weights", "Per GPU", "", "KL", "Perplexity", "Top-1")
RIGHT = (2, 3, 5, 6, 7)
_LEAST_KL = 1e-4  # an unquantized format has a KL of 0, which a log scale cannot show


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


def scored_on(rows: Sequence[frontend.Measured]) -> str:
    quality = rows[0].quality
    text = f"{quality.tokens:,} tokens of {quality.text}"
    if quality.source_perplexity is None:
        return f"This model predicts no tokens, so on {text} KL and top-1 compare what it would rank first."
    return f"On {text}, the source's perplexity is {quality.source_perplexity:.2f}."


def plot(rows: Sequence[frontend.Measured], width: int, height: int, marked: int | None = None) -> Text:
    """Plot KL divergence (on a log scale) against size. Letters that fall on one spot are drawn side by side."""
    sizes, losses = [row.weight_bytes for row in rows], [log10(max(row.quality.kl, _LEAST_KL)) for row in rows]
    grid = [[Text(" ") for _ in range(width + len(rows))] for _ in range(height)]
    for index, (amount, loss) in enumerate(zip(sizes, losses, strict=True)):
        line, column = grid[height - 1 - _place(loss, losses, height)], _place(amount, sizes, width)
        while line[column].plain != " ":
            column += 1
        style = f"bold {ACCENT} reverse" if index == marked else f"bold {ACCENT}"
        line[column] = plain(ascii_uppercase[index], style)
    labels = {height - 1: f"{10 ** min(losses):.4f}"}
    if len(set(losses)) > 1:
        labels[0] = f"{10 ** max(losses):.4f}"
    body = [joined((f"{labels.get(n, ''):>7} │", FAINT), " ", *line) for n, line in enumerate(grid)]
    for line_of_text in body:
        line_of_text.rstrip()
    ends = size(min(sizes)), size(max(sizes)) if len(set(sizes)) > 1 else ""
    axis = f"{'KL':>7} └ {ends[0]} {'─' * (width - len(''.join(ends)) - 2)} {ends[1]}"
    return lines([*body, plain(axis, FAINT)])


def _place(value: float, values: Sequence[float], cells: int) -> int:
    span = max(values) - min(values)
    return round((value - min(values)) / span * (cells - 1)) if span else 0
