"""Packs all that passes between two layers into one tensor [batch, positions, width], and unpacks it again.

Some models pass on several hidden states, the indices of sparse attention, shared keys and values, or an input for each
layer. Packed, these are batched, offloaded and saved for resuming just as plain hidden states are.
"""

import copy
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..architecture import Slot
from .meta_model import Arguments

Values = dict[tuple[Any, ...], Tensor]  # by a slot's origin and name
HIDDEN = ("hidden",)


def key_of(slot: Slot) -> tuple[Any, ...]:
    return (slot.origin, *slot.name)


def pack(slots: Sequence[Slot], values: Values) -> Tensor:
    """Joins the slots' tensors in float32, which holds indices and token ids exactly."""
    parts = (values[key_of(slot)].movedim(slot.axes, (0, 1)) for slot in slots)
    return torch.cat([part.reshape(*part.shape[:2], -1).float() for part in parts], dim=-1)


def unpack(slots: Sequence[Slot], packed: Tensor) -> Values:
    widths = [prod(slot.shape) for slot in slots]
    rest = packed.shape[-1] - sum(width for width in widths if width > 0)
    values: Values = {}
    for slot, part in zip(slots, packed.split([width if width > 0 else rest for width in widths], -1), strict=True):
        shaped = part.reshape(*packed.shape[:2], *slot.shape).movedim((0, 1), slot.axes)
        values[key_of(slot)] = shaped.to(getattr(torch, slot.dtype), copy=True).contiguous()
    return values


def with_values(arguments: Arguments, values: Values, layer: int) -> Arguments:
    """A layer's arguments, with the values that were handed to it in their places."""
    given = {name: copy.copy(value) if is_store(value) else value for name, value in arguments.items()}
    shared: dict[tuple[str, Any], dict[int | None, Tensor]] = {}
    for (origin, *name), value in values.items():
        if origin == "output" or (origin == "tokens" and name[1] == layer):
            given[name[0]] = value
        elif origin == "shared":
            shared.setdefault((name[0], name[1]), {})[name[2]] = value
    for (argument, key), parts in shared.items():
        given[argument][key] = parts[None] if None in parts else tuple(parts.values())
    return given


def values_after(values: Values, given: Arguments, output: Any, slots: Sequence[Slot]) -> Values:
    """What a layer has been handed and has given, of which `slots` go on to the next."""
    results = [output] if isinstance(output, Tensor) else output
    after = values | {HIDDEN: results[0]} | shared_values(given)
    return after | {key_of(slot): results[slot.name[1]] for slot in slots if slot.origin == "output"}


def shared_values(arguments: Arguments) -> Values:
    """The tensors in the mappings among a layer's arguments."""
    found: Values = {}
    for name, store in arguments.items():
        for key, entry in store.items() if isinstance(store, Mapping) else ():
            parts: dict[int | None, Any] = dict(enumerate(entry)) if isinstance(entry, tuple) else {None: entry}
            found |= {("shared", name, key, place): part for place, part in parts.items() if isinstance(part, Tensor)}
    return found


def is_store(value: object) -> bool:
    """Whether an argument is a mapping that starts empty, which one layer may fill for another."""
    return isinstance(value, Mapping) and not value
