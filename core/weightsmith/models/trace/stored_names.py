"""Finds which stored tensors each parameter of transformers' class is loaded from, by transformers' own rules."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ...architecture import Module

# The type and shape of each stored tensor. Of experts that are stored apart, only the first is listed.
Stored = Mapping[str, tuple[str, tuple[int, ...]]]
LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")


class Rearranged(Exception):
    """transformers reshapes a parameter as it loads it, in a way that cannot be followed a layer at a time."""


class StoredNames:
    def __init__(self, model: Any, stored: Stored, usual_type: str) -> None:
        """Without `stored`, the files are taken to be those that transformers would save."""
        self._model, self._usual_type = model, usual_type
        self.state: dict[str, Tensor] = {name: tensor.to("meta").clone() for name, tensor in model.state_dict().items()}
        self.stored = stored or {name: (usual_type, shape) for name, shape in self.saved_shapes.items()}
        self._sources: dict[str, list[str]] = {}
        self._operations: dict[str, list[Any]] = {}
        rules = get_model_conversion_mapping(model)
        self.converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._follow([rule for rule in rules if isinstance(rule, loading.WeightRenaming)])

    def _follow(self, renamings: list[Any]) -> None:
        prefix, found = self._model.base_model_prefix, []
        by_pattern = {pattern: rule for rule in self.converters for pattern in rule.source_patterns}
        for stored in sorted(self.stored, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(stored, renamings, self.converters, prefix, self.state)
            if name not in self.state:
                name, pattern = loading.rename_source_key(stored, [], [], prefix, self.state)
            found.append((by_pattern[pattern].source_patterns.index(pattern) if pattern else 0, name, stored))
            self._operations[name] = by_pattern[pattern].operations if pattern else []
        for _, name, stored in sorted(found, key=lambda match: match[0]):
            self._sources.setdefault(name, []).append(stored)

    @cached_property
    def _saved(self) -> dict[str, Tensor]:
        """What transformers would save. Two experts show the pattern, and hundreds would take long."""
        small = {name: t[:2] if t.ndim == 3 and ".experts." in name else t for name, t in self.state.items()}
        whole = {id(small[name]): tensor for name, tensor in self.state.items()}
        saved = loading.revert_weight_conversion(self._model, small)
        return {name: whole.get(id(tensor), tensor) for name, tensor in saved.items() if not LATER_EXPERT.search(name)}

    @property
    def saved_shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors that transformers would save. A stack that it only transposes is given as the class has it."""
        stacks = {
            name.split(".layers.")[-1]: t for name, t in self.state.items() if t.ndim == 3 and ".experts." in name
        }
        return {name: tuple(stacks.get(name.split(".layers.")[-1], t).shape) for name, t in self._saved.items()}

    @cached_property
    def _usual_names(self) -> dict[str, str]:
        saved = {id(tensor): name for name, tensor in self._saved.items()}
        return {name: saved[id(tensor)] for name, tensor in self.state.items() if id(tensor) in saved}

    def sources(self, name: str) -> list[str]:
        """The stored tensors of a parameter. If the files lack it, that is its usual name, which is then missed."""
        return self._sources.get(name) or ([self._usual_names[name]] if name in self._usual_names else [])

    def of(self, name: str) -> str:
        """The one stored tensor that is a parameter as it is."""
        if len(found := self.sources(name)) != 1 or self._operations.get(name):
            raise Rearranged(f"transformers rearranges {name} as it loads it")
        return found[0]

    def module(self, path: str) -> str:
        return self.of(f"{path}.weight").removesuffix(".weight")

    def tensors(self, name: str) -> list[Module]:
        """A parameter that is no linear or norm, as one module or as the parts that are stacked to give it."""
        operations, like = self._operations.get(name), self.state[name]
        if not operations:
            return [self._tensor(name, self.of(name), tuple(like.shape))]
        if not (len(operations) == 1 and isinstance(operations[0], loading.Concatenate) and operations[0].dim == 0):
            raise Rearranged(f"transformers rearranges {name} as it loads it")
        return self.as_stored(name)

    def as_stored(self, name: str) -> list[Module]:
        """The tensors that a parameter is made from, as the files have them, for copying them without running it."""
        own = tuple(self.state[name].shape)
        is_plain = not self._operations.get(name)
        return [
            self._tensor(name, stored, own if is_plain else self.stored[stored][1]) for stored in self.sources(name)
        ]

    def _tensor(self, name: str, stored: str, shape: tuple[int, ...]) -> Module:
        # A router's bias or a decay rate is tiny, and 16 bits would change which experts run or how long a state lasts.
        like = self.state[name]
        is_small = like.ndim < 2 and not name.endswith(".weight")
        kept = "F32" if is_small and self._type(stored) == "F32" else self._kept_type(name, stored)
        kept = kept or (None if like.is_floating_point() else "I64")
        return Module("other", stored, "tensor", runs_as=(name,), dimensions=shape, kept_type=kept)

    def is_kept_wide(self, name: str) -> bool:
        return self._kept_type(name, self.of(name)) == "F32"

    def _type(self, stored: str) -> str:
        return self.stored[stored][0] if stored in self.stored else self._usual_type

    def _kept_type(self, name: str, stored: str) -> str | None:
        """The type of a tensor that is not cast: it is stored in one of its own, or transformers keeps it wide."""
        if self._type(stored) != self._usual_type:
            return self._type(stored)
        wide = {*self._model._keep_in_fp32_modules, *self._model._keep_in_fp32_modules_strict}
        is_wide = self._usual_type == "F32" and any(re.search(part.replace("*", ".*"), name) for part in wide)
        return "F32" if is_wide else None
