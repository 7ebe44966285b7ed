"""Runs the calibration samples through a layer twice: in the float model, and in the one quantized so far."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..architecture import Key
from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.transfer import upload
from ..models.runner import LoadedBlock
from .sensitivity import EXPERTS, Sensitivity


@dataclass
class Streams:
    """What an algorithm needs to run a layer itself. It leaves the quantized layer's outputs in `outputs`."""

    load: Callable[[], LoadedBlock]  # builds the float layer
    floats: ActivationCache  # the layer's inputs in the float model
    quantized: ActivationCache  # and in the quantized one
    batch_size: int
    offload: OffloadPolicy
    sensitivity: Sensitivity
    outputs: ActivationCache | None = None


@dataclass(frozen=True)
class Reached:
    """What one batch has brought to a module's input, in both models."""

    tokens: slice  # the batch's place among this process's tokens
    exact: Tensor  # [rows, in], in the float model
    served: Tensor  # the same in the quantized model
    drift: Tensor | None  # [rows, hidden]: what the module would have to add to repair the residual stream
    choices: tuple[Tensor, ...] = ()  # for the experts: each token's, and their weights, in the quantized model


class _Arrived(Exception):
    """Ends a forward pass at the input that was wanted."""


class TwoStreams:
    """One layer in both models. `quantized` starts with float weights, which its user replaces one after the other."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._floats, self.quantized = streams, streams.load(), streams.load()
        self.order, self._gains = self._probe()

    def inputs_of(self, key: Key) -> Iterator[Reached]:
        """Runs each batch through both models as far as this linear, or the experts."""
        streams, start = self._streams, 0
        writers = (
            [other for other in self.order[: self.order.index(key)] if other in self._gains]
            if key in self._gains
            else []
        )
        for floats, quantized in zip(
            *(own.batches(streams.batch_size) for own in (streams.floats, streams.quantized)), strict=True
        ):
            (exact, *_), stream = self._until(self._floats, floats, key, writers)
            (served, *choices), other = self._until(self.quantized, quantized, key, writers)
            gain, count = self._gains.get(key), floats.shape[:2].numel()
            drift = None if gain is None or key == EXPERTS else (stream - other) * torch.where(gain == 0, 0, 1 / gain)
            yield Reached(
                slice(start, start + count), exact.flatten(0, -2), served.flatten(0, -2), drift, tuple(choices)
            )
            start += count

    def finish(self) -> None:
        """Runs the quantized layer, for the next one's inputs."""
        streams = self._streams
        streams.outputs = streams.offload.keep(
            map(self.quantized, streams.quantized.batches(streams.batch_size)), streams.quantized.shape[0]
        )

    def _until(
        self, layer: LoadedBlock, batch: Tensor, key: Key, writers: list[Key]
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """What the module is called with, and the residual stream [rows, hidden] at that time."""
        batch, modules, seen = upload(batch, layer.device), _modules(layer), list[tuple[Tensor, ...]]()
        stream = [batch.flatten(0, 1)]

        def arrive(*arguments: Tensor) -> None:
            seen.append(arguments)
            raise _Arrived

        def write(gain: Tensor, module: nn.Module, arguments: object, output: Tensor) -> None:
            stream[0] = stream[0] + gain * output.flatten(0, -2)

        with ExitStack() as stack, suppress(_Arrived):
            for writer in writers:
                stack.enter_context(modules[writer].register_forward_hook(partial(write, self._gains[writer])))
            if key == EXPERTS and layer.experts:
                layer.experts.routing_hook = arrive
                stack.callback(setattr, layer.experts, "routing_hook", None)
            else:
                stack.enter_context(modules[key].register_forward_pre_hook(lambda _, arguments: arrive(arguments[0])))
            layer(batch)
        return seen[0], stream[0]

    def _probe(self) -> tuple[list[Key], dict[Key, Tensor]]:
        """The modules in the order of their calls, and the gain with which each may add to the residual stream.

        The gains are fitted to what the layer does to one window. They are zero unless that fit is exact, which it is
        not where a norm or a gate follows a branch.
        """
        window = upload(next(self._streams.floats.batches(1)), self._floats.device)
        outputs: dict[Key, Tensor] = {}

        def note(key: Key, module: nn.Module, arguments: object, output: Tensor) -> None:
            outputs.setdefault(key, output.flatten(0, -2).clone())

        with ExitStack() as stack:
            for key, module in _modules(self._floats).items():
                stack.enter_context(module.register_forward_hook(partial(note, key)))
            after = self._floats(window)
        keys = [key for key, output in outputs.items() if output.shape == window.shape[1:]]
        if not keys or after.shape != window.shape:
            return list(outputs), {}
        added, parts = (
            (after - window).flatten().double(),
            torch.stack([outputs[key].flatten() for key in keys]).double(),
        )
        gains = torch.linalg.solve_ex(parts @ parts.T, parts @ added)[0]
        is_exact = (gains @ parts - added).norm() < 0.02 * added.norm()
        return list(outputs), dict(
            zip(keys, torch.where(is_exact & (gains.abs() > 0.02), gains, 0).float(), strict=True)
        )


def _modules(layer: LoadedBlock) -> Mapping[Key, nn.Module]:
    """The layer's linears, with all its experts as one."""
    if not layer.experts:
        return layer.linears
    return {key: linear for key, linear in layer.linears.items() if key not in layer.experts.keys} | {
        EXPERTS: layer.experts
    }
