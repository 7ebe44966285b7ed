"""Runs a model one block at a time, with transformers' own layer code, in float32.

The whole model exists only as a skeleton on the meta device. Hidden states wait in host memory between layers.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Architecture, Block, Role
from ..errors import Refused, first_line
from ..targets.codec import BlockTensors

# Sees, and may replace, the keys and values on their way into the KV cache.
CacheHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_TOKENS_PER_BATCH = 2048


def default_batch_size(length: int) -> int:
    return max(1, _TOKENS_PER_BATCH // length)


class LoadedBlock(nn.Module):
    """A layer, or the final norm and the head, with its weights in place."""

    def __init__(self, body: nn.Module, arguments: Mapping[str, Any], linears: Mapping[Role, nn.Linear]) -> None:
        super().__init__()
        self.body, self.linears, self._arguments = body, linears, arguments
        self.cache_hook: CacheHook | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        cache = {"past_key_values": _CacheTap(self.cache_hook)} if self.cache_hook else {}
        output: Tensor = self.body(hidden, **{**self._arguments, **cache})
        return output

    def batches(self, hidden: Tensor, batch_size: int) -> Iterator[Tensor]:
        device = next(self.parameters()).device
        return (self(batch.to(device)) for batch in hidden.split(batch_size))

    def run(self, hidden: Tensor, batch_size: int) -> Tensor:
        outputs = torch.empty_like(hidden)
        for place, output in zip(outputs.split(batch_size), self.batches(hidden, batch_size), strict=True):
            place.copy_(output)
        return outputs


class Runner:
    def __init__(
        self, config: Mapping[str, Any], architecture: Architecture, device: torch.device, length: int
    ) -> None:
        self._architecture, self._device = architecture, device
        self._model = _skeleton(config, device)
        self._layers = list(self._model.get_submodule(architecture.layers_path))
        self._recorders = [_Recorder(layer) for layer in self._layers]
        self._final_norm = self._model.get_submodule(architecture.final_norm.path)
        self._model.set_submodule(architecture.layers_path, nn.ModuleList(self._recorders))
        self._model.set_submodule(architecture.final_norm.path, nn.Identity())
        # Windows are equally long and unpadded, so one of them shows the masks and rotations that all of them get.
        self._through_embeddings(None, torch.zeros(1, length, dtype=torch.long))
        self._arguments = [recorder.arguments for recorder in self._recorders]

    def embed(self, tables: BlockTensors, tokens: Tensor) -> Tensor:
        hidden = torch.empty(*tokens.shape, self._architecture.hidden)
        for place, window in zip(hidden.split(1), tokens.split(1), strict=True):
            place.copy_(self._through_embeddings(tables, window))
        return hidden

    def load(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        if block.layer is None:
            body = nn.Sequential(copy.deepcopy(self._final_norm), nn.Identity())
            paths, arguments = ["0", "1"], {}
        else:
            body = copy.deepcopy(self._layers[block.layer], {id(self._model.config): self._model.config})
            paths, arguments = [module.path for module in block.modules], self._arguments[block.layer]
        linears = {}
        for module, path in zip(block.modules, paths, strict=True):
            if module.kind == "linear":  # also in place of Conv1D, and whatever its padded size
                linears[module.role] = nn.Linear(1, 1, bias=False, device="meta")
                body.set_submodule(path, linears[module.role])
                linears[module.role].out_features, linears[module.role].in_features = tensors[module.role][
                    "weight"
                ].shape
            for name, value in tensors[module.role].items():
                if name in ("weight", "bias"):
                    setattr(body.get_submodule(path), name, nn.Parameter(value.float(), requires_grad=False))
        return LoadedBlock(body.eval(), arguments, linears)

    def _through_embeddings(self, tables: BlockTensors | None, tokens: Tensor) -> Tensor:
        """The model's own forward pass, with layers that pass their input on unchanged."""
        lookups = {module: _Lookup(self._architecture.hidden) for module in self._architecture.embeddings}
        for module, lookup in lookups.items():
            lookup.table = tables[module.role]["weight"] if tables else None
            self._model.set_submodule(module.path, lookup)
        hidden: Tensor = self._model.base_model(input_ids=tokens.to(self._device), use_cache=False)[0]
        for lookup in lookups.values():
            lookup.table = None
        return hidden


def _skeleton(config: Mapping[str, Any], device: torch.device) -> Any:
    """Parameters go to the meta device as they are made. Buffers, such as rotary frequencies, stay real."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    # Token ids only matter to generation, and tiny or trimmed vocabularies often leave them out of range.
    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    try:
        model_config = CONFIG_MAPPING[settings["model_type"]].from_dict(copy.deepcopy(settings))
        model = AutoModelForCausalLM.from_config(model_config, dtype=torch.float32, attn_implementation="sdpa")
    except Exception as error:  # a config class raises whatever suits the setting that it rejects
        cause = f"transformers cannot build this model from its config.json: {first_line(error)}."
        raise Refused(cause, "Mend that setting, or get the file again.") from error
    finally:
        hook.remove()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return model.eval()


class _Lookup(nn.Module):
    """Casts the rows that it picks, never the whole table."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width
        self.table: Tensor | None = None

    def forward(self, ids: Tensor) -> Tensor:
        return (
            torch.zeros(*ids.shape, self._width, device=ids.device) if self.table is None else self.table[ids].float()
        )


class _Recorder(nn.Module):
    """Stands in for a layer, and notes what the model passes to it besides the hidden states."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._names = list(inspect.signature(layer.forward).parameters)[1:]
        self.arguments: dict[str, Any] = {}

    def forward(self, hidden: Tensor, *positional: Any, **named: Any) -> Tensor:
        self.arguments = dict(zip(self._names, positional, strict=False)) | named
        return hidden


class _CacheTap:
    """Stands in for the KV cache, which sees keys after their rotation."""

    def __init__(self, hook: CacheHook) -> None:
        self._hook = hook

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._hook(keys, values)
