"""Formats that were measured side by side, as a table and as a plot."""

from collections.abc import Sequence
from math import log10
from string import ascii_uppercase
from typing import TYPE_CHECKING

from rich.text import Text

from weightsmith.wording import size

from .drawing import ACCENT, BAD, FAINT, Words, joined, lines, plain, verdict

if TYPE_CHECKING:
    from weightsmith.planning.measured import Measured

HEADING = ("", "Format", "Weights", "Per GPU", "", "KL", "Perplexity", "Top-1")
RIGHT = (2, 3, 5, 6, 7)
_LEAST_KL = 1e-4  # floats lose nothing, and a logarithm has no place for that


def cells_of(rows: Sequence["Measured"]) -> list[list[Words]]:
    """Each starts with the letter that stands for it in the plot."""
    return [
        [
            *(plain(letter, f"bold {ACCENT}"), row.format, size(row.weight_bytes)),
            *(size(row.memory_per_gpu), verdict(row.fit)),
            plain(f"{row.quality.kl:.4f}", BAD if row.quality.warning else ""),
            *(f"{row.quality.perplexity:.2f}", f"{row.quality.top1:.1%}"),
        ]
        for letter, row in zip(ascii_uppercase, rows, strict=False)
    ]


def scored_on(rows: Sequence["Measured"]) -> str:
    quality = rows[0].quality
    text = f"{quality.tokens:,} tokens of {quality.text}"
    return f"On {text}, the source's perplexity is {quality.source_perplexity:.2f}."


def plot(rows: Sequence["Measured"], width: int, height: int, marked: int | None = None) -> Text:
    """Loss against size. Letters that fall on one spot stand side by side."""
    sizes, losses = [row.weight_bytes for row in rows], [log10(max(row.quality.kl, _LEAST_KL)) for row in rows]
    grid = [[Text(" ") for _ in range(width + len(rows))] for _ in range(height)]
    for index, (amount, loss) in enumerate(zip(sizes, losses, strict=True)):
        line, column = grid[height - 1 - _place(loss, losses, height)], _place(amount, sizes, width)
        while line[column].plain != " ":
            column += 1
        line[column] = plain(ascii_uppercase[index], f"bold {ACCENT}" + " reverse" * (index == marked))
    labels = {height - 1: f"{10 ** min(losses):.4f}"} | (
        {0: f"{10 ** max(losses):.4f}"} if len(set(losses)) > 1 else {}
    )
    body = [joined((f"{labels.get(n, ''):>7} │", FAINT), " ", *line) for n, line in enumerate(grid)]
    for line_of_text in body:
        line_of_text.rstrip()
    ends = size(min(sizes)), size(max(sizes)) if len(set(sizes)) > 1 else ""
    axis = f"{'KL':>7} └ {ends[0]} {'─' * (width - len(''.join(ends)) - 2)} {ends[1]}"
    return lines([*body, plain(axis, FAINT)])


def _place(value: float, values: Sequence[float], cells: int) -> int:
    span = max(values) - min(values)
    return round((value - min(values)) / span * (cells - 1)) if span else 0
