"""Experiments that prove which module can absorb the pre-quant scale of a layer's linears."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...architecture import Module, Span
from ..meta_model import put
from .probes import Probe, Reader, wide_factors

Run = Callable[[], Tensor]  # all that the layer gives, as one vector


class Experiments:
    """Each rescales a module's output, undoes that in its readers, and sees whether the layer computes the same."""

    def __init__(self, run: Run) -> None:
        self._run, self._expected = run, run()

    def _is_unchanged(self, readers: Sequence[Reader], undone: Tensor | float) -> bool:
        for reader in readers:
            reader.undone = undone
        found = self._run()
        for reader in readers:
            reader.undone = 1.0
        return bool((found - self._expected).norm() < 1e-4 * self._expected.norm())

    def offset_of_norm(self, norm: nn.Module, readers: Sequence[Reader], width: int) -> float | None:
        """What is added to a norm's weight to give its gain, if the norm can absorb a scale for these readers."""
        saved = {name: parameter.data for name, parameter in norm.named_parameters()}
        if len(saved["weight"]) != width:
            return None
        factors, found = 1 + torch.rand(width), []
        for offset in (0.0, 1.0):
            for name, value in saved.items():
                shift = offset if name == "weight" else 0
                put(norm, name, (value + shift) * factors - shift)
            if self._is_unchanged(readers, factors):
                found.append(offset)
        for name, value in saved.items():
            put(norm, name, value)
        return found[0] if len(found) == 1 else None  # if both pass, the experiment was blind

    def absorbing_rows(self, module: Module, probe: Probe, reader: Probe, head_size: int) -> Module | None:
        """The linear with its rows divided so that the last span of them can absorb a scale for the reader."""
        for candidate in _divisions(module, reader.in_features, head_size):
            last = candidate.rows[-1].size
            factors, probe.gain = wide_factors(last), torch.ones(probe.out_features)
            probe.gain[[row for rows in candidate.stored_rows(len(candidate.rows) - 1) for row in rows]] = factors
            if last < reader.in_features:  # several query heads read each head of values
                factors = factors.view(-1, 1, head_size).expand(-1, reader.in_features // last, -1).flatten()
            absorbs = self._is_unchanged([reader], factors) and not self._is_unchanged([reader], 1.0)
            probe.gain = 1.0
            if absorbs:
                return candidate
        return None


def _divisions(module: Module, width: int, head_size: int) -> Iterator[Module]:
    """The ways in which some of a linear's rows may become an input of that width.

    They are all its rows, as of `up_proj` or `v_proj`; its last rows, as where gate and up or Q, K and V are fused; or
    the last rows of each head.
    """
    (kind, height), heads = module.rows[0], width // head_size

    def shares_heads(size: int) -> bool:
        return 0 < size < width and not (width % size or size % head_size)

    if height == width or (kind == "kv_heads" and shares_heads(height)):
        yield module
    if height > width and kind != "kv_heads":
        rest = height - width
        yield (fused := replace(module, rows=(Span(kind, rest), Span(kind, width))))
        if shares_heads(rest // 2):
            yield replace(module, rows=(Span(kind, height - rest // 2), Span("kv_heads", rest // 2)))
        if heads > 1 and not (rest % heads or width % heads):
            yield replace(fused, groups=heads)
