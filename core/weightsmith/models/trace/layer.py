"""Traces one layer: which matrices are linears, which of them read one input, and which module can rescale it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...architecture import InputGroup, Key, Layer, LayerCache, Module, Role, Span, SpanKind
from ..adapters import CacheHook
from .experts import Stacks
from .folding import Experiments
from .probes import ExpertsProbe, Probe, Reader, linear_shape, probed
from .stored_names import Rearranged, StoredNames

# Runs a copy of the layer on its traced inputs, and returns all that it gives as one vector.
Call = Callable[[nn.Module, CacheHook | None], Tensor]
_ROLES: dict[str, Role] = {"k_proj": "key", "v_proj": "value"}
_ROUTER = re.compile(r"router|(^|\.)(gate|shared_expert_gate|wg)$")
# The servers keep these in floats, or turn them back into floats: latent attention's second matrix, the few rows that
# steer linear attention, and what picks or compresses the keys of sparse attention.
_FLOATS_IN_SERVERS = re.compile(r"(kv_b_proj|in_proj_(a|b|ba)|\.b_proj)$|(indexer|compressor)\.(?!.*(wq_b|q_b_proj)$)")
# Kimi's linear attention is known by its f_a_proj. vLLM makes one matrix of these and of b_proj, which stays in floats.
_FUSED_WITH_B_PROJ = re.compile(r"\.([qkvg]|f_a)_proj$")
_SPLIT_BY_INPUT = re.compile(r"(o_proj|o_b_proj|out_proj|c_proj|dense|down_proj|output_linear|fc2|w2|4h_to_h)$")
_NOT_SPLIT = re.compile(r"_a_proj|indexer|compressor|per_layer|laurel|altup")
_FUSED_BY_NAME = re.compile(r"[qkv]_proj|(gate|up)_proj|w[13]|q_a_proj|kv_a_proj_with_mqa|in_proj_(qkv|z)")
_FEWEST_QUANTIZED_ROWS, _USUAL_GROUP = 32, 128


class LayerTrace:
    """A layer's modules as its class and the files show them. `experiment` adds what only running it can show."""

    def __init__(self, original: nn.Module, names: StoredNames, prefix: str, width: int) -> None:
        self._original, self._names, self._prefix, self._width = original, names, prefix, width
        self.obstacle: str | None = None
        self.stacks = {path: stacks for path, part in original.named_modules() if (stacks := Stacks.of(part))}
        self._routers = [path for path, part in original.named_modules() if _is_router(path, part, width)]
        self._has_f_a_proj = any(path.endswith(".f_a_proj") for path, _ in original.named_modules())
        self._modules: dict[str, Module] = {}
        self._experts: list[Module] = []
        for path, part in original.named_modules():
            self._add(path, part)
        self._groups = [*self._groups_by_name(), *self._expert_groups()]
        self.cache: LayerCache | None = self._cache_by_name()

    @property
    def layer(self) -> Layer:
        owners = {*self._modules, *(self.stacks if self._experts else ())}
        taken = {f"{path}.{end}" for path in self._routers for end in ("weight", "bias") if path in self._modules}
        rest = (name for name in self._original.state_dict() if name not in taken)
        rest = (name for name in rest if (owner := name.rpartition(".")[0]) not in owners or owner in self._routers)
        others = [self._local(module) for name in rest for module in self._tensors(self._prefix + name)]
        return Layer((*self._modules.values(), *self._experts, *others), tuple(self._groups))

    def probed(self, layer: nn.Module) -> tuple[nn.Module, dict[str, Reader]]:
        """A runnable copy of a layer of this kind, and its stand-ins."""
        return probed(layer, self.stacks, self._routers)

    def fold_nothing_into_values(self) -> None:
        self._groups = [replace(group, prev_op=None) if group.prev_op == "value" else group for group in self._groups]

    def experiment(self, call: Call, head_size: int) -> None:
        """Runs a copy of the layer to find its input groups, the modules that absorb their scales, and its cache."""
        copy, readers = self.probed(self._original)
        norms: dict[int, str] = {}  # by the address of each one's output
        held: list[Tensor] = []
        for path in (path for path, module in self._modules.items() if module.kind == "norm"):

            def note(module: nn.Module, inputs: Any, output: Any, path: str = path) -> None:
                if isinstance(output, Tensor) and len(held) < len(self._modules):
                    held.append(output)  # so that its address is not used again
                    norms[output.data_ptr()] = path

            _real(copy, path, self._routers).register_forward_hook(note)
        experiments = Experiments(lambda: call(copy, None))
        sharing, producers = self._by_input(readers), dict(norms)
        for path in [path for path in self._modules if path in readers and readers[path].inputs is None]:
            del self._modules[path]  # it is never called on text, so it is copied like any other tensor
        self._groups = []
        for (address, width), paths in sharing.items():
            group, norm = self._group(paths), producers.get(address)
            own = [readers[path] for path in paths]
            if (
                norm
                and (offset := experiments.offset_of_norm(_real(copy, norm, self._routers), own, width)) is not None
            ):
                self._modules[norm] = replace(self._modules[norm], offset=offset)
                group = replace(group, prev_op=self._modules[norm].key)
            elif len(paths) == 1:
                group = self._with_absorbing_linear(group, paths[0], readers, experiments, head_size)
            self._groups.append(group)
        self._groups += self._down_groups()
        self._try_cache(lambda hook: call(copy, hook))

    def _add(self, path: str, part: nn.Module) -> None:
        try:
            if path in self.stacks and not self._experts:
                self._experts = list(map(self._local, self.stacks[path].modules(self._prefix + path, self._names)))
            elif shape := linear_shape(part):
                self._modules[path] = self._linear(path, part, *shape)
            elif path in self._routers:
                self._modules[path] = self._linear(path, part, *part.get_parameter("weight").shape)
            elif _is_norm(part):
                rows, bias = (
                    (Span("whole", len(part.get_parameter("weight"))),),
                    getattr(part, "bias", None) is not None,
                )
                self._modules[path] = self._named(Module("other", "", "norm", rows, bias=bias), path)
        except Rearranged as error:
            self.obstacle = str(error)

    def _tensors(self, name: str) -> list[Module]:
        try:
            return self._names.tensors(name)
        except Rearranged as error:
            self.obstacle = str(error)
            return self._names.as_stored(name)

    def _linear(self, path: str, part: nn.Module, height: int, width: int) -> Module:
        is_narrow = width < _USUAL_GROUP and 2 * width < self._width  # it would force small groups on all the others
        is_tiny = height < _FEWEST_QUANTIZED_ROWS or height % 2 or is_narrow
        is_needed_in_floats = _FLOATS_IN_SERVERS.search(path) or (
            self._has_f_a_proj and _FUSED_WITH_B_PROJ.search(path)
        )
        is_small = (is_tiny or _ROUTER.search(path) or is_needed_in_floats) and not isinstance(part, Conv1D)
        role = _ROLES.get(path.partition(".")[2], "other")
        by_input = bool(_SPLIT_BY_INPUT.search(path))
        rows: SpanKind = "fixed_intermediate" if role == "other" else "kv_heads"
        if by_input or _ROUTER.search(path) or _NOT_SPLIT.search(path):
            rows = "whole"
        columns = Span("fixed_intermediate" if by_input else "whole", width)
        module = Module(role, "", "small" if is_small else "linear", (Span(rows, height),), columns)
        has_bias = isinstance(getattr(part, "bias", None), Tensor)
        return self._named(replace(module, bias=has_bias, transposed=isinstance(part, Conv1D)), path)

    def _named(self, module: Module, path: str) -> Module:
        stored = self._names.module(self._prefix + path)
        is_wide = module.kind != "linear" and self._names.is_kept_wide(f"{self._prefix}{path}.weight")
        return self._local(replace(module, path=stored, runs_as=(path,), kept_type="F32" if is_wide else None))

    def _local(self, module: Module) -> Module:
        """The module with its names starting from its layer."""

        def local(name: str) -> str:
            _, number, rest = name.partition(f".{self._prefix.split('.')[-2]}.")
            if not number:
                raise ValueError(f"{name} is stored outside its layer")
            return rest

        places = tuple(place.removeprefix(self._prefix) for place in module.runs_as)
        refs = tuple(ref._replace(tensor=local(ref.tensor)) for ref in module.stored_in)
        return replace(module, path=local(module.path), runs_as=places, stored_in=refs)

    def _by_input(self, readers: dict[str, Reader]) -> dict[tuple[int, int], list[str]]:
        """The paths of the stand-ins that read each tensor, by its address and width. Experts come last."""
        sharing: dict[tuple[int, int], list[str]] = {}
        for path in sorted(readers, key=lambda path: path in self.stacks):
            inputs = readers[path].inputs
            if path in self.stacks and self.stacks[path].takes_copies:  # of what the router reads
                inputs = next(readers[router].inputs for router in self._routers)
            if inputs is not None and (
                path in self._modules or (isinstance(readers[path], ExpertsProbe) and self._experts)
            ):
                sharing.setdefault((inputs.data_ptr(), inputs.shape[-1]), []).append(path)
        return sharing

    def _group(self, paths: list[str]) -> InputGroup:
        """The linears with these paths as one group. Runtimes fuse only those that have one parent."""
        fused: dict[object, list[Key]] = {}
        for module in (self._modules[path] for path in paths if path in self._modules):
            place = module.places[0]
            fused.setdefault(place if module.kind == "small" else (place.rpartition(".")[0],), []).append(module.key)
        for module in self._experts if any(path in self.stacks for path in paths) else ():
            if module.role != "down_proj":
                fused.setdefault(module.expert, []).append(module.key)
        return InputGroup(tuple(map(tuple, fused.values())), None)

    def _with_absorbing_linear(
        self, group: InputGroup, path: str, readers: dict[str, Reader], experiments: Experiments, head_size: int
    ) -> InputGroup:
        parent, reader = path.rpartition(".")[0], readers[path]
        head_size = getattr(self._original.get_submodule(parent), "head_dim", head_size)
        for other in (other for other in self._modules if other != path and other.rpartition(".")[0] == parent):
            probe = readers.get(other)
            if not (isinstance(reader, Probe) and isinstance(probe, Probe) and isinstance(head_size, int)):
                continue
            if module := experiments.absorbing_rows(self._modules[other], probe, reader, head_size):
                self._modules[other] = module
                is_shared = module.rows[-1].size < reader.in_features
                return replace(group, prev_op=module.key, head_size=head_size if is_shared else reader.in_features)
        return group

    def _groups_by_name(self) -> Iterator[InputGroup]:
        """The input groups as far as names tell, for a layer that is never run."""
        sharing: dict[object, list[str]] = {}
        for path in (path for path, module in self._modules.items() if module.kind != "norm"):
            parent, _, name = path.rpartition(".")
            sharing.setdefault((parent,) if _FUSED_BY_NAME.fullmatch(name) else path, []).append(path)
        return map(self._group, sharing.values())

    def _expert_groups(self) -> list[InputGroup]:
        return [self._group(list(self.stacks)), *self._down_groups()] if self._experts else []

    def _down_groups(self) -> list[InputGroup]:
        absorbs = bool(self._experts) and next(iter(self.stacks.values())).up_can_absorb()
        last = (module for module in self._experts if module.role == "down_proj")
        return [InputGroup(((module.key,),), f"up_proj.{module.expert}" if absorbs else None) for module in last]

    def _cache_by_name(self) -> LayerCache | None:
        """The size of the layer's KV cache by its linears. It cannot be quantized unless running the layer shows so."""
        for path, module in self._modules.items():
            parent, _, name = path.rpartition(".")
            stored, attention = module.path.rpartition(".")[0], self._original.get_submodule(parent)
            if name in ("kv_a_proj_with_mqa", "kv_proj") and "." not in parent:
                return LayerCache(stored, 1, module.shape[0], is_latent=True, can_quantize=False)
            is_recurrent = any("conv" in child for child, _ in attention.named_children())
            if (
                module.role == "key"
                and not is_recurrent
                and isinstance(size := getattr(attention, "head_dim", None), int)
            ):
                return LayerCache(stored, module.shape[0] // size, 2 * size, can_quantize=False)
        return None

    def _try_cache(self, run: Callable[[CacheHook], Tensor]) -> None:
        seen: list[tuple[torch.Size, torch.Size]] = []

        def note(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            seen.append((keys.shape, values.shape))
            return keys, values

        try:
            run(note)
        except Exception:  # the layer wants more of its cache than keys and values
            return
        if len(seen) != 1 or len(seen[0][0]) != 4:
            self.cache = None
        elif self.cache:
            self.cache = self.cache._replace(can_quantize=True)
        else:
            self.cache = LayerCache("", seen[0][0][1], seen[0][0][3] + seen[0][1][3], can_quantize=False)


def _real(copy: nn.Module, path: str, routers: list[str]) -> nn.Module:
    """A module of a probed layer, in which each router lies within its stand-in."""
    router = next((router for router in routers if path.startswith(f"{router}.")), None)
    return copy.get_submodule(path.replace(router, f"{router}.router", 1) if router else path)


def _is_router(path: str, part: nn.Module, width: int) -> bool:
    weight = dict(part.named_parameters(recurse=False)).get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and weight.shape[1] == width
    return is_matrix and not linear_shape(part) and bool(_ROUTER.search(path))


def _is_norm(part: nn.Module) -> bool:
    own = dict(part.named_parameters())
    return "weight" in own and own["weight"].ndim == 1 and part.state_dict().keys() <= {"weight", "bias"}
