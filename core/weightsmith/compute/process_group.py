"""The processes that share one calibration, each with a device and a share of the samples."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class ProcessGroup:
    """The collective operations of torch.distributed. In a group of one process they do nothing."""

    rank: int = 0
    size: int = 1

    def share(self, count: int, rank: int | None = None) -> slice:
        """The part of `count` items that falls to a rank, by default to this one."""
        rank = self.rank if rank is None else rank
        return slice(count * rank // self.size, count * (rank + 1) // self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums a tensor over all ranks, in place."""
        if self._has_others(tensor):
            distributed.all_reduce(tensor)

    def all_reduce_max(self, tensor: Tensor) -> None:
        if self._has_others(tensor):
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)

    def total(self, counts: list[int]) -> list[int]:
        self.all_reduce(totals := torch.tensor(counts))
        return totals.tolist()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Returns rank 0's tensor. GPUs of different kinds may decide a close call differently."""
        if self._has_others(tensor):
            distributed.broadcast(tensor := tensor.contiguous(), 0)
        return tensor

    def broadcast_object(self, value: Value) -> Value:
        held: list[Any] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(held, 0, device=torch.device("cpu"))
        shared: Value = held[0]
        return shared

    def all_gather(self, rows: Tensor, counts: list[int] | None = None) -> Tensor:
        """Joins every rank's rows, in the order of the ranks. `counts` says how many each has, where that is known."""
        if not self._has_others(rows):
            return rows
        counts = counts or self.total([len(rows) * (rank == self.rank) for rank in range(self.size)])
        whole = rows.new_empty(sum(counts), *rows.shape[1:])
        for rank, part in enumerate(whole.split(counts)):
            if rank == self.rank:
                part.copy_(rows)
            if len(part):
                distributed.broadcast(part, rank)
        return whole

    def _has_others(self, tensor: Tensor) -> bool:
        """Whether there are other ranks. It first meets them on the hosts, since NCCL waits for ever for a dead one."""
        if self.size > 1 and tensor.is_cuda:
            distributed.all_reduce(torch.zeros(1))
        return self.size > 1


SINGLE_PROCESS = ProcessGroup()
