"""Copies tensors between the host and a GPU, through pinned memory and on streams that overlap the computing."""

from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

HOST = torch.device("cpu")


@cache
def _stream(device: torch.device, direction: Literal["up", "down"]) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Starts a copy to the device and returns at once. Work that is queued there afterwards waits for the copy."""
    if device.type != "cuda" or tensor.device.type == "cuda":
        return tensor
    copying, computing = _stream(device, "up"), torch.cuda.current_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    computing.wait_stream(copying)
    moved.record_stream(computing)
    return moved


def download(tensor: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function that it returns waits for the tensor, in any thread."""
    if tensor.device.type != "cuda":
        return lambda: tensor
    tensor, copying = tensor.contiguous(), _stream(tensor.device, "down")
    copied = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copying.wait_stream(torch.cuda.current_stream(tensor.device))
    with torch.cuda.stream(copying):
        copied.copy_(tensor, non_blocking=True)
    tensor.record_stream(copying)
    done = copying.record_event()

    def wait() -> Tensor:
        done.synchronize()
        return copied

    return wait
