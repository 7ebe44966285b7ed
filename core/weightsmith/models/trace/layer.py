"""The general path within a layer: which matrices are linears, which read one input, and which norm can rescale it."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...architecture import InputGroup, Key, Layer, Module, Role, Span
from ..adapters import CacheHook
from ..meta_model import Arguments, not_layer_by_layer, put
from ..runner import call_layer, copy_layer
from .probes import NoExperts, Probe, absorbing_offset, check_experts, fills_cache
from .stored_names import GATED_STACKS, PLAIN_STACKS, StoredNames

_ROLES: dict[str, Role] = {"k_proj": "key", "v_proj": "value"}
_ROUTER = re.compile(r"router|(^|\.)(gate|shared_expert_gate|wg)$")
_SPLIT_BY_INPUT = re.compile(r"(o_proj|out_proj|c_proj|dense|down_proj|fc2|w2|4h_to_h)$")
_FEWEST_QUANTIZED_ROWS = 32


def trace_layers(
    layers: list[nn.Module], arguments: list[Arguments], names: StoredNames, path: str, width: int
) -> list["LayerTrace"]:
    """One for each layer; those that are alike share theirs."""
    known: dict[object, LayerTrace] = {}
    surveys = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for index, (layer, given) in enumerate(zip(layers, arguments, strict=True)):
            kind = (type(layer), *((name, tensor.shape) for name, tensor in layer.state_dict().items()))
            # An empty mapping may be state that one layer fills for another, so each layer is tried without it.
            fresh = {key: copy.copy(value) for key, value in given.items() if isinstance(value, Mapping) and not value}
            if kind not in known or fresh:
                known.setdefault(kind, LayerTrace(layer, given | fresh, names, f"{path}.{index}.", width))
            surveys.append(known[kind])
    return surveys


class LayerTrace:
    def __init__(self, original: nn.Module, arguments: Arguments, names: StoredNames, prefix: str, width: int) -> None:
        self._original, self._arguments, self._names, self._prefix = original, arguments, names, prefix
        self._hidden = torch.randn(2, 4, width)
        self._stand_in = copy_layer(original)
        self._probes: dict[str, Probe] = {}
        self._experts: list[Module] = []
        self.experts_path = ""
        self._replace_large_parts()

        norms = {path: part for path, part in self._stand_in.named_modules() if _is_norm(part)}
        norm_outputs: dict[str, Tensor] = {}
        for path, part in norms.items():
            part.register_forward_hook(lambda _, __, output, path=path: norm_outputs.update({path: output}))
        self._expected = self._run(None)
        self._modules = {path: self._linear(path) for path, probe in self._probes.items() if probe.inputs is not None}
        readers: dict[tuple[int, int], list[str]] = {}
        for path, probe in self._probes.items():
            if probe.inputs is not None:
                readers.setdefault((probe.inputs.data_ptr(), probe.in_features), []).append(path)
        self._modules |= {path: self._norm(path, part) for path, part in norms.items()}
        producers = {output.data_ptr(): path for path, output in norm_outputs.items() if isinstance(output, Tensor)}
        input_groups = [self._feed(paths, producers.get(address)) for (address, _), paths in readers.items()]

        owners = {*self._modules, *([self.experts_path] if self._experts else [])}
        rest = {name: tensor for name, tensor in original.state_dict().items() if name.rpartition(".")[0] not in owners}
        others = [self._local(names.tensor(prefix + name, tensor)) for name, tensor in rest.items()]
        self.layer = Layer(
            (*self._modules.values(), *self._experts, *others), (*input_groups, *_expert_feeds(self._experts))
        )
        self.experts = len({module.expert for module in self._experts})
        self.has_cache = {"key", "value"} <= self.layer.by_key.keys() and fills_cache(self._run)
        large = (name for name, tensor in rest.items() if tensor.ndim > 1 and tensor.numel() >= width**2 / 4)
        self.left_in_floats = [name for name in large if not _ROUTER.search(name.rpartition(".")[0])]

    def _run(self, hook: CacheHook | None) -> Tensor:
        return call_layer(self._stand_in, self._hidden.clone(), self._arguments, hook)

    def _replace_large_parts(self) -> None:
        for path, part in list(self._stand_in.named_modules()):
            stacks = {name for name, tensor in part.named_parameters(recurse=False) if tensor.ndim == 3}
            if type(part).forward is nn.Linear.forward or isinstance(part, Conv1D):
                shape = part.get_parameter("weight").shape
                self._probes[path] = Probe(part, *(reversed(shape) if isinstance(part, Conv1D) else shape))
                put(self._stand_in, path, self._probes[path])
            elif stacks and "Experts" in type(part).__name__:
                put(self._stand_in, path, NoExperts())
                is_stored_apart = f"{self._prefix}{path}.down_proj" not in self._names.renamed
                if stacks in (GATED_STACKS, PLAIN_STACKS) and is_stored_apart:
                    check_experts(part)
                    self.experts_path = path
                    self._experts = list(map(self._local, self._names.experts(self._prefix + path, stacks)))
        for name, parameter in list(self._stand_in.named_parameters()):
            random = 0.5 + torch.rand(parameter.shape) if parameter.ndim < 2 else torch.randn(parameter.shape) / 20
            put(self._stand_in, name, random)

    def _feed(self, paths: list[str], norm: str | None) -> InputGroup:
        """Runtimes fuse only linears that have one parent."""
        fused: dict[str, list[Key]] = {}
        for path in paths:
            module = self._modules[path]
            fused.setdefault(path if module.kind == "small" else path.rpartition(".")[0], []).append(module.key)
        input_group = InputGroup(tuple(map(tuple, fused.values())), None)
        if norm is None:
            return input_group
        probes = [self._probes[path] for path in paths]
        if (offset := absorbing_offset(self._stand_in.get_submodule(norm), probes, self._run, self._expected)) is None:
            return input_group
        self._modules[norm] = replace(self._modules[norm], offset=offset)
        return replace(input_group, prev_op=self._modules[norm].key)

    def _linear(self, path: str) -> Module:
        probe, transposed = self._probes[path], isinstance(self._original.get_submodule(path), Conv1D)
        is_small = _ROUTER.search(path) or probe.out_features < _FEWEST_QUANTIZED_ROWS or probe.out_features % 2
        module = Module(
            _ROLES.get(path.removeprefix("self_attn."), "other"),
            self._names.module(self._prefix + path),
            "small" if is_small and not transposed else "linear",
            (Span("whole", probe.out_features),),
            Span("fixed_intermediate" if _SPLIT_BY_INPUT.search(path) else "whole", probe.in_features),
            bias=probe.bias is not None,
            transposed=transposed,
            runs_as=(path,),
        )
        return self._local(self._uncast(module) if module.kind == "small" else module)

    def _uncast(self, module: Module) -> Module:
        is_wide = self._names.kept_type(f"{self._prefix}{module.places[0]}.weight") == "F32"
        return replace(module, kept_type="F32") if is_wide else module

    def _norm(self, path: str, part: nn.Module) -> Module:
        rows, bias = (Span("whole", len(part.get_parameter("weight"))),), getattr(part, "bias", None) is not None
        return self._local(
            self._uncast(
                Module("other", self._names.module(self._prefix + path), "norm", rows, bias=bias, runs_as=(path,))
            )
        )

    def _local(self, module: Module) -> Module:
        """Named from its layer."""
        _, number, path = module.path.partition(f".{self._prefix.split('.')[-2]}.")
        if not number:
            raise not_layer_by_layer(f"{module.path} is stored outside its layer")
        return replace(module, path=path, runs_as=tuple(place.removeprefix(self._prefix) for place in module.runs_as))


def _is_norm(part: nn.Module) -> bool:
    own = dict(part.named_parameters())
    return "weight" in own and own["weight"].ndim == 1 and part.state_dict().keys() <= {"weight", "bias"}


def _expert_feeds(experts: list[Module]) -> Iterator[InputGroup]:
    inputs: dict[object, list[Key]] = {}
    for module in experts:
        if module.role != "down_proj":
            inputs.setdefault(module.expert, []).append(module.key)
    if inputs:
        yield InputGroup(tuple(map(tuple, inputs.values())), None)
    # Not every model multiplies by the linear branch as it is, so that absorbs nothing.
    yield from (InputGroup(((module.key,),), None) for module in experts if module.role == "down_proj")
