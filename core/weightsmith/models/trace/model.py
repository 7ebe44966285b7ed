"""Traces a whole model: it builds transformers' class without weights, watches it run, and describes what it sees."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...architecture import Architecture, InputGroup, Layer, LayerCache, Module, Runnable, Slot, Span
from ...errors import Refused, first_line
from ...wording import listed
from ..family import class_name_of
from ..meta_model import MetaModel, NotLayerByLayer, build_on_meta, transformers_silenced
from ..other_kinds import DECODERS_ONLY
from .handover import trace_handover
from .layer import LayerTrace
from .probes import shorten_chunks
from .stored_names import Rearranged, Stored, StoredNames

_CPU = torch.device("cpu")
_TOKENS = torch.arange(2, 10).view(2, 4)
_NEVER_LOADED = (r"\.position_ids$", r"\.(attention|attn)\.(masked_)?bias$")
_GENERATES = ("ForCausalLM", "ForConditionalGeneration")
Output = Literal["logits", "embedding", "scores"]


def stored_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return StoredNames(build_on_meta(_runnable(config)[0], _CPU), {}, "").saved_shapes


@torch.no_grad()
@transformers_silenced()
def describe(config: Mapping[str, Any], stored: Stored, usual_type: str) -> Architecture:
    runnable, output = _runnable(config)
    model = build_on_meta(runnable, _CPU)
    shorten_chunks(model)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return _ModelTrace(model, runnable, StoredNames(model, stored, usual_type), output).architecture()
    except (Rearranged, ValueError, StopIteration) as error:
        cause = f"weightsmith cannot tell this model's layers from its other parts: {first_line(error)}."
        raise Refused(cause, DECODERS_ONLY) from error


def _runnable(config: Mapping[str, Any]) -> tuple[Runnable, Output]:
    """The class that generates text with this model. An embedding or scoring model runs as that, up to its head."""
    from transformers.models.auto import modeling_auto as auto

    model_type, class_name = str(config.get("model_type")), class_name_of(config)
    if model_type not in transformers.CONFIG_MAPPING:
        what = f"{class_name} ({model_type})" if class_name else model_type
        cause = f"Neither weightsmith nor transformers {transformers.__version__} knows {what}."
        raise Refused(cause, "A model's own code is never run; look for a release in transformers' form.")
    tables = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    known = [table[model_type] for table in tables if model_type in table]
    if known and class_name in (None, *known):
        return Runnable(config, "", class_name or known[0]), "logits"
    if known and class_name and class_name.endswith(_GENERATES) and not hasattr(transformers, class_name):
        # The publisher's own name for it, as Kimi K2.5's. The tensors still have to be those of transformers' class.
        return Runnable(config, "", known[0 if class_name.endswith("ForCausalLM") else -1]), "logits"
    if known and class_name == auto.MODEL_MAPPING_NAMES.get(model_type):
        return Runnable(config, "", known[-1]), "embedding"
    if known and class_name == auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type):
        return Runnable(config, "", known[-1]), "scores"
    raise Refused(
        f"This model is a {class_name or model_type}, which is no decoder that transformers has.", DECODERS_ONLY
    )


class _ModelTrace:
    def __init__(self, model: Any, runnable: Runnable, names: StoredNames, output: Output) -> None:
        self._model, self._runnable, self._names, self._output = model, runnable, names, output
        self._text, self._paths = model.config.get_text_config(), {part: path for path, part in model.named_modules()}
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        model.tie_weights()
        if not isinstance(self._embedding, nn.Embedding) or not isinstance(self._head, nn.Linear):
            raise ValueError("it has no single embedding table and head")
        self._is_tied, layer_list = self._head.weight is self._embedding.weight, _layer_list(model)
        self._layers_path, self._layers = self._paths[layer_list], list(layer_list.children())
        inside = (f"{self._layers_path}.", f"{self._paths[self._head]}.")
        self._outer = [name for name in names.state if not name.startswith(inside)]
        self._width = _size(self._text, "hidden_size", self._embedding.embedding_dim)
        self._heads = _size(self._text, "num_attention_heads", 1)
        self._head_size = _size(self._text, "head_dim", self._width // self._heads)

    def architecture(self) -> Architecture:
        traces, table = self._trace_layers(), f"{self._paths[self._embedding]}.weight"
        used, handover, obstacle = _Used({table}, set(), {table}), tuple[tuple[Slot, ...], ...](), None
        try:
            used, handover = self._run(traces)
        except Exception as error:  # any class may fail in its own way when it is run in pieces
            obstacle = (
                str(error)
                if isinstance(error, NotLayerByLayer | Rearranged)
                else f"{type(error).__name__}: {first_line(error)}"
            )
            traces = self._trace_layers()
        layers = {trace: trace.layer for trace in dict.fromkeys(traces)}
        obstacle = next(filter(None, (trace.obstacle for trace in layers)), obstacle)
        stacks = next(((path, own) for trace in layers for path, own in trace.stacks.items()), None)
        runnable = replace(self._runnable, layers_path=self._layers_path, handover=handover, obstacle=obstacle)
        if stacks:
            runnable = replace(
                runnable, experts_path=stacks[0], expert_files=self._expert_files(stacks[1].takes_copies)
            )
        caches, text, head = tuple(self._caches(traces)), self._text, self._head_module()
        is_shared = any(slot.origin == "shared" for slots in handover for slot in slots)
        unused = set(self._outer) - used.before - used.after
        return Architecture(
            hidden=self._width,
            heads=self._heads,
            kv_heads=_size(text, "num_key_value_heads", self._heads),
            head_size=self._head_size,
            intermediate_size=_size(text, "intermediate_size", 4 * self._width),
            vocabulary=self._head.out_features,
            positions=_size(text, "max_position_embeddings", 2048),
            tied=self._output == "embedding" or (self._is_tied and self._output == "logits"),
            embeddings=tuple(self._modules(used.before, used.tables)),
            stack=tuple(layers[trace] for trace in traces),
            layers_path=self._stored_layers_path(),
            tail=Layer((*self._modules(used.after - used.before, set()), head), (InputGroup((("head",),), None),)),
            runnable=runnable,
            activation=_activation(self._layers),
            intermediate_key=None,
            experts=stacks[1].count
            if stacks and any(m.is_routed for layer in layers.values() for m in layer.modules)
            else 0,
            has_cache=any(caches) and all(cache.can_quantize for cache in caches if cache) and not is_shared,
            caches=caches,
            output=self._output,
            passthrough=tuple(m for name in self._outer if name in unused for m in self._names.as_stored(name)),
            ignored=(*(self._model._keys_to_ignore_on_load_unexpected or ()), *_NEVER_LOADED),
            warnings=tuple(self._float_warnings(list(layers.values()))),
        )

    def _trace_layers(self) -> list[LayerTrace]:
        """A trace for each layer. Those with the same tensors, stored the same way, share one."""
        known: dict[object, LayerTrace] = {}
        traces = []
        for index, layer in enumerate(self._layers):
            prefix = f"{self._layers_path}.{index}."
            stored = (
                (name, t.shape, len(self._names.sources(prefix + name))) for name, t in layer.state_dict().items()
            )
            if (kind := (type(layer), *stored)) not in known:
                known[kind] = LayerTrace(layer, self._names, prefix, self._width)
            traces.append(known[kind])
        return traces

    def _run(self, traces: list[LayerTrace]) -> tuple["_Used", tuple[tuple[Slot, ...], ...]]:
        meta_model = MetaModel(self._model, self._layers_path, self._paths[self._head], _CPU)
        used = _Watch(meta_model).used
        for name in (used.before | used.after) & set(self._outer):
            self._names.tensors(name)
        handover, calls = trace_handover(meta_model, lambda n: traces[n].probed(self._layers[n])[0], self._width)
        for trace in dict.fromkeys(traces):
            trace.experiment(calls[traces.index(trace)], self._head_size)
        # One layer of a kind has been tried. Another of that kind may share its values, which a scale would spoil.
        for trace in (
            dict.fromkeys(traces) if any(slot.origin == "shared" for slots in handover for slot in slots) else ()
        ):
            trace.fold_nothing_into_values()
        return used, handover

    def _modules(self, used: set[str], tables: set[str]) -> Iterator[Module]:
        for name in (name for name in self._outer if name in used):
            if name in tables:
                path, (entries, width) = name.removesuffix(".weight"), self._names.state[name].shape
                role: Any = "embedding" if path == self._paths[self._embedding] else "other"
                rows, columns = (Span("whole", entries),), Span("whole", width)
                yield Module(role, self._names.module(path), "table", rows, columns, runs_as=(path,))
            else:
                yield from self._names.tensors(name)

    def _head_module(self) -> Module:
        path, head = self._paths[self._head], self._head
        rows, name, has_bias = head.out_features, self._names.module(path), head.bias is not None
        if self._output == "scores":
            rows, name, has_bias = self._model.config.num_labels, "score", "score.bias" in self._names.stored
        columns = Span("whole", head.in_features)
        has_bias = has_bias and self._output != "embedding"
        return Module("head", name, "linear", (Span("vocabulary", rows),), columns, bias=has_bias, runs_as=(path,))

    def _stored_layers_path(self) -> str:
        first = (name for name in self._names.state if name.startswith(f"{self._layers_path}.0."))
        return next(stored for name in first for stored in self._names.sources(name)).partition(".0.")[0]

    def _expert_files(self, takes_copies: bool) -> Literal["apart", "stacked", "apart if quantized"]:
        if any(".*." in pattern for rule in self._names.converters for pattern in rule.source_patterns):
            return "apart"
        return "apart if quantized" if takes_copies else "stacked"

    def _caches(self, traces: list[LayerTrace]) -> Iterator[LayerCache | None]:
        kinds = getattr(self._text, "layer_types", None)
        windows = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
        for index, trace in enumerate(traces):
            key = windows.get(kinds[index]) if kinds and index < len(kinds) else "sliding_window"
            yield trace.cache and trace.cache._replace(window=(key and _size(self._text, key, 0)) or None)

    def _float_warnings(self, layers: list[Layer]) -> Iterator[str]:
        tensors = (module for layer in layers for module in layer.modules if module.kind == "tensor")
        large = (m.path for m in tensors if len(m.shape) > 1 and m.parameters >= self._width**2 / 4)
        if names := dict.fromkeys(large):
            yield f"These matrices are not plain linears, so they stay in floats: {listed(names, 'and', most=4)}."


def _size(config: Any, key: str, default: int) -> int:
    try:
        value = getattr(config, key, None)
    except Exception:  # a size that differs between layers
        return default
    value = max(value) if isinstance(value, list | tuple) else value
    return value if isinstance(value, int) and value > 0 else default


def _layer_list(model: Any) -> nn.Module:
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise ValueError("it has no list of layers")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def _activation(layers: list[nn.Module]) -> str:
    """transformers' name for the activation function of the layers' MLPs, found by the class of its module."""
    from transformers.activations import ACT2CLS

    names = {kind: name for name, kind in reversed(ACT2CLS.items()) if isinstance(kind, type)}
    modules = (item for layer in layers for item in layer.named_modules())
    found = [(path, names[type(part)]) for path, part in modules if type(part) in names]
    return next((name for path, name in found if re.search("mlp|expert|feed|ffn|act_fn", path)), "")


@dataclass(frozen=True)
class _Used:
    """The names of the tensors outside the layers that are used before them, and of those used after them."""

    before: set[str]
    after: set[str]
    tables: set[str]


class _Watch(TorchFunctionMode):
    """Runs the model once, and notes which tensors it uses around its layers."""

    def __init__(self, meta_model: MetaModel) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in meta_model.model.state_dict(keep_vars=True).items()}
        self.used, self._is_after = _Used(set(), set(), set()), False
        hooks = [
            module.register_forward_pre_hook(lambda *_, name=f"{path}.weight": self._note_table(name))
            for path, module in meta_model.model.named_modules()
            if isinstance(module, nn.Embedding)
        ]
        with self:
            meta_model.forward(_TOKENS, self._pass_on)
        for hook in hooks:
            hook.remove()
        if self.used.tables & self.used.after:
            raise NotLayerByLayer("it looks tokens up after its layers")

    def _note_table(self, name: str) -> None:
        self.used.tables.add(name)
        (self.used.after if self._is_after else self.used.before).add(name)

    def _pass_on(self, index: int, hidden: Tensor, arguments: Any) -> Tensor:
        self._is_after = True
        return hidden

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        result = function(*positional, **(named or {}))
        if isinstance(result, Tensor):  # asking a tensor for its type or device is no use of it
            used = (self._names.get(id(value)) for value in tree_leaves((positional, named)))
            (self.used.after if self._is_after else self.used.before).update(filter(None, used))
        return result
