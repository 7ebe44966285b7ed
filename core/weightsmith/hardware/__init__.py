"""Describes this machine's GPUs and memory, and the GPUs that a checkpoint may be served on."""

from .cards import FIRST_BLACKWELL, GIB, Card, capability_of, card_named, known_cards
from .driver import gpus, visible_gpus
from .memory import Memory, host_memory
from .simulated import SimulatedGpus, simulated_gpus

__all__ = [
    "FIRST_BLACKWELL",
    "GIB",
    "Card",
    "Memory",
    "SimulatedGpus",
    "capability_of",
    "card_named",
    "gpus",
    "host_memory",
    "known_cards",
    "simulated_gpus",
    "visible_gpus",
]
