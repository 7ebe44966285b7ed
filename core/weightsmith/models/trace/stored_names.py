"""transformers renames some tensors as it loads them, and stacks experts. This is the way back to the files' names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ...architecture import Module, Role, Span
from ...errors import Refused

GATED_STACKS, PLAIN_STACKS = {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}
_EXPERT_ROLES: dict[str, Role] = {
    **dict.fromkeys(("gate_proj", "w1"), "gate_proj"),
    **dict.fromkeys(("up_proj", "w3"), "up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
}


class StoredNames:
    def __init__(self, model: Any, stored_types: Mapping[str, str]) -> None:
        """`stored_types` has the commonest type under "", and by name each tensor that is stored in another."""
        self._model, self._types = model, stored_types
        self._state = state = {name: tensor.to("meta").clone() for name, tensor in model.state_dict().items()}
        plain = {name: tensor for name, tensor in state.items() if tensor.ndim < 3}
        found = [revert_weight_conversion(model, plain), *map(self._revert, state.keys() - plain.keys())]
        stored = {id(tensor): name for reverted in found for name, tensor in reverted.items()}
        self.renamed = {name: stored[id(tensor)] for name, tensor in state.items() if id(tensor) in stored}

    def _revert(self, name: str) -> dict[str, Tensor]:
        if name.endswith(("up_proj", "down_proj")):  # two experts show the pattern, and hundreds would take long
            small = self._state[name][:2]
            reverted: dict[str, Tensor] = revert_weight_conversion(self._model, {name: small})
            return {key: self._state[name] if value is small else value for key, value in reverted.items()}
        return dict(revert_weight_conversion(self._model, {name: self._state[name]}))

    def of(self, name: str) -> str:
        if name not in self.renamed:
            cause = f"transformers rearranges {name} as it loads it, which the general path cannot follow."
            raise Refused(cause, "Use a tool that loads the whole model.")
        return self.renamed[name]

    def module(self, path: str) -> str:
        return self.of(f"{path}.weight").removesuffix(".weight")

    def tensor(self, name: str, like: Tensor) -> Module:
        # A router's bias or a decay rate is tiny, and 16 bits would change which experts run or how long a state lasts.
        stored = self.of(name)
        is_small = like.ndim < 2 and not name.endswith(".weight")
        kept = "F32" if is_small and self._types.get(stored, self._types.get("")) == "F32" else self.kept_type(name)
        kept = kept or (None if like.is_floating_point() else "I64")
        return Module("other", stored, "tensor", runs_as=(name,), dimensions=tuple(like.shape), kept_type=kept)

    def kept_type(self, name: str) -> str | None:
        """The type of a tensor that is not cast: it is stored in one of its own, or transformers keeps it wide."""
        wide = {*self._model._keep_in_fp32_modules, *self._model._keep_in_fp32_modules_strict}
        is_wide = self._types.get("") == "F32" and any(re.search(part.replace("*", ".*"), name) for part in wide)
        return self._types.get(self.of(name), "F32" if is_wide else None)

    def experts(self, path: str, stacks: set[str]) -> Iterator[Module]:
        """The matrices of a module that stacks experts which the files keep apart."""
        count = len(self._state[f"{path}.down_proj"])
        for stacked in sorted(stacks, reverse=True):
            for stored, tensor in self._revert(f"{path}.{stacked}").items():
                match = re.fullmatch(r"(.*)\.(\d+)\.(\w+)\.weight", stored)
                if not match or match[3] not in _EXPERT_ROLES:
                    self.of(f"{path}.{stacked}")
                elif match[2] == "0":
                    role = "gate_proj" if stacked == "up_proj" else _EXPERT_ROLES[match[3]]
                    rows = (Span("whole", tensor.shape[0]),)
                    columns = Span("fixed_intermediate" if role == "down_proj" else "whole", tensor.shape[1])
                    for n in range(count):
                        yield Module(role, f"{match[1]}.{n}.{match[3]}", "linear", rows, columns, expert=n)
