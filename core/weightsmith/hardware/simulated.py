"""Simulated GPUs, with which the wizard can be tried on a machine that has none.

They are apart from `visible_gpus`, which is all that plans and jobs look at, so no job can try to run on one.
"""

import re
from typing import NamedTuple

from ..errors import Refused
from .cards import card_named

_MOST = 64


class SimulatedGpus(NamedTuple):
    number: int
    kind: str  # a name for a recipe's `gpu`


def simulated_gpus(text: str) -> SimulatedGpus:
    """Reads a description such as `8xH100`, `2 x sm89 24GB` or `L4`."""
    number, name = found.groups() if (found := re.fullmatch(r"\s*(\d{1,4}) ?[xX](.+)", text)) else ("1", text)
    card = card_named(name.strip())
    if not (1 <= int(number) <= _MOST and card.memory and card.capability):
        fix = f"Give a count of up to {_MOST} and a GPU's name, as in 8xH100 or '2x sm89 24GB'."
        raise Refused(f"The GPUs '{text}' cannot be simulated.", fix)
    return SimulatedGpus(int(number), card.name)
