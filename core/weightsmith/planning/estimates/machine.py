"""Whether this machine can carry a plan out: its GPU, its RAM, its disks, and the time that it takes."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ... import hardware
from ...files import absolute
from ...recipe import Recipe
from ...sources.hub.access import HubAccess
from ..output.folder import download_space, nearest_existing, staged_bytes
from ..plan import Plan
from .serving_memory import Verdict, verdict_on
from .workload import estimate_workload


@dataclass(frozen=True)
class Check:
    name: str
    needed: int
    available: int
    remark: str = ""
    folder: str | None = None

    @property
    def verdict(self) -> Verdict:
        return verdict_on(self.needed, self.available)


@dataclass(frozen=True)
class Readiness:
    device: str  # in words
    seconds: float  # without the download
    checks: tuple[Check, ...]

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"checks": [asdict(check) | {"verdict": check.verdict} for check in self.checks]}


def converting_gpu(recipe: Recipe, gpus: list[hardware.Memory]) -> hardware.Memory | None:
    """The visible GPU that the job would convert on."""
    kind, _, index = (recipe.device or "cuda").partition(",")[0].partition(":")  # the first of several does the most
    if kind == "cpu" or not gpus:
        return None
    if index:
        return gpus[int(index)] if int(index) < len(gpus) else None
    return max(gpus, key=lambda gpu: gpu.free)


def served_here(gpu: str | None) -> tuple[str | None, int | None]:
    """The GPU to estimate for, which is this machine's unless one is named, and how many of it this machine has."""
    kinds = [memory.kind for memory in hardware.visible_gpus()]
    gpu = gpu or next(iter(kinds), None)
    return gpu, (gpu and sum(hardware.card_named(kind) == hardware.card_named(gpu) for kind in kinds)) or None


def check_machine(plan: Plan, access: HubAccess) -> Readiness:
    recipe, gpu = plan.recipe, converting_gpu(plan.recipe, hardware.visible_gpus())
    on_gpu = gpu is not None or (recipe.device or "").startswith("cuda")
    workload, checks = estimate_workload(recipe, plan.model, on_gpu=on_gpu), []
    if on_gpu:
        free = min(gpu.free, recipe.max_memory or gpu.free) if gpu else 0
        checks.append(Check("GPU", workload.gpu_bytes, free, f"on {gpu.name}" if gpu else f"(no {recipe.device} here)"))
    checks.append(Check("RAM", workload.ram_bytes, hardware.host_memory().free))
    written, download = sum(plan.files.values()) + workload.scratch_bytes, download_space(recipe, plan.model)
    output, cache = nearest_existing(plan.output), download_folder(access) if download else None
    shared = download if cache and nearest_existing(cache).stat().st_dev == output.stat().st_dev else 0
    room = max(shutil.disk_usage(output).free - shared, 0)
    checks.append(
        Check("Disk", max(written - staged_bytes(plan.output), 0), room, "after the download" if shared else "")
    )
    if cache:
        checks.append(Check("Download", download, shutil.disk_usage(nearest_existing(cache)).free, folder=str(cache)))
    device = gpu.name if gpu else str(recipe.device) if on_gpu else "the CPU"
    if others := (recipe.device or "").count(","):
        device += f" and {others} more"
    return Readiness(device, workload.seconds, tuple(checks))


def download_folder(access: HubAccess) -> Path:
    from huggingface_hub import constants

    return absolute(access.cache_dir or constants.HF_HUB_CACHE)
