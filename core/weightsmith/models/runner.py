"""Runs a model one block at a time. Activations are float32, whatever type the linears multiply in."""

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..architecture import Architecture, Block, Key, Module
from ..compute.transfer import upload
from ..formats.quantize import BlockTensors
from .adapters import CacheHook, CacheTap, Joined, split
from .experts import RoutedExperts
from .handover import HIDDEN, key_of, pack, unpack, values_after, with_values
from .linear import Linear, torch_linear
from .meta_model import Arguments, Lookup, MetaModel, put

Compute = Callable[[Tensor, CacheHook | None], Tensor]
Parts = dict[str, Tensor | nn.Module]


@dataclass
class LoadedBlock:
    """A layer, an extra head, or all that follows the layers, with its weights in place."""

    compute: Compute
    device: torch.device
    linears: Mapping[Key, nn.Module]
    experts: RoutedExperts | None = None
    cache_hook: CacheHook | None = None
    dtype: torch.dtype = torch.float32  # that its large products may use

    def __call__(self, batch: Tensor) -> Tensor:
        return self.compute(upload(batch, self.device), self.cache_hook)

    def run(self, hidden: Tensor, batch_size: int) -> Tensor:
        """The outputs for a few windows, which stay on the device."""
        return torch.cat(list(map(self, hidden.split(batch_size))))


