"""What the source and the result have answered to one prompt."""

from dataclasses import asdict, dataclass
from os.path import commonprefix
from typing import Any

DEFAULT_ANSWER_TOKENS = 128


@dataclass(frozen=True)
class Answers:
    """Both answers as far as they are written. Each text is whole, and not only what is new."""

    prompt: str
    source: str = ""
    result: str = ""
    is_finished: bool = False
    was_cut: bool = False  # an answer reached the limit on tokens before its end

    @property
    def first_difference(self) -> int | None:
        """The index of the first character in which the answers differ, or None while they agree."""
        shared = len(commonprefix([self.source, self.result]))  # noqa: RUF071 - these are no paths
        lengths = len(self.source), len(self.result)
        return shared if shared < (max(lengths) if self.is_finished else min(lengths)) else None

    def as_json(self) -> dict[str, Any]:
        values = asdict(self) | {"first_difference": self.first_difference}
        del values["is_finished"]
        return values
