"""What the steps of planning have to tell the user."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import Problem


@dataclass(frozen=True)
class Messages:
    """Problems, which refuse a job, with warnings and notes, which do not. `+` joins those of several steps."""

    problems: tuple[Problem, ...] = ()
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, problems: Iterable[Problem] = (), warnings: Iterable[str] = (), notes: Iterable[str] = ()
    ) -> "Messages":
        return cls(tuple(problems), tuple(warnings), tuple(notes))

    @classmethod
    def problem(cls, cause: str, fix: str) -> "Messages":
        return cls(problems=(Problem(cause, fix),))

    @classmethod
    def warning(cls, text: str) -> "Messages":
        return cls(warnings=(text,))

    @classmethod
    def note(cls, text: str) -> "Messages":
        return cls(notes=(text,))

    def __add__(self, other: "Messages") -> "Messages":
        return Messages(self.problems + other.problems, self.warnings + other.warnings, self.notes + other.notes)
