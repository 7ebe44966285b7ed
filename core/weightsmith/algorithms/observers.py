"""The observers that gather statistics during calibration: of a linear's input, and of the KV cache."""

import torch
from torch import Tensor, nn

from ..compute.process_group import ProcessGroup
from ..compute.transfer import HOST, upload

_SAMPLE_ROWS, _FEW_SAMPLE_ROWS = 1024, 128
_STRIP = {"cpu": 256, "cuda": 2048}


class InputObserver:
    """Gathers an input's amax [in], a sample of its rows, and if asked its Hessian [in, in].

    The Hessian is H = X^T X / tokens. A change D to the weights causes the squared output error trace(D H D^T).
    """

    def __init__(
        self,
        width: int,
        device: torch.device,
        expected: int,
        *,
        with_hessian: bool,
        offloaded: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`expected` is about how many tokens will come.

        `offloaded` keeps the Hessian in CPU memory. That is for routed experts, since a layer may have hundreds.
        """
        self.amax = torch.zeros(width, device=device)  # of each channel
        self.tokens, self._expected, self.has_hessian = 0, expected, with_hessian
        self._device, self._home = device, HOST if offloaded else device
        self._squares = torch.zeros(width, device=device)
        # An odd stride does not keep landing on the same positions of the windows.
        self._stride = expected // (_SAMPLE_ROWS if with_hessian and not offloaded else _FEW_SAMPLE_ROWS) | 1
        # One buffer: a small tensor kept from each batch stops malloc from reusing the batches' large ones.
        self._sample, self._sampled = torch.empty(expected // self._stride + 1, width, device=self._home), 0
        self._lower: Tensor | None = None
        # An expert's rows wait until they would outgrow its matrix, which they often never do.
        self._waiting: list[Tensor] = []
        self._offloaded = offloaded
        # A GPU's float32 products already use its tensor cores.
        self._dtype = dtype if device.type == "cpu" else torch.float32

    def add(self, inputs: Tensor) -> None:
        rows = inputs.detach().flatten(0, -2)
        self.amax = torch.maximum(self.amax, torch.maximum(rows.amax(0), -rows.amin(0)))
        self._add_to_sample(rows[-self.tokens % self._stride :: self._stride])
        self.tokens += len(rows)
        if not self.has_hessian:
            return
        self._squares += torch.linalg.vecdot(rows, rows, dim=0) if self._offloaded else 0
        self._waiting.append(rows.to(self._home))
        if not self._offloaded or sum(map(len, self._waiting)) >= len(self.amax):
            self._lower, self._waiting = self._lower_half().to(self._home), []

    def merge(self, processes: ProcessGroup) -> None:
        """Adds what the other processes have observed."""
        if processes.size == 1:
            return
        processes.all_reduce_max(self.amax)
        (self.tokens,) = processes.total([self.tokens])
        self._sample = processes.all_gather(self.sample).to(self._home)
        self._sampled = len(self._sample)
        if self.has_hessian:
            processes.all_reduce(lower := self._lower_half())
            processes.all_reduce(self._squares)
            self._lower, self._waiting = lower.to(self._home), []

    def hessian(self, perm: Tensor) -> Tensor:
        """A copy of the Hessian, with its channels in the order `perm`."""
        hessian, strip = self._lower_half(keep=True), _STRIP[self._device.type]
        for start in range(strip, len(hessian), strip):
            hessian[:start, start : start + strip] = hessian[start : start + strip, :start].T
        ordered = torch.empty_like(hessian)
        for place, channels in zip(ordered.split(strip), perm.split(strip), strict=True):
            torch.gather(hessian.index_select(0, channels), 1, perm.expand(len(channels), -1), out=place)
        return ordered.mul_(self._expected / self.tokens)

    @property
    def hessian_diag(self) -> Tensor:
        """The Hessian's diagonal, which is the mean square of each channel."""
        if self._offloaded:
            return self._squares / self.tokens
        assert self._lower is not None
        return self._lower.diagonal() * (self._expected / self.tokens)

    @property
    def sample(self) -> Tensor:
        """Some of the input's rows, spread evenly over it."""
        return upload(self._sample[: self._sampled], self._device)

    def _add_to_sample(self, rows: Tensor) -> None:
        stop = self._sampled + len(rows)
        if stop > len(self._sample):  # an expert may get more than its share
            self._sample = nn.functional.pad(self._sample, (0, 0, 0, stop))
        self._sample[self._sampled : stop] = rows.to(self._home)
        self._sampled = stop

    def _lower_half(self, *, keep: bool = False) -> Tensor:
        """The Hessian on the device, with the waiting rows added. It is symmetric, so only its lower half is summed."""
        width, strip = len(self.amax), _STRIP[self._device.type]
        if self._lower is None:
            lower = torch.zeros(width, width, device=self._device)
        else:
            lower = upload(self._lower, self._device)
            lower = lower.clone() if keep and self._waiting else lower
        if self._waiting:
            rows = upload(torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0], self._device)
            channels = rows.to(self._dtype).T
            for start in range(0, width, strip):
                stop = start + strip
                part, left, right = lower[start:stop, :stop], channels[start:stop], channels[:stop].T
                if self._dtype == lower.dtype:
                    part.addmm_(left, right, alpha=1 / self._expected)
                else:  # only one batch's sum is rounded to 16 bits, by far less than the damping adds
                    part.add_(left @ right, alpha=1 / self._expected)
        return lower


class CacheObserver:
    """Gathers the amax of a layer's keys, and that of each channel of its values."""

    def __init__(self, device: torch.device, kv_heads: int) -> None:
        self._kv_heads = kv_heads
        self.key_amax = torch.zeros((), device=device)
        self.value_amax = torch.zeros((), device=device)  # of each channel, since smoothing may rescale them

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [batch, KV heads, positions, head size]."""
        self.key_amax = torch.maximum(self.key_amax, keys.abs().amax())
        by_head = values.abs().amax((0, 2))
        if len(by_head) % self._kv_heads == 0:  # some layers copy each KV head for its queries before they cache it
            by_head = torch.unflatten(by_head, 0, (self._kv_heads, -1)).amax(1)
        self.value_amax = torch.maximum(self.value_amax, by_head.flatten())
        return keys, values

    def merge(self, processes: ProcessGroup) -> None:
        processes.all_reduce_max(self.key_amax)
        processes.all_reduce_max(self.value_amax)
