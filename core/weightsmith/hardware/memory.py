"""Measures the host's memory, within the limit of a container or of a scheduler's job."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .cards import GIB, card_named

_CONTROL_GROUP, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2 and v1: the memory controller's name, its limit's file, and the counts that cannot be reclaimed.
_VERSIONS = (("", "memory.max", ("anon", "shmem")), ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")))


@dataclass(frozen=True)
class Memory:
    """One GPU's memory, or the host's."""

    name: str
    used: int
    total: int
    uuid: str = ""
    capability: int | None = None

    @property
    def free(self) -> int:
        return self.total - self.used

    @property
    def bare_uuid(self) -> str:
        """The UUID as CUDA and torch give it, without NVML's prefix."""
        return self.uuid.removeprefix("GPU-").removeprefix("MIG-")

    @property
    def kind(self) -> str:
        """A name for a recipe's `gpu`, which means this kind of card on any machine."""
        name = re.sub(r"^GPU \d+ ", "", self.name)
        card = card_named(name)
        is_known = card.memory and abs(card.memory - self.total) < 0.05 * self.total
        if is_known and self.capability in (None, card.capability):
            return card.name
        capability = f" sm{self.capability}" if self.capability else ""
        return f"{re.sub(r'(?i)[ -][0-9]+ ?GB', '', name)}{capability} {round(self.total / GIB, 1):g}GiB"


def host_memory() -> Memory:
    """The machine's RAM, or that of the tightest control group with a limit below it."""
    import psutil

    machine = psutil.virtual_memory()
    limited = [group for group in _control_groups() if group.total < machine.total]
    whole = Memory("RAM", machine.total - machine.available, machine.total)
    return min(limited, key=lambda group: group.free, default=whole)


def _control_groups() -> Iterator[Memory]:
    """The memory of this process's control group and of each one above it. In a container, the top one is its own."""
    own: dict[str, str] = {}
    with suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines())
        own = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
    for controller, limit_file, held in _VERSIONS:
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_CONTROL_GROUP / controller / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield Memory("RAM", sum(int(counts.get(name, 0)) for name in held), limit)
