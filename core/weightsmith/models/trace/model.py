"""The general path: a model's layers and linears, found by watching transformers' class run without weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ...architecture import Architecture, InputGroup, Layer, Module, Runnable, Span
from ...errors import Refused, first_line
from ...wording import listed
from ..family import class_name_of
from ..meta_model import Arguments, MetaModel, build_on_meta, not_layer_by_layer, transformers_silenced
from ..other_kinds import DECODERS_ONLY
from .layer import trace_layers
from .stored_names import StoredNames

_CPU = torch.device("cpu")
_TOKENS = torch.arange(2, 10).view(2, 4)
_NEVER_LOADED = (r"\.position_ids$", r"\.(attention|attn)\.(masked_)?bias$")


def stored_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    model = build_on_meta(_runnable(config), _CPU)
    state, names = model.state_dict(), StoredNames(model, {})
    return {stored: tuple(state[name].shape) for name, stored in names.renamed.items()}


@torch.no_grad()
@transformers_silenced()
def describe(config: Mapping[str, Any], stored_types: Mapping[str, str]) -> Architecture:
    runnable = _runnable(config)
    model = build_on_meta(runnable, _CPU)
    try:
        return _describe(model, runnable, StoredNames(model, stored_types))
    except Refused:
        raise
    except Exception as error:  # any class may fail in its own way when it is run in pieces
        raise not_layer_by_layer(f"{type(error).__name__}: {first_line(error)}") from error


def _runnable(config: Mapping[str, Any]) -> Runnable:
    from transformers.models.auto import modeling_auto as auto

    model_type, class_name = str(config.get("model_type")), class_name_of(config)
    if model_type not in transformers.CONFIG_MAPPING:
        what = f"{class_name} ({model_type})" if class_name else model_type
        cause = f"Neither weightsmith nor transformers {transformers.__version__} knows {what}."
        raise Refused(cause, "A model's own code is never run; look for a release in transformers' form.")
    tables = (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
    known = [table[model_type] for table in tables if model_type in table]
    if not known or class_name not in (None, *known):
        raise Refused(
            f"This model is a {class_name or model_type}, which is no text generator that transformers has.",
            DECODERS_ONLY,
        )
    return Runnable(config, "", class_name or known[0])


def _describe(model: Any, runnable: Runnable, names: StoredNames) -> Architecture:
    text, paths = model.config.get_text_config(), {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    model.tie_weights()
    if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
        raise not_layer_by_layer("it has no single embedding table and head")
    tied, layers_path = head.weight is embedding.weight, paths[_layer_list(model)]
    inside = (f"{layers_path}.", f"{paths[head]}.")
    outer = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(inside)}

    meta_model = MetaModel(model, layers_path, paths[head], _CPU)
    watch = _Watch(meta_model)
    layers = trace_layers(meta_model.layers, _layer_arguments(meta_model), names, layers_path, watch.width)
    routed = max(layers, key=lambda layer: layer.experts)
    first_stored = next(stored for name, stored in names.renamed.items() if name.startswith(f"{layers_path}.0."))
    floats = listed(dict.fromkeys(name for layer in layers for name in layer.left_in_floats), "and", most=4)
    head_module = Module(
        "head",
        names.module(paths[head]),
        "linear",
        (Span("vocabulary", head.out_features),),
        Span("whole", head.in_features),
        bias=head.bias is not None,
        runs_as=(paths[head],),
    )

    def modules(used: set[str]) -> Iterator[Module]:
        for name, tensor in outer.items():
            if name in used & watch.tables:
                path, (entries, width) = name.removesuffix(".weight"), tensor.shape
                role: Any = "embedding" if path == paths[embedding] else "other"
                yield Module(
                    role, names.module(path), "table", (Span("whole", entries),), Span("whole", width), runs_as=(path,)
                )
            elif name in used:
                yield names.tensor(name, tensor)

    heads = _size(text, "num_attention_heads", 1)
    return Architecture(
        hidden=watch.width,
        heads=heads,
        kv_heads=_size(text, "num_key_value_heads", heads),
        head_size=_size(text, "head_dim", watch.width // heads),
        intermediate_size=_size(text, "intermediate_size", 4 * watch.width),
        vocabulary=head.out_features,
        positions=_size(text, "max_position_embeddings", 2048),
        tied=tied,
        embeddings=tuple(modules(watch.before)),
        stack=tuple(layer.layer for layer in layers),
        layers_path=first_stored.partition(".0.")[0],
        tail=Layer((*modules(watch.after - watch.before), head_module), (InputGroup((("head",),), None),)),
        runnable=replace(runnable, layers_path=layers_path, experts_path=routed.experts_path),
        activation="",
        intermediate_key=None,
        experts=routed.experts,
        has_cache=all(layer.has_cache for layer in layers),
        passthrough=tuple(modules(set(outer) - watch.before - watch.after)),
        ignored=(*(model._keys_to_ignore_on_load_unexpected or ()), *_NEVER_LOADED),
        warnings=(f"These matrices are not plain linears, so they are never quantized: {floats}.",) if floats else (),
    )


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
        raise not_layer_by_layer("it has no list of layers")
    return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))


def _layer_arguments(meta_model: MetaModel) -> list[Arguments]:
    """They are recorded once for all samples, so they may depend neither on the tokens nor on earlier layers."""
    meta_model.extra_value = marker = object()
    first, second = meta_model.arguments(_TOKENS), meta_model.arguments(_TOKENS.flip(1) + 1)
    meta_model.extra_value = None
    for one, other in zip(tree_leaves(first), tree_leaves(second), strict=True):
        if one is marker:
            raise not_layer_by_layer("its layers pass more than the hidden states on to each other")
        if isinstance(one, Tensor) and not torch.equal(one, other):
            raise not_layer_by_layer("its layers get the tokens by another way than the hidden states")
    return first


class _Watch(TorchFunctionMode):
    """Notes which tensors outside the layers are used before them, and which after."""

    def __init__(self, meta_model: MetaModel) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in meta_model.model.state_dict(keep_vars=True).items()}
        self.before: set[str] = set()
        self.after: set[str] = set()
        self.tables: set[str] = set()
        self.width = 0
        for path, module in meta_model.model.named_modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_pre_hook(lambda *_, name=f"{path}.weight": self._note_table(name))
        with self:
            meta_model.forward(_TOKENS, self._pass_on)
        if self.tables & self.after:
            raise not_layer_by_layer("it looks tokens up after its layers")

    def _note_table(self, name: str) -> None:
        self.tables.add(name)
        (self.after if self.width else self.before).add(name)

    def _pass_on(self, index: int, hidden: Tensor, arguments: Arguments) -> Tensor:
        self.width = hidden.shape[-1]
        return hidden

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        result = function(*positional, **(named or {}))
        if isinstance(result, Tensor):  # asking a tensor for its type or device is no use of it
            used = (self._names.get(id(value)) for value in tree_leaves((positional, named)))
            (self.after if self.width else self.before).update(filter(None, used))
        return result
