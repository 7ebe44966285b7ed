"""Describes a module of stacked experts as separate linears, whichever way the files store them."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from ...architecture import Key, Module, Role, Span, WeightRef
from ..experts import RoutedExperts, activation_of
from ..meta_model import put
from ..runner import copy_layer
from .probes import wide_factors
from .stored_names import Rearranged, StoredNames


@dataclass(frozen=True)
class Stacks:
    """How transformers' class holds a layer's experts: in two tensors, each with an axis for the experts."""

    module: Any
    first: str  # "gate_up_proj", or "up_proj" where there is no gate
    count: int
    hidden: int
    intermediate_size: int
    is_transposed: bool  # each matrix is [in, out]
    alternates: bool  # gate and up rows take turns
    has_bias: bool

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """The layout that transformers' flags give, or None for a module that holds no stacked experts."""
        stacks = {name: tensor for name, tensor in module.named_parameters(recurse=False) if tensor.ndim == 3}
        if stacks.keys() not in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}):
            return None
        first = "gate_up_proj" if "gate_up_proj" in stacks else "up_proj"
        count, rows, columns = stacks["down_proj"].shape
        # Llama 4's class has no flags, but its shapes tell.
        is_transposed = getattr(module, "is_transposed", stacks[first].shape[1:] == (columns, 2 * rows))
        hidden, size = (columns, rows) if is_transposed else (rows, columns)
        alternates, has_bias = not getattr(module, "is_concatenated", True), hasattr(module, "down_proj_bias")
        return cls(module, first, count, hidden, size, is_transposed, alternates, has_bias)

    @property
    def takes_copies(self) -> bool:
        """Whether it gets a weighted copy of the input for each expert, and not the router's choices."""
        return len(inspect.signature(self._own_forward).parameters) == 2

    @property
    def _own_forward(self) -> Any:
        return getattr(type(self.module).forward, "__wrapped__", type(self.module).forward)

    @property
    def _first_roles(self) -> tuple[Role, ...]:
        if self.first == "up_proj":
            return ("gate_proj",)
        return ("gate_up_proj",) if self.alternates else ("gate_proj", "up_proj")

    def modules(self, path: str, names: StoredNames) -> Iterator[Module]:
        """Every expert's linears. `path` is the module's in the class; the results are named as in the output."""
        self._check()
        first = [self._linear(role) for role in self._first_roles]
        down = names.sources(f"{path}.down_proj")
        if len(down) == 1 and ".experts.0." not in down[0] and down[0] in names.stored:
            own = [
                *self._in_stack(first, path, self.first, names),
                *self._in_stack([self._linear("down_proj")], path, "down_proj", names),
            ]
        else:
            own = self._apart([*first, self._linear("down_proj")], path, names)
        for expert in range(self.count):
            for module in own:
                refs = tuple(ref._replace(expert=expert) for ref in module.stored_in)
                yield replace(module, path=module.path.format(expert), expert=expert, stored_in=refs)

    def up_can_absorb(self) -> bool:
        """Whether scaling the rows of `up_proj` scales the input of `down_proj` alike. A clamp spoils that."""
        if "up_proj" not in self._first_roles:
            return False
        (gate, up), factors, function = torch.randn(2, 4, 64), wide_factors(64), activation_of(self.module)
        expected = function(torch.cat((gate, up), -1)) * factors
        return torch.allclose(function(torch.cat((gate, up * factors), -1)), expected, rtol=1e-4, atol=1e-12)

    def _linear(self, role: Role) -> Module:
        hidden, size = Span("whole", self.hidden), Span("fixed_intermediate", self.intermediate_size)
        if role == "down_proj":
            return Module(role, "", "linear", (hidden,), size, bias=self.has_bias)
        rows = (size._replace(size=2 * size.size),) if role == "gate_up_proj" else (size,)
        return Module(role, "", "linear", rows, hidden, bias=self.has_bias)

    def _output_name(self, module: Module) -> str:
        return "up_proj" if (self.first, module.role) == ("up_proj", "gate_proj") else module.role

    def _in_stack(self, modules: list[Module], path: str, stack: str, names: StoredNames) -> Iterator[Module]:
        if len(found := names.sources(f"{path}.{stack}")) != 1:
            raise Rearranged(f"transformers rearranges {path}.{stack} as it loads it")
        rows, columns = sum(module.shape[0] for module in modules), modules[0].shape[1]
        # transformers transposes a stack that is stored the other way round, but cannot tell that of a square one.
        shape = names.stored[found[0]][1] if found[0] in names.stored else ()
        own = (self.count, columns, rows) if self.is_transposed else (self.count, rows, columns)
        is_turned = shape != own and shape == (own[0], own[2], own[1])
        whole = WeightRef(found[0], shape if is_turned else own, transposed=self.is_transposed != is_turned)
        bias = [WeightRef(names.of(f"{path}.{stack}_bias"), (self.count, rows))] if self.has_bias else []
        for number, module in enumerate(modules):
            part = range(number * module.shape[0], (number + 1) * module.shape[0]) if len(modules) > 1 else None
            refs = tuple(ref._replace(rows=part) for ref in (whole, *bias))
            yield replace(module, path=f"{_parent(found[0], path)}.{{}}.{self._output_name(module)}", stored_in=refs)

    def _apart(self, modules: list[Module], path: str, names: StoredNames) -> list[Module]:
        stored = [*names.sources(f"{path}.{self.first}"), *names.sources(f"{path}.down_proj")]
        if len(stored) == len(modules) and all(".experts.0." in name for name in stored):
            paths = [name.removesuffix(".weight").replace(".experts.0.", ".experts.{}.") for name in stored]
        else:  # as we write them for a class that loads only stacks; or they are missing
            parent = _parent(next(iter(stored), path), path)
            paths = [f"{parent}.{{}}.{self._output_name(module)}" for module in modules]
        return [replace(module, path=own) for module, own in zip(modules, paths, strict=True)]

    def _check(self) -> None:
        """Raises unless our loop over separate experts computes what the class's own forward pass does."""
        small, size, roles = copy_layer(self.module), 2, self._first_roles
        height = size if self.first == "up_proj" else 2 * size
        matrices = {
            self.first: torch.randn(self.count, height, self.hidden),
            "down_proj": torch.randn(self.count, self.hidden, size),
        }
        biases = {name: torch.randn(matrix.shape[:2]) * self.has_bias for name, matrix in matrices.items()}
        linears: dict[Key, Any] = {}
        for name, stack in matrices.items():
            put(small, name, stack.mT.contiguous() if self.is_transposed else stack)
            if self.has_bias:
                put(small, f"{name}_bias", biases[name])
            own = roles if name == self.first else ("down_proj",)
            for expert in range(self.count):
                for role, *parts in zip(
                    own, stack[expert].chunk(len(own)), biases[name][expert].chunk(len(own)), strict=True
                ):
                    linears[f"{role}.{expert}"] = lambda inputs, parts=parts: nn.functional.linear(inputs, *parts)
        inputs = [torch.randn(2, self.hidden), torch.tensor([[0], [self.count - 1]]), torch.rand(2, 1)]
        if self.takes_copies:
            inputs = [torch.randn(self.count, self.hidden) * (torch.arange(self.count) % 2)[:, None]]
        expected, found = self._own_forward(small, *inputs), RoutedExperts(linears, self.count, small)(*inputs)
        if (found - expected).norm() > 1e-3 * expected.norm():
            raise Rearranged("its experts are not plain MLPs")


def _parent(stored: str, path: str) -> str:
    """The experts' path in the files. Granite's stacks lie beside the module that they are loaded into."""
    return stored.partition(".experts.")[0] + ".experts" if ".experts." in stored else path
