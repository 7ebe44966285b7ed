"""Builds a whole model without weights. With stand-ins for its layers, its own forward pass does all around them."""

import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..architecture import Runnable
from ..errors import Refused, first_line

Arguments = dict[str, Any]
# Given a layer's number, its input and its other arguments, says what the layer gives back.
Visit = Callable[[int, Tensor, Arguments], Tensor]
Lookup = Callable[[Tensor], Tensor]  # a table's rows for some ids
# What a model may expect of its layers: the hidden states alone, or a tuple with this many more values.
_EXTRA_VALUES = (None, 1, 0, 2)


@contextmanager
def transformers_silenced() -> Iterator[None]:
    """Silences transformers. The core never prints, and what it has to say here is about its own deprecations."""
    from transformers import logging as log

    verbosity = log.get_verbosity()
    log.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.set_verbosity(verbosity)


@transformers_silenced()
def build_on_meta(runnable: Runnable, device: torch.device) -> Any:
    """transformers' model, with its parameters on the meta device. Buffers, such as rotary frequencies, are real."""
    settings = {key: value for key, value in runnable.config.items() if key not in ("quantization_config", "auto_map")}
    # Tiny or trimmed vocabularies often leave the padding token out of range, which only training would mind.
    if (settings.get("pad_token_id") or 0) >= settings.get("vocab_size", float("inf")):
        settings["pad_token_id"] = None
    try:
        model_class = _model_class(runnable)
        config_class = model_class.config_class
        config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(settings)))
        # The fused attention kernel would drop this cap without a word.
        attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
        with torch.device("meta"):
            model = model_class._from_config(config, dtype=torch.float32, attn_implementation=attention)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            put(model, name, torch.zeros_like(buffer, device=device))
        model.initialize_weights()
    except Exception as error:  # a config class raises whatever suits the setting that it rejects
        cause = f"transformers cannot build this model from its config.json: {first_line(error)}."
        raise Refused(cause, "Mend that setting, or get the file again.") from error
    return model.eval()


def _model_class(runnable: Runnable) -> Any:
    import transformers

    if runnable.class_name is None:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[runnable.config["model_type"]]]
    package, _, name = runnable.class_name.rpartition(".")
    return getattr(
        import_module(f"transformers.models.{package}.modeling_{package}") if package else transformers, name
    )


def put(root: nn.Module, path: str, value: Tensor | nn.Module) -> Any:
    """Replace a parameter, buffer or submodule, and return what was there."""
    owner_path, _, name = path.rpartition(".")
    owner = root.get_submodule(owner_path)
    before = getattr(owner, name, None)
    if isinstance(value, Tensor) and name in owner._parameters and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(owner, name, value)
    return before


def ones_without_memory(like: Tensor, device: torch.device) -> Tensor:
    return torch.ones((), dtype=like.dtype, device=device).expand(like.shape)


def _is_no_fallback_notice(record: logging.LogRecord) -> bool:
    """transformers says so when a Mamba layer first runs without its optional kernels, and the core never prints."""
    return "falling back to its reference" not in record.getMessage()


class _Stop(Exception):
    """Ends a forward pass that has shown what was wanted."""


