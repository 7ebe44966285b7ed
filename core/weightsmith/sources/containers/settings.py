"""A container's settings, from YAML, JSON or a Python literal. They become plain values: a tag is never acted on."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import yaml

from ... import limits
from ...errors import Refused, first_line
from ...models.family import Config
from .place import Place

LARGEST_SETTINGS, MOST_VALUES = 2**21, 500_000  # an alias counts as all that it repeats
_WORDS = {"": None, "~": None, "null": None, "none": None, "true": True, "false": False}
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
_REFERENCE = re.compile(r"\$\{(?:model)?\.?(\w+)\}")  # OmegaConf's way to repeat another setting


@dataclass(frozen=True)
class Settings(Config):
    """A config whose errors name the file that it came from."""

    origin: str

    def _typed(self, keys: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        try:
            return super()._typed(keys, default, kinds, expected)
        except Refused as error:
            problem = error.problems[0]
            raise Refused(problem.cause.replace("config.json", self.origin, 1), problem.fix) from None

    def needed(self, key: str) -> int:
        if not self.has(key):
            raise Refused(f"{self.origin} has no {key}.", "Give the checkpoint of a GPT-style language model.")
        return self.count(key, 0)

    def part(self, key: str) -> "Settings":
        return Settings(self.section(key), self.origin)

    def require(self, family: str, **needed: Any) -> None:
        for key, value in needed.items():
            if self.has(key) and self.values[key] != value:
                raise self.unsupported(key, f"{family} is read only with {json.dumps(value)}")

    def unsupported(self, key: str, why: str) -> Refused:
        cause = f"{self.origin} has {key} = {self.values.get(key)!r}, and {why}."
        return Refused(cause, "Export the model to the Hugging Face layout with its own tools, and convert that.")


def read_settings(place: Place, file: str) -> Settings:
    content, name = place.read(file, LARGEST_SETTINGS), place.name(file)
    try:
        text = content.decode(json.detect_encoding(content))
        if text.lstrip().startswith("{"):  # YAML takes JSON and Python's dicts, but for their tabs
            text = text.replace("\t", " ")
        values = _plain(yaml.parse(text, Loader=yaml.SafeLoader))
    except (yaml.YAMLError, ValueError) as error:
        why = getattr(error, "problem", None) or first_line(error)
        raise Refused(f"{name} cannot be read: {why}.", "Correct it, or get the file again.") from error
    return settings_from(values, name)


def settings_from(values: object, origin: str) -> Settings:
    if not isinstance(values, dict):
        raise Refused(f"{origin} does not hold settings.", "Correct it, or get the file again.")
    references = {key: _REFERENCE.fullmatch(value) for key, value in values.items() if isinstance(value, str)}
    repeated = {key: values[found[1]] for key, found in references.items() if found and found[1] in values}
    return Settings(values | repeated, origin)


def _plain(events: Iterable[yaml.Event]) -> Any:
    anchored: dict[str, tuple[Any, int, int]] = {}  # a value, how many it stands for, and how deep they go
    unfinished: list[tuple[Any, list[tuple[Any, int, int]]]] = [(None, [])]
    total = 0
    found: tuple[Any, int, int] | None
    for event in events:
        start: Any = event
        if isinstance(event, yaml.CollectionStartEvent):
            unfinished.append((event, []))
            found = None
        elif isinstance(event, yaml.CollectionEndEvent):
            start, parts = unfinished.pop()
            values, counts, depths = zip(*parts, strict=True) if parts else ((), (), ())
            is_list = isinstance(start, yaml.SequenceStartEvent)
            value = list(values) if is_list else dict(zip(map(str, values[::2]), values[1::2], strict=True))
            found = value, 1 + sum(counts), 1 + max(depths, default=0)
        elif isinstance(event, yaml.ScalarEvent):
            found = event.value if event.style else _scalar(event.value), 1 + len(event.value) // 64, 0
        elif isinstance(event, yaml.AliasEvent):
            if (found := anchored.get(event.anchor or "")) is None:
                raise ValueError("an alias names nothing that is complete")
            total += found[1]
        else:
            continue
        if (total := total + 1) > MOST_VALUES:
            raise ValueError(f"it stands for more than the limit of {MOST_VALUES:,} values")
        if len(unfinished) + (found[2] if found else 0) > limits.NESTING:
            raise ValueError(f"it is nested deeper than the limit of {limits.NESTING}")
        if found:
            anchored[start.anchor] = found
            unfinished[-1][1].append(found)
    return next((value for value, _, _ in unfinished[0][1]), None)


def _scalar(word: str) -> Any:
    """Converts a YAML scalar to a value. YAML's own rules would leave 1e-05 and Python's None as text."""
    if _NUMBER.fullmatch(word):
        with suppress(ValueError):
            return int(word)
        return float(word)
    return _WORDS.get(word.lower(), word)
