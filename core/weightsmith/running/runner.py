"""Runs a model one block at a time, in float32. Hidden states wait in host memory between layers."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Architecture, Block, Key, Module
from ..formats.rounding import BlockTensors, ModuleTensors
from .adapters import CacheHook, CacheTap, Joined, RoutedExperts, split
from .own_decoder import OwnDecoder
from .skeleton import Arguments, Skeleton, build_on_meta, put

_TOKENS_PER_BATCH = 2048


def default_batch_size(length: int) -> int:
    return max(1, _TOKENS_PER_BATCH // length)


@dataclass
class LoadedBlock:
    """A layer, or all that follows the layers, with its weights in place."""

    compute: Callable[[Tensor, CacheHook | None], Tensor]
    device: torch.device
    linears: Mapping[Key, nn.Linear]
    experts: RoutedExperts | None = None
    cache_hook: CacheHook | None = None

    def batches(self, hidden: Tensor, batch_size: int) -> Iterator[Tensor]:
        return (self.compute(batch.to(self.device), self.cache_hook) for batch in hidden.split(batch_size))

    def run(self, hidden: Tensor, batch_size: int) -> Tensor:
        outputs = torch.empty_like(hidden)
        for place, output in zip(outputs.split(batch_size), self.batches(hidden, batch_size), strict=True):
            place.copy_(output)
        return outputs


class Runner:
    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture, self._device = architecture, device
        runnable, head = architecture.runnable, architecture.head_block.module("head")
        model = OwnDecoder(architecture) if runnable.is_own else build_on_meta(runnable, device)
        self._skeleton = Skeleton(model, runnable.layers_path, head.places[0], device)
        # Windows are unpadded, so any batch of one shape shows the masks and rotations that all of them get.
        self._arguments: dict[torch.Size, list[Arguments]] = {}

    def embed(self, block: Block, tensors: BlockTensors, tokens: Tensor) -> Tensor:
        modules = [module for module in block.modules if module.key in tensors]
        tables = {f"{m.places[0]}.weight": tensors[m.key]["weight"] for m in modules if m.kind == "table"}
        parts = _parameters([module for module in modules if module.kind != "table"], tensors)
        hidden = torch.empty(*tokens.shape, self._architecture.hidden)
        for place, window in zip(hidden.split(1), tokens.split(1), strict=True):
            place.copy_(self._skeleton.before_layers(window, parts, tables))
        return hidden

    def load(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        linears = {module.key: _linear(tensors[module.key]) for module in block.linears}
        parts: dict[str, Tensor | nn.Module] = {
            **_parameters([module for module in block.modules if module.kind != "linear"], tensors),
            **_placed([module for module in block.linears if not module.is_routed], linears),
        }
        if block.layer is None:
            return LoadedBlock(
                lambda hidden, _: self._skeleton.after_layers(hidden.flatten(0, -2), parts), self._device, linears
            )
        return self._load_layer(block, block.layer, parts, linears)

    def _load_layer(
        self, block: Block, index: int, parts: Mapping[str, Tensor | nn.Module], linears: dict[Key, nn.Linear]
    ) -> LoadedBlock:
        layer, experts = copy_layer(self._skeleton.layers[index]), None
        for path, part in parts.items():
            put(layer, path, part)
        if any(module.is_routed for module in block.modules):
            path = self._architecture.runnable.experts_path
            experts = RoutedExperts(linears, self._architecture.experts, layer.get_submodule(path))
            put(layer, path, experts)

        def compute(hidden: Tensor, hook: CacheHook | None) -> Tensor:
            if (shape := hidden.shape[:2]) not in self._arguments:
                self._arguments[shape] = self._skeleton.arguments(torch.zeros(shape, dtype=torch.long))
            return call_layer(layer, hidden, self._arguments[shape][index], hook)

        return LoadedBlock(compute, self._device, linears, experts)


def copy_layer(layer: nn.Module) -> nn.Module:
    configs = (part.config for part in layer.modules() if hasattr(part, "config"))
    return copy.deepcopy(layer, {id(config): config for config in configs}).eval()


def call_layer(layer: nn.Module, hidden: Tensor, arguments: Arguments, hook: CacheHook | None) -> Tensor:
    if hook:
        name = "layer_past" if "layer_past" in inspect.signature(layer.forward).parameters else "past_key_values"
        arguments = arguments | {name: CacheTap(hook)}
    output: Any = layer(hidden, **arguments)
    result: Tensor = output if isinstance(output, Tensor) else output[0]
    return result


def _linear(tensors: ModuleTensors) -> nn.Linear:
    """Also in place of a Conv1D, and whatever its padded size."""
    linear = nn.Linear(1, 1, bias=False, device="meta")
    linear.out_features, linear.in_features = tensors["weight"].shape
    for name, value in tensors.items():
        if name in ("weight", "bias"):
            put(linear, name, value.float())
    return linear


def _parameters(modules: list[Module], tensors: BlockTensors) -> dict[str, Tensor]:
    def name(module: Module, content: str) -> str:
        return module.places[0] if module.kind == "tensor" else f"{module.places[0]}.{content}"

    return {
        name(module, content): value.float() if value.is_floating_point() else value
        for module in modules
        for content, value in tensors[module.key].items()
    }


def _placed(modules: list[Module], linears: Mapping[Key, nn.Linear]) -> dict[str, nn.Module]:
    """The class may want in three matrices what the files have in one, or the other way round."""
    wanted: dict[str, list[nn.Module]] = {}
    for module in modules:
        linear = linears[module.key]
        parts = split(linear, [span.size for span in module.rows]) if len(module.places) > 1 else [linear]
        for place, part in zip(module.places, parts, strict=True):
            wanted.setdefault(place, []).append(part)
    return {place: Joined(parts) if len(parts) > 1 else parts[0] for place, parts in wanted.items()}
