"""What a family declares, and the typed view of config.json that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..architecture import Architecture
from ..errors import Refused
from ..recipe import RuntimeName


@dataclass(frozen=True)
class Config:
    """A family passes each default that transformers' config class would fill in, since planning cannot import it."""

    values: Mapping[str, Any]

    def _typed(self, key: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        value = self.values.get(key)
        if value is None:
            return default
        if type(value) not in kinds or (int in kinds and not value > 0):
            raise Refused(f"config.json has {key} = {value!r}.", f"It must be {expected}.")
        return value

    def count(self, key: str, default: int) -> int:
        return int(self._typed(key, default, (int,), "a whole number above zero"))

    def number(self, key: str, default: float) -> float:
        return float(self._typed(key, default, (int, float), "a number above zero"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._typed(key, default, (bool,), "true or false"))

    def text(self, key: str, default: str) -> str:
        return str(self._typed(key, default, (str,), "a name"))

    def section(self, key: str) -> dict[str, Any]:
        return dict(self._typed(key, {}, (dict,), "an object"))


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    model_type: str
    classes: tuple[str, ...]
    describe: Callable[[Config], Architecture]
    runtimes: frozenset[RuntimeName]  # those that have this architecture
    optional_prefix: str  # checkpoints saved from the base model lack it
    dropped: Mapping[str, str]  # the ending of a tensor's name, and why it is left out
