"""The observers that gather statistics during calibration: of a linear's input, routing, and the KV cache."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.process_group import ProcessGroup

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
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`expected` is about how many tokens will come."""
        self.amax = torch.zeros(width, device=device)  # of each channel
        self.tokens, self._expected = 0, expected
        self._device, self._squares = device, torch.zeros(width, device=device)
        # An odd stride does not keep landing on the same positions of the windows.
        self._stride = expected // (_SAMPLE_ROWS if with_hessian else _FEW_SAMPLE_ROWS) | 1
        # One buffer: a small tensor kept from each batch stops malloc from reusing the batches' large ones.
        self._sample, self._sampled = torch.empty(expected // self._stride + 1, width, device=device), 0
        self._lower = torch.zeros(width, width, device=device) if with_hessian else None
        # A GPU's float32 products already use its tensor cores.
        self._dtype = dtype if device.type == "cpu" else torch.float32

    def add(self, inputs: Tensor) -> None:
        rows = inputs.detach().flatten(0, -2)
        self.amax = torch.maximum(self.amax, torch.maximum(rows.amax(0), -rows.amin(0)))
        self._add_to_sample(rows[-self.tokens % self._stride :: self._stride])
        self.tokens += len(rows)
        if self._lower is None:
            self._squares += torch.linalg.vecdot(rows, rows, dim=0)
        else:
            add_lower_half(self._lower, rows.to(self._dtype), 1 / self._expected)

    def merge(self, processes: ProcessGroup) -> None:
        """Adds what the other processes have observed."""
        if processes.size == 1:
            return
        processes.all_reduce_max(self.amax)
        (self.tokens,) = processes.total([self.tokens])
        self._sample = processes.all_gather(self.sample)
        self._sampled = len(self._sample)
        processes.all_reduce(self._squares if self._lower is None else self._lower)

    def hessian(self, perm: Tensor) -> Tensor:
        """A copy of the Hessian, with its channels in the order `perm`."""
        assert self._lower is not None
        hessian, strip = mirrored(self._lower), _STRIP[self._device.type]
        ordered = torch.empty_like(hessian)
        for place, channels in zip(ordered.split(strip), perm.split(strip), strict=True):
            torch.gather(hessian.index_select(0, channels), 1, perm.expand(len(channels), -1), out=place)
        return ordered.mul_(self._expected / self.tokens)

    @property
    def hessian_diag(self) -> Tensor:
        """The Hessian's diagonal, which is the mean square of each channel."""
        if self._lower is None:
            return self._squares / self.tokens
        return self._lower.diagonal() * (self._expected / self.tokens)

    @property
    def sample(self) -> Tensor:
        """Some of the input's rows, spread evenly over it."""
        return self._sample[: self._sampled]

    def _add_to_sample(self, rows: Tensor) -> None:
        stop = self._sampled + len(rows)
        if stop > len(self._sample):  # an expert may get more than its share
            self._sample = nn.functional.pad(self._sample, (0, 0, 0, stop))
        self._sample[self._sampled : stop] = rows
        self._sampled = stop


def add_lower_half(gram: Tensor, rows: Tensor, factor: float = 1) -> None:
    """Adds factor * rows^T rows to the lower half of matrices [..., width, width], which saves half the arithmetic."""
    channels, strip = rows.mT, _STRIP[rows.device.type]
    for start in range(0, gram.shape[-1], strip):
        stop = start + strip
        part, left, right = gram[..., start:stop, :stop], channels[..., start:stop, :], rows[..., :stop]
        if rows.dtype == gram.dtype:
            (part.addmm_ if part.ndim == 2 else part.baddbmm_)(left, right, alpha=factor)
        else:  # only one batch's sum is rounded to 16 bits, by far less than the damping adds
            part.add_(left @ right, alpha=factor)


def mirrored(gram: Tensor) -> Tensor:
    """Fills the upper half of matrices that `add_lower_half` has summed."""
    strip = _STRIP[gram.device.type]
    for start in range(strip, gram.shape[-1], strip):
        gram[..., :start, start : start + strip] = gram[..., start : start + strip, :start].mT
    return gram


class RoutingObserver:
    """Keeps what a layer's experts read [tokens, hidden], and each token's experts with their weights [tokens, k]."""

    def __init__(self, activation: Callable[[Tensor], Tensor], tokens: int, offload: OffloadPolicy) -> None:
        """`tokens` counts those of this process."""
        self.activation = activation
        self._inputs = ActivationCache(replace(offload, memory=float("inf")), tokens)  # they are read at random
        self._chosen, self._shares = list[Tensor](), list[Tensor]()

    def add(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> None:
        self._inputs.append(inputs.detach())
        self._chosen.append(chosen)
        self._shares.append(shares.detach().float())

    @property
    def inputs(self) -> Tensor:
        return self._inputs.whole()

    @property
    def choices(self) -> tuple[Tensor, Tensor]:
        return torch.cat(self._chosen), torch.cat(self._shares)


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
