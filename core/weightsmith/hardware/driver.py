"""Lists this machine's GPUs through NVML, the driver's management library, which needs no CUDA context."""

import os
from contextlib import suppress
from typing import Any

from .cuda_order import cuda_uuids
from .memory import Memory, host_memory


def gpus() -> list[Memory]:
    """Every GPU that the driver sees, in its order. A card in MIG mode is listed as its slices.

    Having no driver is a normal state, and a card that does not answer does not hide the others.
    """
    import pynvml

    found: list[Memory] = []
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                with suppress(pynvml.NVMLError):
                    found += _parts_of_card(index)
        finally:
            pynvml.nvmlShutdown()
    return found


def visible_gpus() -> list[Memory]:
    """The GPUs that CUDA shows, numbered as `cuda:N` numbers them. NVML ignores CUDA's order and its variables."""
    cards, allowed = gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    # CUDA puts the fastest card first, by a rule that it does not publish, and shows only some MIG slices.
    is_mixed = len({card.kind for card in cards}) > 1 or any(card.uuid.startswith("MIG-") for card in cards)
    if is_mixed and (uuids := cuda_uuids(allowed, os.environ.get("CUDA_DEVICE_ORDER"))) is not None:
        by_uuid = {card.bare_uuid: card for card in cards}
        if all(uuid in by_uuid for uuid in uuids):
            return [by_uuid[uuid] for uuid in uuids]
    if allowed is None:
        return cards
    visible = []
    for word in map(str.strip, allowed.split(",")):
        named = [card for i, card in enumerate(cards) if word == str(i) or (word and card.uuid.startswith(word))]
        if len(named) != 1:  # as CUDA does, which hides every card from the first wrong entry on
            break
        visible += named
    return visible


def _parts_of_card(index: int) -> list[Memory]:
    """The card itself, or those of its MIG slices that this process may use."""
    import pynvml

    card, capability, has_slices = pynvml.nvmlDeviceGetHandleByIndex(index), None, False
    with suppress(pynvml.NVMLError):
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
        capability = major * 10 + minor
    with suppress(pynvml.NVMLError):  # most cards have no such mode
        has_slices = pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    if not has_slices:
        return [_memory_of(card, index, capability)]
    slices = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(pynvml.NVMLError):  # the place is empty, or its slice is another container's
            slices.append(_memory_of(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place), index, capability))
    return slices


def _memory_of(handle: Any, index: int, capability: int | None) -> Memory:
    import pynvml

    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:  # cards that share the host's memory
        memory = host_memory()
    name = f"GPU {index} {pynvml.nvmlDeviceGetName(handle).removeprefix('NVIDIA ')}"
    return Memory(name, memory.used, memory.total, pynvml.nvmlDeviceGetUUID(handle), capability)