class MetaModel:
    """A model on the meta device, whose layers are replaced by stand-ins that call back."""

    def __init__(self, model: nn.Module, layers_path: str, head_path: str, device: torch.device) -> None:
        self.model, self._device = model, device
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(_is_no_fallback_notice)
        self.layers: list[nn.Module] = list(model.get_submodule(layers_path).children())
        self._visit: Visit = lambda index, hidden, arguments: hidden
        self.extra_value: object = None
        put(model, layers_path, nn.ModuleList(_StandIn(self._answer, *pair) for pair in enumerate(self.layers)))
        self._no_head = _NoHead(device)
        put(model, head_path, self._no_head)
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            put(model, name, ones_without_memory(parameter, device))
        self._extra_count: int | None = None
        self._settle_return_form()

    def arguments(self, tokens: Tensor) -> list[Arguments]:
        """What each layer is given besides the hidden states: masks, rotations and the like."""
        return self.layer_inputs(tokens, {}, {})[1]

    def layer_inputs(
        self, tokens: Tensor, parts: Mapping[str, Tensor], tables: Mapping[str, Lookup], layers: int | None = None
    ) -> tuple[Tensor, list[Arguments]]:
        """The first layer's hidden states, and the other arguments of all layers or of that many.

        `parts` and `tables` are the real tensors of what comes before the layers.
        """
        seen: list[tuple[Tensor, Arguments]] = []

        def record(index: int, hidden: Tensor, arguments: Arguments) -> Tensor:
            seen.append((hidden, arguments))
            if len(seen) == (layers or len(self.layers)):
                raise _Stop
            return hidden

        with self._holding(parts):
            self.forward(tokens, record, tables)
        return seen[0][0], [arguments for _, arguments in seen]

    def after_layers(self, hidden: Tensor, count: int, parts: Mapping[str, Tensor | nn.Module]) -> Tensor:
        """The logits [count, vocabulary] of the last layer's output for `count` sequences of one token each."""
        with self._holding(parts):
            logits: Tensor = self.forward(torch.zeros(count, 1, dtype=torch.long), lambda *_: hidden)[0]
        return logits[:, 0]

    def before_head(self, hidden: Tensor, count: int, parts: Mapping[str, Tensor]) -> Tensor:
        """What the head reads [count, hidden], for the same input."""
        seen: list[Tensor] = []
        with self._no_head.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            self.after_layers(hidden, count, parts)
        return seen[0][:, 0]

    def forward(self, tokens: Tensor, visit: Visit, tables: Mapping[str, Lookup] | None = None) -> Any:
        self._visit = visit
        lookups = _Lookups({id(self.model.get_parameter(name)): table for name, table in (tables or {}).items()})
        try:
            with lookups, suppress(_Stop):
                return self.model(input_ids=tokens.to(self._device), use_cache=False)
        finally:
            del self._visit  # it may hold a layer's worth of memory

    def _answer(self, index: int, hidden: Tensor, arguments: Arguments) -> Any:
        output = self._visit(index, hidden, arguments)
        return output if self._extra_count is None else (output, *(self.extra_value,) * self._extra_count)

    def _settle_return_form(self) -> None:
        """Finds whether the model expects a tensor of each layer, or a tuple, and of which length."""
        tokens = torch.zeros(3, 2, dtype=torch.long)
        outputs: list[Tensor] = []
        failure: Exception | None = None

        def follow(index: int, hidden: Tensor, arguments: Arguments) -> Tensor:
            if index and not torch.equal(hidden, outputs[-1]):
                raise ValueError("a layer's input is not simply the output of the one before")
            outputs.append(torch.full_like(hidden, index).cumsum(0))
            return outputs[-1]

        for count in _EXTRA_VALUES:
            self._extra_count = count
            outputs.clear()
            try:
                if self.forward(tokens, follow)[0].shape[:-1] == tokens.shape and len(outputs) == len(self.layers):
                    return
            except Exception as error:  # a model fails in its own way on the wrong kind of value
                failure = failure or error
        raise NotLayerByLayer(first_line(failure) if failure else "it does not run each layer exactly once")

    @contextmanager
    def _holding(self, parts: Mapping[str, Tensor | nn.Module]) -> Iterator[None]:
        before = {path: put(self.model, path, part) for path, part in parts.items()}
        try:
            yield
        finally:
            for path, part in before.items():
                put(self.model, path, part)


class NotLayerByLayer(Exception):
    """The model cannot be run one layer at a time. The text says why."""


class _StandIn(nn.Module):
    def __init__(self, answer: Callable[[int, Tensor, Arguments], Any], index: int, layer: nn.Module) -> None:
        super().__init__()
        self._answer, self._index, self._hidden_layer = answer, index, (layer,)  # in a tuple, it is no submodule
        self._names = list(inspect.signature(layer.forward).parameters)

    def __getattr__(self, name: str) -> Any:
        """Models ask their layers what kind they are."""
        return getattr(self.__dict__["_hidden_layer"][0], name)

    def forward(self, *positional: Any, **named: Any) -> Any:
        arguments = dict(zip(self._names, positional, strict=False)) | named
        return self._answer(self._index, arguments.pop(self._names[0]), arguments)


class _NoHead(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.weight = torch.ones(1, device=device)  # models ask it for its type

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden


class _Lookups(TorchFunctionMode):
    """Casts the rows that an embedding picks, never the whole table. One that is not at hand gives numbers by id."""

    def __init__(self, tables: Mapping[int, Lookup]) -> None:
        super().__init__()
        self._tables = tables

    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        if function is not nn.functional.embedding or not isinstance(positional[1], nn.Parameter):
            return function(*positional, **(named or {}))
        ids, weight = positional[:2]
        if id(weight) in self._tables:
            return self._tables[id(weight)](ids.cpu()).to(ids.device).float()
        return (ids[..., None] + torch.arange(weight.shape[1], device=ids.device)).float().sin()
