"""This machine's GPUs and memory, and the GPUs that a checkpoint may be served on. Needs no CUDA context."""

import os
import re
from dataclasses import dataclass

# Compute capability times ten, by the word that names the card.
_CAPABILITIES = {
    70: "v100",
    75: "t4 turing",
    80: "a100 a30 a800 ampere",
    86: "a10 a10g a40 a6000 3090",
    87: "orin",
    89: "l4 l40 l40s 4090 ada",
    90: "h100 h200 h20 h800 gh200 hopper",
    100: "b200 gb200",
    103: "b300 gb300",
    110: "thor",
    120: "5090 pro6000",
    121: "gb10 spark",
}
_BY_WORD = {word: capability for capability, words in _CAPABILITIES.items() for word in words.split()}


def capability_of(gpu: str | None) -> int | None:
    """90 for `H100`, `NVIDIA H100 80GB`, `sm90` or `9.0`; None for a card that we do not know."""
    name = (gpu or "").lower().strip()
    if number := re.fullmatch(r"(?:sm[_ -]?)?(\d{1,2})\.?(\d)[af]?", name):
        return int(number[1] + number[2])
    words = re.findall(r"[a-z0-9]+", re.sub(r"rtx|(?<=pro)[ _-]", "", name))
    return next((_BY_WORD[word] for word in words if word in _BY_WORD), None)


@dataclass(frozen=True)
class Memory:
    """One GPU's memory, or the host's."""

    name: str
    used: int
    total: int
    uuid: str = ""

    @property
    def free(self) -> int:
        return self.total - self.used


def gpus() -> list[Memory]:
    """Every GPU that the driver sees, in its order. Having no driver is a normal state."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        found = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            try:
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            except pynvml.NVMLError_NotSupported:  # cards that share the host's memory
                memory = host_memory()
            name = f"GPU {index} {pynvml.nvmlDeviceGetName(handle).removeprefix('NVIDIA ')}"
            found.append(Memory(name, memory.used, memory.total, pynvml.nvmlDeviceGetUUID(handle)))
        return found
    except pynvml.NVMLError:
        return []
    finally:
        pynvml.nvmlShutdown()


def visible_gpus() -> list[Memory]:
    """The GPUs that CUDA_VISIBLE_DEVICES leaves, which the driver's own list ignores."""
    cards, allowed = gpus(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is None:
        return cards
    words = [word.strip() for word in allowed.split(",") if word.strip()]
    return [card for word in words for i, card in enumerate(cards) if word == str(i) or card.uuid.startswith(word)]


def host_memory() -> Memory:
    import psutil

    memory = psutil.virtual_memory()
    return Memory("RAM", memory.total - memory.available, memory.total)
