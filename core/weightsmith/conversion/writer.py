"""Writes a checkpoint's weight files. Every offset is known beforehand, so each tensor is written once, in place."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from ..compute.tensor_io import write_at
from ..compute.transfer import download
from ..dtypes import DTYPE_BYTES
from ..errors import Failed
from ..formats.quantize import BlockTensors
from ..targets.codec import encode
from ..targets.layout import BlockLayout, Layout, StoredTensor

_BYTES_ON_THEIR_WAY = {"cpu": 2**25, "cuda": 2**28}


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.numel()):
        return True
    if tensor.dtype == torch.float8_e4m3fn:  # it has no infinity, and its NaNs are the largest bytes of each sign
        return bool(tensor.view(torch.uint8).amax() != 0xFF and tensor.view(torch.int8).amax() != 0x7F)
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


class CheckpointWriter:
    """Writes tensors from a thread of its own, so an error is raised by a later call."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._files = folder, layout.files
        self._thread = ThreadPoolExecutor(1)
        self._queue: deque[tuple[Future[None], int]] = deque()
        self._failure: BaseException | None = None
        for name, file in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
            with (folder / name).open("r+b") as stream:
                stream.write(file.header)
                stream.truncate(file.size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._thread.shutdown()
        if self._failure and error is None:
            raise self._failure

    def write(self, block: BlockLayout, tensors: BlockTensors) -> None:
        for stored, tensor in encode(block, tensors):
            self.put(stored, 0, tensor, None if block.block.kind == "passthrough" else block.block.name)

    def put(self, stored: StoredTensor, first: int, part: Tensor, checked_for: str | None = None) -> None:
        """Write `part` from that element of the tensor on. With a block's name, it is checked to be finite."""
        arrived, offset = download(part), self._files[stored.file].offsets[stored.name]

        def write() -> None:
            if checked_for and not is_finite(arrived()):
                cause = f"{stored.name} ({checked_for}) would hold numbers that are not finite in {stored.dtype}."
                raise Failed(cause, "Try --dtype bfloat16, which has a wider range, or another --format.")
            descriptor = os.open(self._folder / stored.file, os.O_WRONLY)
            try:
                write_at(descriptor, arrived(), offset + first * DTYPE_BYTES[stored.dtype])
            finally:
                os.close(descriptor)

        self._queue.append((self._submit(write), part.nbytes))
        while self._queue and (
            self._queue[0][0].done() or sum(size for _, size in self._queue) > _BYTES_ON_THEIR_WAY[part.device.type]
        ):
            self._queue.popleft()[0].result()

    def so_far(self) -> Future[None]:
        """A future that is done once everything so far is written, and fails if any of it has failed."""
        return self._submit(lambda: None)

    def _submit(self, task: Callable[[], None]) -> Future[None]:
        def unless_failed() -> None:
            try:
                if self._failure is None:
                    task()
            except BaseException as error:
                self._failure = error
            if self._failure:
                raise self._failure

        return self._thread.submit(unless_failed)
