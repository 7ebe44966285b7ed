"""What one pass over the samples measures about a linear's input, and about the KV cache."""

import torch
from torch import Tensor

_SAMPLE_ROWS = 1024
_GRAM_STRIP = 256


class InputStatistics:
    """`gram` is X^T X / tokens: the output error of any change D to the weights is trace(D gram D^T)."""

    def __init__(self, width: int, device: torch.device, expected: int, *, with_gram: bool) -> None:
        """`expected` is about how many tokens will come."""
        self.peak = torch.zeros(width, device=device)  # of each channel
        self._lower_gram = torch.zeros(width, width, device=device) if with_gram else None
        self._rows: list[Tensor] = []
        self._expected, self.tokens = expected, 0

    def add(self, inputs: Tensor) -> None:
        rows = inputs.flatten(0, -2)
        torch.maximum(self.peak, rows.abs().amax(0), out=self.peak)
        if self._lower_gram is None:
            return
        self.tokens += len(rows)
        # An odd stride does not keep landing on the same positions of the windows.
        self._rows.append(rows[:: self._expected // _SAMPLE_ROWS | 1].clone())
        for start in range(0, rows.shape[1], _GRAM_STRIP):  # the matrix is symmetric, so half of it is enough
            stop = start + _GRAM_STRIP
            self._lower_gram[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop], alpha=1 / self._expected)

    @property
    def gram(self) -> Tensor:
        assert self._lower_gram is not None
        return self._lower_gram.tril().add_(self._lower_gram.tril(-1).T).mul_(self._expected / self.tokens)

    @property
    def energy(self) -> Tensor:
        """The mean square of each channel."""
        assert self._lower_gram is not None
        return self._lower_gram.diagonal() * (self._expected / self.tokens)

    @property
    def sample(self) -> Tensor:
        """About a thousand of the input's rows."""
        return torch.cat(self._rows)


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