class Runner(ABC):
    """Loads one block of a model at a time, with the given tensors as its weights."""

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture, self.device, self._dtype = architecture, device, dtype

    def load(self, block: Block, tensors: BlockTensors, *, as_torch_linears: bool = False) -> LoadedBlock:
        """Builds a layer or a head. `as_torch_linears` is for a library that knows only torch's own class."""
        linears: dict[Key, nn.Module] = {
            key: torch_linear(tensors[key], self.device)
            if as_torch_linears
            else Linear(tensors[key], self.device, self._dtype)
            for key in (module.key for module in block.linears)
        }
        parts: Parts = {
            **self._parameters((module for module in block.modules if module.kind != "linear"), tensors),
            **_placed([module for module in block.linears if not module.is_routed], linears),
        }
        if block.layer is not None:
            return self._load_layer(block, block.layer, parts, linears)
        if block.kind == "extra_head":
            return LoadedBlock(lambda final, _: _extra_logits(list(linears.values()), final), self.device, linears)
        return self._load_head(block, tensors, parts, linears)

    @abstractmethod
    def embed(self, tensors: BlockTensors, tables: Mapping[Key, Lookup], tokens: Tensor) -> Iterator[Tensor]:
        """The first layer's input, for one window at a time. `tensors` are those of the modules that are no tables."""

    @abstractmethod
    def head_input(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        """Builds what follows the layers, up to the head: as a rule the final norm."""

    @abstractmethod
    def _load_layer(self, block: Block, index: int, parts: Parts, linears: dict[Key, nn.Module]) -> LoadedBlock: ...

    @abstractmethod
    def _load_head(
        self, block: Block, tensors: BlockTensors, parts: Parts, linears: dict[Key, nn.Module]
    ) -> LoadedBlock: ...

    def _parameters(self, modules: Iterable[Module], tensors: BlockTensors) -> dict[str, Tensor]:
        """The modules' tensors by their names in the class. Those that share a name there are its parts, in order."""
        parts: dict[str, list[Tensor]] = {}
        for module in modules:
            for content, value in tensors[module.key].items():
                name = module.places[0] if module.kind == "tensor" else f"{module.places[0]}.{content}"
                parts.setdefault(name, []).append(
                    upload(value.float() if value.is_floating_point() else value, self.device)
                )
        return {name: torch.cat(own) if len(own) > 1 else own[0] for name, own in parts.items()}


class DecoderRunner(Runner):
    """Runs a model that reads tokens. The model's own forward pass supplies the masks and rotations of its layers."""

    def __init__(self, architecture: Architecture, model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(architecture, device, dtype)
        head = architecture.head_block.module("head")
        self._meta_model = MetaModel(model, architecture.runnable.layers_path, head.places[0], device)
        self._handover = architecture.runnable.handover
        # Windows are unpadded, so any batch of one shape shows the masks and rotations that all of them get.
        self._arguments: dict[torch.Size, list[Arguments]] = {}

    def embed(self, tensors: BlockTensors, tables: Mapping[Key, Lookup], tokens: Tensor) -> Iterator[Tensor]:
        modules = self.architecture.embeddings
        lookups = {f"{module.places[0]}.weight": tables[module.key] for module in modules if module.kind == "table"}
        parts = self._parameters((module for module in modules if module.kind != "table"), tensors)
        return (self._first_input(window, parts, lookups) for window in tokens.split(1))

    def _first_input(self, window: Tensor, parts: Mapping[str, Tensor], lookups: Mapping[str, Lookup]) -> Tensor:
        if not self._handover:
            return self._meta_model.layer_inputs(window, parts, lookups, layers=1)[0]
        hidden, arguments = self._meta_model.layer_inputs(window, parts, lookups)
        from_tokens = (slot for slot in self._handover[0] if slot.origin == "tokens")
        values = {key_of(slot): arguments[slot.name[1]][slot.name[0]] for slot in from_tokens}
        return pack(self._handover[0], values | {HIDDEN: hidden})

    def _as_sequences(self, hidden: Tensor) -> tuple[Tensor, int]:
        """The last layer's output with each token as a sequence, so that no mask is built, and their count."""
        rows = hidden.flatten(0, -2)[:, None]
        return unpack(self._handover[-1], rows)[HIDDEN] if self._handover else rows, len(rows)

    def head_input(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        parts = self._parameters((module for module in block.modules if module.kind != "linear"), tensors)

        def compute(hidden: Tensor, hook: CacheHook | None) -> Tensor:
            return self._meta_model.before_head(*self._as_sequences(hidden), parts).view(*hidden.shape[:-1], -1)

        return LoadedBlock(compute, self.device, {})

    def _load_head(
        self, block: Block, tensors: BlockTensors, parts: Parts, linears: dict[Key, nn.Module]
    ) -> LoadedBlock:
        final = self.head_input(block, tensors) if self.architecture.output == "scores" else None

        def compute(hidden: Tensor, hook: CacheHook | None) -> Tensor:
            if final:  # the class that runs it may cap or scale logits, which scores are not
                scores: Tensor = linears["head"](final(hidden).flatten(0, -2))
                return scores
            return self._meta_model.after_layers(*self._as_sequences(hidden), parts)

        return LoadedBlock(compute, self.device, linears)

    def _load_layer(self, block: Block, index: int, parts: Parts, linears: dict[Key, nn.Module]) -> LoadedBlock:
        layer = copy_layer(self._meta_model.layers[index])
        for path, part in parts.items():
            put(layer, path, part)
        experts = None
        if any(module.is_routed for module in block.modules):
            path = self.architecture.runnable.experts_path
            experts = RoutedExperts(linears, self.architecture.experts, layer.get_submodule(path))
            put(layer, path, experts)

        def compute(hidden: Tensor, hook: CacheHook | None) -> Tensor:
            if (shape := hidden.shape[:2]) not in self._arguments:
                self._arguments[shape] = self._meta_model.arguments(torch.zeros(shape, dtype=torch.long))
            if not self._handover:
                output = call_layer(layer, hidden, with_values(self._arguments[shape][index], {}, index), hook)
                return output if isinstance(output, Tensor) else output[0]
            values, slots = unpack(self._handover[index], hidden), self._handover[index + 1]
            given = with_values(self._arguments[shape][index], values, index)
            return pack(slots, values_after(values, given, call_layer(layer, values[HIDDEN], given, hook), slots))

        return LoadedBlock(compute, self.device, linears, experts, dtype=self._dtype)


def copy_layer(layer: nn.Module) -> nn.Module:
    configs = (part.config for part in layer.modules() if hasattr(part, "config"))
    return copy.deepcopy(layer, {id(config): config for config in configs}).eval()


def call_layer(
    layer: nn.Module, hidden: Tensor, arguments: Arguments, hook: CacheHook | None
) -> Tensor | tuple[Tensor, ...]:
    """Runs a layer. `hook` sees its keys and values on their way into the KV cache."""
    if hook:
        name = "layer_past" if "layer_past" in inspect.signature(layer.forward).parameters else "past_key_values"
        arguments = arguments | {name: CacheTap(hook)}
    output: Tensor | tuple[Tensor, ...] = layer(hidden, **arguments)
    return output


def _extra_logits(linears: list[nn.Module], hidden: Tensor) -> Tensor:
    """The logits of an extra head, which is some residual SiLU blocks and then a linear."""
    for linear in linears[:-1]:
        hidden = hidden + nn.functional.silu(linear(hidden))
    logits: Tensor = linears[-1](hidden.flatten(0, -2))
    return logits


def _placed(modules: list[Module], linears: Mapping[Key, nn.Module]) -> dict[str, nn.Module]:
    """The linears by their paths in the class, which may have three where the files have one, or the reverse."""
    wanted: dict[str, list[nn.Module]] = {}
    for module in modules:
        linear = linears[module.key]
        parts = split(linear, [span.size for span in module.rows]) if len(module.places) > 1 else [linear]
        for place, part in zip(module.places, parts, strict=True):
            wanted.setdefault(place, []).append(part)
    return {place: Joined(parts) if len(parts) > 1 else parts[0] for place, parts in wanted.items()}
