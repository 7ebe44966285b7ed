"""Holds all blocks of a model at once, and generates text with its KV cache."""

import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Architecture, Block, Key
from ..formats.quantize import BlockTensors
from .adapters import CacheHook, CacheTap
from .declared.own_decoder import OwnDecoder
from .experts import RoutedExperts
from .meta_model import Lookup, build_on_meta, ones_without_memory, put, transformers_silenced
from .runner import LoadedBlock, Parts, Runner

_CACHE_NAMES = ("past_key_values", "cache_params")  # the second is that of state-space models


class WholeModel(Runner):
    """A runner that puts each loaded block into the model's own class, where it stays. Its blocks do not run alone."""

    def __init__(self, architecture: Architecture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(architecture, device, dtype)
        runnable = architecture.runnable
        self._model: Any = OwnDecoder(architecture) if runnable.is_own else build_on_meta(runnable, device)
        for name, parameter in list(self._model.named_parameters(remove_duplicate=False)):
            put(self._model, name, ones_without_memory(parameter, device))
        self._layers = list(self._model.get_submodule(runnable.layers_path).children())

    def load_embeddings(self, tensors: BlockTensors) -> None:
        """Puts in what comes before the layers. A table keeps its type, and only the rows that it gives are cast."""
        modules = self.architecture.embeddings
        for path, part in self._parameters((module for module in modules if module.kind != "table"), tensors).items():
            put(self._model, path, part)
        for module in (module for module in modules if module.kind == "table"):
            table = self._model.get_submodule(module.places[0])
            weight = tensors[module.key]["weight"].to(self.device)
            if type(table) is nn.Embedding:
                table.register_forward_hook(lambda _, arguments, rows: rows.float())
            else:  # it scales its rows, and would do so in the table's type
                weight = weight.float()
            put(table, "weight", weight)

    def greedy(self, prompt: list[int], repetition_penalty: float = 1) -> Iterator[int]:
        """Yields the likeliest next token for as long as it is asked. A class without a cache reads all again."""
        tokens, cache = list(prompt), dict[str, Any]()
        while True:
            with torch.no_grad(), transformers_silenced():
                fed = torch.tensor([tokens[-1:] if cache else tokens], device=self.device)
                output = self._model(input_ids=fed, use_cache=True, **cache)
                cache = {name: kept for name in _CACHE_NAMES if (kept := getattr(output, name, None)) is not None}
                logits = output[0][0, -1, : self.architecture.vocabulary].clone()
                seen = logits[tokens]
                logits[tokens] = torch.where(seen < 0, seen * repetition_penalty, seen / repetition_penalty)
            tokens.append(int(logits.argmax()))
            yield tokens[-1]

    def embed(self, tensors: BlockTensors, tables: Mapping[Key, Lookup], tokens: Tensor) -> Iterator[Tensor]:
        raise TypeError("a whole model embeds its tokens itself")

    def head_input(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        raise TypeError("a whole model gives only tokens")

    def _load_head(
        self, block: Block, tensors: BlockTensors, parts: Parts, linears: dict[Key, nn.Module]
    ) -> LoadedBlock:
        for path, part in parts.items():
            put(self._model, path, part)
        linears["head"].register_forward_pre_hook(lambda _, arguments: arguments[0][:, -1:])
        return LoadedBlock(_not_alone, self.device, linears)

    def _load_layer(self, block: Block, index: int, parts: Parts, linears: dict[Key, nn.Module]) -> LoadedBlock:
        layer = self._layers[index]
        for path, part in parts.items():
            put(layer, path, part)
        if any(module.is_routed for module in block.modules):
            path = self.architecture.runnable.experts_path
            put(layer, path, RoutedExperts(linears, self.architecture.experts, layer.get_submodule(path)))
        loaded = LoadedBlock(_not_alone, self.device, linears)
        layer.register_forward_pre_hook(partial(_with_cache_hook, loaded), with_kwargs=True)
        return loaded


def _not_alone(hidden: Tensor, hook: CacheHook | None) -> Tensor:
    raise TypeError("a block of a whole model runs only within that model")


class _HookedCache:
    """A KV cache whose keys and values pass through a hook on their way in."""

    def __init__(self, cache: Any, hook: CacheHook) -> None:
        self._cache, self._hook = cache, hook

    def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> Any:
        return self._cache.update(*self._hook(keys, values), *more, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _with_cache_hook(
    loaded: LoadedBlock, layer: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A layer's arguments, with the block's hook in front of its cache."""
    if not (hook := loaded.cache_hook):
        return None
    names = list(inspect.signature(layer.forward).parameters)
    given = dict(zip(names, positional, strict=False)) | named
    name = "layer_past" if "layer_past" in names else "past_key_values"
    return (), given | {name: CacheTap(hook) if given.get(name) is None else _HookedCache(given[name], hook)}
