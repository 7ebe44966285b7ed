"""The errors that weightsmith raises. Each says what happened and what to do about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

from .wording import one_line, without_secrets


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong: its cause, and how to fix it.

    The texts may quote untrusted files, so they are made safe to print in a terminal or a log.
    """

    cause: str
    fix: str

    def __post_init__(self) -> None:
        for part in ("cause", "fix"):
            object.__setattr__(self, part, one_line(without_secrets(getattr(self, part))))

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}"


class WeightsmithError(Exception):
    def __init__(self, cause: str, fix: str, *more: Problem) -> None:
        self.problems = (Problem(cause, fix), *more)
        super().__init__("\n".join(map(str, self.problems)))


class Refused(WeightsmithError):
    """The job cannot work, and was stopped before any long work began."""

    @classmethod
    def because(cls, problems: Iterable[Problem]) -> "Refused":
        first, *more = problems
        return cls(first.cause, first.fix, *more)


class Failed(WeightsmithError):
    """The job went wrong while it ran."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    return next(iter(get_close_matches(word[:200], list(choices), n=1, cutoff=cutoff)), None)


def first_line(error: BaseException) -> str:
    """The first line of a library's exception, short enough to quote in a message."""
    first, *others = str(error).strip().splitlines() or [type(error).__name__]
    is_heading = first.endswith(":") and others
    return (f"{first} {others[0].strip()}" if is_heading else first).rstrip(".:")
