"""The GPUs that a checkpoint may be served on, by the names that people and drivers give them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, with_config

from .tables import STRICT, table

GIB = 2**30
FIRST_BLACKWELL = 100  # the least compute capability that multiplies 4-bit floats
_CAPABILITY = re.compile(r"\bsm[_ -]?(\d{1,2})\.?(\d)[af]?\b|^(\d{1,2})\.?(\d)[af]?$")
_MEMORY = re.compile(r"(?<![a-z\d.])(\d{1,4}(?:\.\d+)?) ?gi?b\b")
# A generation's name tells the kernels, but not the memory.
_GENERATION_WORDS = {"turing", "ampere", "ada", "hopper"}


@with_config(STRICT)
@dataclass(frozen=True)
class Card:
    name: str
    capability: int | None = None  # times ten
    gib: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    shared: bool = False  # with the host
    words: tuple[str, ...] = ()
    source: str = "unverified"

    @property
    def memory(self) -> int | None:
        return round(self.gib * GIB) if self.gib else None


def known_cards() -> dict[str, Card]:
    return table(Path(__file__).with_name("gpus.toml"), "gpus", Card)


def card_named(gpu: str) -> Card:
    """Finds the card for a name such as `H100`, `NVIDIA A100-SXM4-40GB`, `sm90`, `9.0` or `sm89 24GB`.

    Any field that the name does not determine is None.
    """
    text = gpu.lower().strip()
    said, card = _words(text), Card(gpu)
    whole = [known for known in known_cards().values() if _words(known.name) <= said]
    by_word = [known for known in known_cards().values() if said.intersection(known.words)]
    if whole:
        card = max(whole, key=lambda known: len(_words(known.name)))
    elif by_word:
        is_generation = said.intersection(by_word[0].words) <= _GENERATION_WORDS
        card = Card(gpu, by_word[0].capability) if is_generation else by_word[0]
    if number := _CAPABILITY.search(text):
        card = replace(card, capability=int("".join(filter(None, number.groups()))))
    stated = float(found[1]) if (found := _MEMORY.search(text)) else 0
    # Close to the table's, it is only the nominal size of the same card.
    is_news = stated and not (card.gib and card.gib <= stated <= 1.08 * card.gib)
    return replace(card, name=gpu, gib=stated) if is_news else card


def capability_of(gpu: str | None) -> int | None:
    return card_named(gpu).capability if gpu else None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", re.sub(r"rtx|(?<=pro)[ _-]|(?<=\d) (?=gb\b)", "", name.lower())))
