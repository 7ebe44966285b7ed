"""Finds what passes between a model's layers, by running all of them with stand-ins for their large parts."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ...architecture import Slot
from ..adapters import CacheHook
from ..handover import HIDDEN, Values, is_store, shared_values, with_values
from ..meta_model import Arguments, MetaModel, NotLayerByLayer
from ..runner import call_layer
from .layer import Call

# Two batches whose sizes all differ, so that each axis of a tensor shows what it counts.
_TOKENS, _MORE_TOKENS = torch.arange(2, 17).view(3, 5), torch.arange(2, 16).view(2, 7)


@dataclass(frozen=True)
class _Entrance:
    """What one layer is given: the arguments that depend only on the batch's shape, and the values that do not."""

    arguments: Arguments
    values: Values

    def call(self, index: int) -> Call:
        def run(layer: nn.Module, hook: CacheHook | None) -> Tensor:
            given = with_values(self.arguments, self.values, index)
            output = call_layer(layer, self.values[HIDDEN].clone(), given, hook)
            stores = {name: given[name] for name, value in self.arguments.items() if is_store(value)}
            read_later = [value for key, value in shared_values(stores).items() if key not in self.values]
            return torch.cat(
                [(output if isinstance(output, Tensor) else output[0]).flatten(), *map(torch.flatten, read_later)]
            )

        return run


def trace_handover(
    meta_model: MetaModel, probed_layer: Callable[[int], nn.Module], width: int
) -> tuple[tuple[tuple[Slot, ...], ...], list[Call]]:
    """The slots before each layer and before the head, and for each layer a way to run it on fitting inputs.

    There are no slots if only hidden states [batch, positions, width] pass between the layers.
    """
    hidden, arguments, from_tokens, from_layers = _arguments(meta_model, _TOKENS)
    has_store = any(is_store(value) for given in arguments for value in given.values())
    if hidden.shape == (*_TOKENS.shape, width) and not (from_tokens or any(from_layers) or has_store):
        values = {HIDDEN: torch.randn(hidden.shape)}
        return (), [_Entrance(given, values).call(index) for index, given in enumerate(arguments)]
    first, second = (_run_all(meta_model, probed_layer, tokens) for tokens in (_TOKENS, _MORE_TOKENS))
    handover = tuple(
        tuple(_slot(key, value, other.values[key]) for key, value in one.values.items())
        for one, other in zip(first, second, strict=True)
    )
    if any(
        sum(-1 in slot.shape for slot in slots) > 1 or any(slot.shape.count(-1) > 1 for slot in slots)
        for slots in handover
    ):
        raise NotLayerByLayer("its layers pass on several tensors that grow with the square of the length")
    is_plain = hidden.shape == (*_TOKENS.shape, width) and all(len(slots) == 1 for slots in handover)
    return () if is_plain else handover, [entrance.call(index) for index, entrance in enumerate(first[:-1])]


def _arguments(meta_model: MetaModel, tokens: Tensor) -> tuple[Tensor, list[Arguments], Values, list[list[str]]]:
    """The first hidden states and each layer's arguments; those that follow from the tokens; and the names of those
    that are results of the layer before.
    """
    meta_model.extra_value = marker = object()
    (hidden, one), (_, other) = (meta_model.layer_inputs(ids, {}, {}) for ids in (tokens, tokens.flip(1) + 1))
    meta_model.extra_value = None
    from_tokens: Values = {}
    for index, (given, again) in enumerate(zip(one, other, strict=True)):
        for name, value in given.items():
            pairs = zip(tree_leaves(value), tree_leaves(again[name]), strict=True)
            if any(isinstance(a, Tensor) and not torch.equal(a, b) for a, b in pairs):
                if not isinstance(value, Tensor):
                    raise NotLayerByLayer(f"its layers get the tokens by way of {name}")
                from_tokens["tokens", name, index] = value
    from_layers = [[name for name, value in given.items() if value is marker] for given in one]
    plain = [{name: None if value is marker else value for name, value in given.items()} for given in one]
    return hidden, plain, from_tokens, from_layers


def _run_all(meta_model: MetaModel, probed_layer: Callable[[int], nn.Module], tokens: Tensor) -> list[_Entrance]:
    """Runs every layer in turn, and returns what each was given and, at the end, what the head is given."""
    hidden, arguments, from_tokens, from_layers = _arguments(meta_model, tokens)
    values: Values = {HIDDEN: torch.randn(hidden.shape)}
    entrances, reads = [], []
    for index, given in enumerate(arguments):
        values |= {key: value for key, value in from_tokens.items() if key[2] >= index}
        entrances.append(_Entrance(given, values))
        filled, read = with_values(given, values, index), set[tuple[str, Any]]()
        for name in (name for name, value in given.items() if is_store(value)):
            filled[name] = _watched(filled[name], name, read)
        output = call_layer(probed_layer(index), values[HIDDEN].clone(), filled, None)
        reads.append(set(read))
        results: Sequence[Any] = [output] if isinstance(output, Tensor) else output
        stores = {name: filled[name] for name, value in given.items() if is_store(value)}
        values = {HIDDEN: results[0]} | shared_values(stores)
        if names := from_layers[index + 1] if index + 1 < len(arguments) else []:
            if len(names) > 1 or len(results) != 2:
                raise NotLayerByLayer("its layers pass several results on to each other")
            values |= {("output", names[0], 1): results[1]} if isinstance(results[1], Tensor) else {}
    entrances.append(_Entrance({}, {HIDDEN: values[HIDDEN]}))
    return list(_without_unread(entrances, reads))


def _watched(store: Any, name: str, read: set[tuple[str, Any]]) -> Any:
    """A copy of a shared mapping that notes which of its entries are read."""

    def noting(method: str) -> Callable[..., Any]:
        def look_up(self: Any, key: Any, *default: Any) -> Any:
            read.add((name, key))
            return getattr(type(store), method)(self, key, *default)

        return look_up

    watched = type("Watched", (type(store),), {method: noting(method) for method in ("__getitem__", "get")})()
    watched.update(copy.copy(store))
    return watched


def _without_unread(entrances: list[_Entrance], reads: list[set[tuple[str, Any]]]) -> Iterator[_Entrance]:
    for index, entrance in enumerate(entrances):
        wanted = set().union(*reads[index:])
        kept = {key: value for key, value in entrance.values.items() if key[0] != "shared" or key[1:3] in wanted}
        yield _Entrance(entrance.arguments, kept)


def _slot(key: tuple[Any, ...], value: Tensor, other: Tensor) -> Slot:
    sizes = list(zip(value.shape, other.shape, strict=True))
    batch, positions = zip(_TOKENS.shape, _MORE_TOKENS.shape, strict=True)
    if batch not in sizes or positions not in sizes:
        raise NotLayerByLayer("its layers pass on a tensor that does not have a part for each token")
    axes = sizes.index(batch), sizes.index(positions)
    shape = tuple(one if one == two else -1 for axis, (one, two) in enumerate(sizes) if axis not in axes)
    return Slot(key[0], key[1:], axes, shape, str(value.dtype).removeprefix("torch."))
