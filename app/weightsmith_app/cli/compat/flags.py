"""Describes a replaced script's flags as data, and parses them with argparse, as the script does."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from weightsmith import Refused
from weightsmith.frontend import nearest

SWITCH: dict[str, Any] = {"action": "store_true"}
NUMBER: dict[str, Any] = {"type": int, "metavar": "N"}
FRACTION: dict[str, Any] = {"type": float, "metavar": "X"}


def one_of(choices: str) -> dict[str, Any]:
    return {"type": str.lower, "choices": choices.split()}


@dataclass(frozen=True)
class Flag:
    """One flag of a replaced script."""

    names: str  # separated by spaces; the first is the one that the code asks for
    becomes: str = ""  # the weightsmith option that replaces it; empty if it never has an effect
    parsing: dict[str, Any] = field(default_factory=dict)
    idle: str = ""  # why it has no effect, when it has none

    @property
    def key(self) -> str:
        return self.names.split()[0].removeprefix("--")

    @property
    def spellings(self) -> list[str]:
        """List the flag's names with both `_` and `-` between words, since upstream's scripts differ in that."""
        words = (name.removeprefix("--") for name in self.names.split() if name.startswith("--"))
        others = (f"--{word.replace(*joints)}" for word in words for joints in ("-_", "_-"))
        return list(dict.fromkeys((*self.names.split(), *others)))

    @property
    def meaning(self) -> str:
        return self.becomes or f"No effect: {self.idle}"


def without_effect(why: str, parsing: dict[str, Any], names: str) -> Iterator[Flag]:
    return (Flag(name, parsing=parsing, idle=why) for name in names.split())


class Given:
    """The flags that were typed. It records which were read, so that each of the others gets a warning."""

    def __init__(self, script: str, flags: Iterable[Flag], words: Sequence[str]) -> None:
        self._flags = {flag.key: flag for flag in flags}
        parser = _Parser(f"weightsmith compat {script}", argument_default=argparse.SUPPRESS, allow_abbrev=False)
        for key, flag in self._flags.items():
            parser.add_argument(*flag.spellings, dest=key, help=flag.meaning.replace("`", ""), **flag.parsing)
        parsed, unknown = parser.parse_known_args([self._spelt_out(word) for word in words])
        if unknown:
            close = nearest(unknown[0].partition("=")[0], (flag.spellings[0] for flag in self._flags.values()))
            parser.error(f"unknown argument '{unknown[0]}'", f"Did you mean {close}?" if close else "")
        self._values, self._taken = vars(parsed), set[str]()

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def take(self, key: str, default: Any = None) -> Any:
        self._taken.add(key)
        return self._values.get(key, default)

    def idle(self) -> Iterator[str]:
        """Yield a warning for each flag that was typed but never read."""
        for key in (key for key in self._values if key not in self._taken):
            yield f"--{key} has no effect: {self._flags[key].idle or 'the other flags leave nothing for it to do'}."

    def _spelt_out(self, word: str) -> str:
        """Expand an abbreviated flag. argparse would find it ambiguous between the flag's own two spellings."""
        start, equals, value = word.partition("=")
        matches = [flag for flag in self._flags.values() if any(name.startswith(start) for name in flag.spellings)]
        is_short_form = start.startswith("--") and len(matches) == 1 and start not in matches[0].spellings
        return matches[0].spellings[0] + equals + value if is_short_form else word


class _Parser(argparse.ArgumentParser):
    def error(self, message: str, fix: str = "") -> NoReturn:
        raise Refused(f"{message[0].upper()}{message[1:]}.", fix or f"See '{self.prog} --help'.")
