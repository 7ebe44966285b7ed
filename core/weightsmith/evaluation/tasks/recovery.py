"""Computes how much of the source's score a checkpoint keeps, with a standard error from the paired questions."""

import random
from collections.abc import Callable, Sequence
from math import isfinite, sqrt
from statistics import fmean, stdev
from typing import Any

from ...report import Score

_RESAMPLES = 200

Aggregate = Callable[[list[Any]], float]


def score_of(
    source: float, result: float, pairs: Sequence[tuple[Any, Any]], aggregate: Aggregate | None, *, rises: bool
) -> Score:
    """`pairs` are both models' values for each question, and `aggregate` makes a score of them; None is their mean.

    `rises` says that a higher score is better. Otherwise the ratio is turned over, so that under 100 is always worse.
    """
    above, below = (result, source) if rises else (source, result)
    if not (below > 0 and above >= 0 and isfinite(above / below)):
        return Score(source=source, result=result)
    error, ordered = None, [pair[::-1] if rises else pair for pair in pairs]
    if len(pairs) > 1:
        error = _bootstrapped(ordered, aggregate) if aggregate else _of_means(ordered)
    return Score(source=source, result=result, recovery=100 * above / below, recovery_error=error and 100 * error)


def _of_means(pairs: Sequence[tuple[Any, Any]]) -> float:
    """The standard error of a ratio of two means, by the delta method."""
    above, below = (fmean(values) for values in zip(*pairs, strict=True))
    return stdev(float(a) - above / below * float(b) for a, b in pairs) / sqrt(len(pairs)) / below


def _bootstrapped(pairs: Sequence[tuple[Any, Any]], aggregate: Aggregate) -> float | None:
    draw, ratios = random.Random(0), []
    for _ in range(_RESAMPLES):
        above, below = (aggregate(list(values)) for values in zip(*draw.choices(pairs, k=len(pairs)), strict=True))
        ratios += [float(above / below)] if below and isfinite(above / below) else []
    return stdev(ratios) if len(ratios) > 1 else None
