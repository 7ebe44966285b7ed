"""Chooses the device that a conversion runs on, and checks and limits its memory."""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from .. import hardware
from ..compute.activations import OffloadPolicy
from ..compute.placement import Placement
from ..compute.precision import repeatable_arithmetic
from ..dtypes import DtypeName
from ..errors import Problem, Refused
from ..events import Listener, Notice
from ..planning.capacity import torchrun_place
from ..planning.estimates.workload import CUDA_CONTEXT, SETS_OF_STATES, STATES_IN_MEMORY, estimate_workload
from ..recipe import Recipe
from ..sources.model import Model
from ..wording import size
from .failures import explained_failures

_MARGIN = 1.5


def own_device(asked: str | None) -> str | None:
    """This process's own among the devices that `--device` lists."""
    devices, local_rank = (asked or "").split(","), int(os.environ["LOCAL_RANK"]) if torchrun_place() else None
    if local_rank is not None and asked in (None, "cuda") and torch.cuda.is_available():
        return f"cuda:{local_rank}"
    return devices[(local_rank or 0) % len(devices)] or None


@contextmanager
def computing_on(asked: str | None, budget: int | None, listen: Listener) -> Iterator[torch.device]:
    """Chooses this process's device and sets it up, without gradients, and with the system's errors explained."""
    device = choose_device(own_device(asked), listen)
    with torch.no_grad(), explained_failures(), working_on(device, budget):
        yield device


def choose_device(asked: str | None, listen: Listener) -> torch.device:
    """The card with the most free memory, unless told otherwise; the CPU where there is none."""
    if asked == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        return _fall_back(asked, _why_no_cuda(), listen)
    count = torch.cuda.device_count()
    index = int(asked.partition(":")[2]) if asked and ":" in asked else _freest(count)
    if index >= count:
        raise Refused(f"There is no {asked}: torch sees {count} GPU(s).", f"Use cuda:0 to cuda:{count - 1}, or cpu.")
    device = torch.device("cuda", index)
    return _fall_back(asked, problem, listen) if (problem := _why_unusable(device)) else device


@contextmanager
def working_on(device: torch.device, budget: int | None) -> Iterator[None]:
    """Sets a GPU up for a job, and restores the caller's settings afterwards.

    Past its `budget` the GPU counts as full, so that the job shrinks its batches and leaves the rest to others.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), repeatable_arithmetic():
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.get_per_process_memory_fraction(device)
        if budget:
            share = max(budget - CUDA_CONTEXT, 0) / torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(share, before), device)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(before, device)


def require_memory(recipe: Recipe, model: Model, device: torch.device) -> None:
    """Refuses a job that is sure to run out of memory. An estimate that is a little too high stops nobody."""
    on_gpu = device.type == "cuda"
    needed = estimate_workload(recipe, model, on_gpu=on_gpu)
    free = _free_memory(device)
    if needed.least_bytes > free:
        usual = size(needed.gpu_bytes if on_gpu else needed.ram_bytes)
        cause = f"One layer at a time needs about {usual}, and {device if on_gpu else 'RAM'} has {size(free)} free."
        raise Refused(cause, "Free some memory, or choose another --device.")


def compute_dtype(device: torch.device, stored: DtypeName, asked: DtypeName | None) -> torch.dtype:
    """The type that calibration's linears multiply in. It is bfloat16 if both the weights and the hardware have it.

    Asking for float32 files gets float32 here too, which on a CPU gives ModelOpt's float32 scales bit for bit.
    """
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.bfloat16 if is_native and stored == "bfloat16" and asked != "float32" else torch.float32


def plan_placement(recipe: Recipe, model: Model, device: torch.device, scratch: Path | None) -> Placement:
    """Where a job's tensors wait, from the memory that is free now. Hidden states that do not fit go to `scratch`."""
    in_memory = min(STATES_IN_MEMORY[device.type], hardware.host_memory().free // 8)
    dtype = compute_dtype(device, model.dtype, recipe.dtype)
    if device.type != "cuda":
        return Placement(device, dtype, OffloadPolicy(in_memory, scratch))
    # What a job needs with everything offloaded comes first, with a margin. Then come the experts, since they would
    # cross the bus again for every batch, and then the hidden states, of which several sets exist at a time.
    needed = estimate_workload(recipe, model, on_gpu=True)
    spare = min(_free_memory(device), recipe.max_memory or float("inf")) - _MARGIN * needed.gpu_bytes
    keeps_experts = needed.expert_bytes <= spare
    spare -= needed.expert_bytes if keeps_experts else 0
    return Placement(
        device, dtype, OffloadPolicy(in_memory, scratch, device, max(spare, 0) / SETS_OF_STATES), keeps_experts
    )


def peak_memory(device: torch.device) -> tuple[int, int | None]:
    """The most that this process has held in RAM, and on the GPU."""
    ram = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return ram, torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return hardware.host_memory().free
    # On a GPU that shares the host's memory, CUDA counts the page cache as used, though the kernel gives it up.
    is_integrated = torch.cuda.get_device_properties(device).is_integrated
    unclaimed = hardware.host_memory().free if is_integrated else torch.cuda.mem_get_info(device)[0]
    return unclaimed + torch.cuda.memory_reserved(device)


def _fall_back(asked: str | None, problem: Problem | None, listen: Listener) -> torch.device:
    if asked:
        raise Refused.because([problem or Problem("This machine has no NVIDIA GPU and driver.", "Use --device cpu.")])
    if problem:
        listen(Notice(f"Converting on the CPU, which is slower. {problem}", warning=True))
    return torch.device("cpu")


def _freest(count: int) -> int:
    """The index of the GPU with the most free memory. It asks NVML, since CUDA would open a context on every card."""
    free = {card.bare_uuid: card.free for card in hardware.gpus()}
    return max(range(count), key=lambda index: free.get(str(torch.cuda.get_device_properties(index).uuid), 0))


def _why_no_cuda() -> Problem | None:
    if not (cards := hardware.gpus()):
        return None
    seen = f"The driver sees {cards[0].name}, but"
    if torch.version.cuda is None:
        fix = "Install a CUDA build of torch, as https://pytorch.org/get-started/locally/ shows."
        return Problem(f"{seen} torch {torch.__version__} was built without CUDA.", fix)
    if not hardware.visible_gpus():
        return Problem(f"{seen} CUDA_VISIBLE_DEVICES='{os.environ.get('CUDA_VISIBLE_DEVICES')}' hides it.", "Unset it.")
    fix = (
        "Compare with the CUDA version that nvidia-smi shows; update the driver, or install a torch built for that one."
    )
    return Problem(f"{seen} torch cannot start CUDA {torch.version.cuda} on it; the driver may be too old.", fix)


def _why_unusable(device: torch.device) -> Problem | None:
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        if "no kernel image" in str(error):
            cause = f"torch {torch.__version__} has no code for {torch.cuda.get_device_name(device)}."
            return Problem(cause, "Install a build of torch that lists this GPU's generation.")
        cause = f"torch cannot use {device}: {str(error).splitlines()[0]}."
        return Problem(cause, "See with nvidia-smi what holds the card, or choose another with --device.")
    return None
