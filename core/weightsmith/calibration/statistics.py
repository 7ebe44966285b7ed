"""What one pass over the samples measures about a linear's input, and about the KV cache."""

import torch
from torch import Tensor, nn

from ..running.transfer import HOST, upload
from .team import Team

_SAMPLE_ROWS, _FEW_SAMPLE_ROWS = 1024, 128
_GRAM_STRIP = {"cpu": 256, "cuda": 2048}


class InputStatistics:
    """The Gram matrix is X^T X / tokens: the output error of any change D to the weights is trace(D gram D^T)."""

    def __init__(
        self,
        width: int,
        device: torch.device,
        expected: int,
        *,
        with_gram: bool,
        rests: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`expected` is about how many tokens will come. What `rests` is one expert's, and waits in host memory."""
        self.peak = torch.zeros(width, device=device)  # of each channel
        self.tokens, self._expected, self.has_gram = 0, expected, with_gram
        self._device, self._home = device, HOST if rests else device
        self._squares = torch.zeros(width, device=device)
        # An odd stride does not keep landing on the same positions of the windows.
        self._stride = expected // (_SAMPLE_ROWS if with_gram and not rests else _FEW_SAMPLE_ROWS) | 1
        # One buffer: a small tensor kept from each batch stops malloc from reusing the batches' large ones.
        self._sample, self._sampled = torch.empty(expected // self._stride + 1, width, device=self._home), 0
        self._lower: Tensor | None = None
        # An expert's rows wait until they would outgrow its matrix, which they often never do.
        self._waiting: list[Tensor] = []
        self._rests = rests
        # A GPU's float32 products already use its tensor cores.
        self._dtype = dtype if device.type == "cpu" else torch.float32

    def add(self, inputs: Tensor) -> None:
        rows = inputs.detach().flatten(0, -2)
        self.peak = torch.maximum(self.peak, torch.maximum(rows.amax(0), -rows.amin(0)))
        self._add_to_sample(rows[-self.tokens % self._stride :: self._stride])
        self.tokens += len(rows)
        if not self.has_gram:
            return
        self._squares += torch.linalg.vecdot(rows, rows, dim=0) if self._rests else 0
        self._waiting.append(rows.to(self._home))
        if not self._rests or sum(map(len, self._waiting)) >= len(self.peak):
            self._lower, self._waiting = self._lower_half().to(self._home), []

    def merge(self, team: Team) -> None:
        if team.size == 1:
            return
        team.take_largest(self.peak)
        (self.tokens,) = team.total([self.tokens])
        self._sample = team.joined(self.sample).to(self._home)
        self._sampled = len(self._sample)
        if self.has_gram:
            team.add_up(lower := self._lower_half())
            team.add_up(self._squares)
            self._lower, self._waiting = lower.to(self._home), []

    def gram(self, order: Tensor) -> Tensor:
        """A new matrix, with its channels in that order."""
        gram, strip = self._lower_half(keep=True), _GRAM_STRIP[self._device.type]
        for start in range(strip, len(gram), strip):
            gram[:start, start : start + strip] = gram[start : start + strip, :start].T
        ordered = torch.empty_like(gram)
        for place, channels in zip(ordered.split(strip), order.split(strip), strict=True):
            torch.gather(gram.index_select(0, channels), 1, order.expand(len(channels), -1), out=place)
        return ordered.mul_(self._expected / self.tokens)

    @property
    def energy(self) -> Tensor:
        """The mean square of each channel."""
        if self._rests:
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
        """On the device, with the waiting rows. It is symmetric, so only strips up to its diagonal are summed."""
        width, strip = len(self.peak), _GRAM_STRIP[self._device.type]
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


class CacheStatistics:
    def __init__(self, device: torch.device, kv_heads: int) -> None:
        self._kv_heads = kv_heads
        self.key_peak = torch.zeros((), device=device)
        self.value_peaks = torch.zeros((), device=device)  # of each channel, since smoothing may rescale them

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Both are [batch, KV heads, positions, head size]."""
        self.key_peak = torch.maximum(self.key_peak, keys.abs().amax())
        by_head = values.abs().amax((0, 2))
        if len(by_head) % self._kv_heads == 0:  # some layers copy each KV head for its queries before they cache it
            by_head = torch.unflatten(by_head, 0, (self._kv_heads, -1)).amax(1)
        self.value_peaks = torch.maximum(self.value_peaks, by_head.flatten())
        return keys, values

    def merge(self, team: Team) -> None:
        team.take_largest(self.key_peak)
        team.take_largest(self.value_peaks)
