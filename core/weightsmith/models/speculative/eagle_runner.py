"""Runs an EAGLE-3 draft's first step, with transformers' Llama parts. In later steps it would read its own output."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...architecture import Block, Key
from ...formats.quantize import BlockTensors
from ..meta_model import Lookup, build_on_meta, put
from ..runner import LoadedBlock, Parts, Runner, copy_layer
from .eagle import DraftArchitecture


class DraftDecoder(nn.Module):
    """Its layer takes the next token's embedding and the base model's three states, joined in that order."""

    def __init__(self, architecture: DraftArchitecture, device: torch.device) -> None:
        super().__init__()
        llama = build_on_meta(architecture.runnable, device).model
        self.layers, self.norm, self._rotation = llama.layers, llama.norm, llama.rotary_emb
        self._widths = [architecture.hidden, *[architecture.draft.state_width] * 3]
        self._norms_residual = architecture.draft.norms_residual
        self.fc_norm = nn.ModuleDict()
        self.input_norm: nn.Module = nn.Identity()
        for module in (module for module in architecture.layer_modules if module.role == "other"):
            if module.kind == "norm":
                put(self, module.path, type(llama.norm)(module.shape[0], llama.norm.variance_epsilon))

    def forward(self, joined: Tensor) -> Tensor:
        layer: Any = self.layers[0]
        embedded, *states = joined.split(self._widths, dim=-1)
        if self.fc_norm:
            states = [norm(state) for norm, state in zip(self.fc_norm.values(), states, strict=True)]
        fused = self.get_submodule("fc")(self.input_norm(torch.cat(states, dim=-1)))
        normed = layer.hidden_norm(fused)
        angles = self._rotation(fused, torch.arange(fused.shape[1], device=fused.device)[None])
        attended, _ = layer.self_attn(torch.cat((layer.input_layernorm(embedded), normed), dim=-1), angles, None)
        hidden: Tensor = (normed if self._norms_residual else fused) + attended
        return torch.add(hidden, layer.mlp(layer.post_attention_layernorm(hidden)))


class DraftRunner(Runner):
    def __init__(self, architecture: DraftArchitecture, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(architecture, device, dtype)
        self._decoder = DraftDecoder(architecture, device)

    def embed(self, tensors: BlockTensors, tables: Mapping[Key, Lookup], tokens: Tensor) -> Iterator[Tensor]:
        raise TypeError("a draft's input comes from a pass through its base model")

    def head_input(self, block: Block, tensors: BlockTensors) -> LoadedBlock:
        norm, parts = copy_layer(self._decoder.norm), self._parameters([block.module("final_norm")], tensors)
        put(norm, "weight", parts["norm.weight"])
        return LoadedBlock(lambda hidden, _: norm(hidden), self.device, {})

    def _load_layer(self, block: Block, index: int, parts: Parts, linears: dict[Key, nn.Module]) -> LoadedBlock:
        layer = copy_layer(self._decoder)
        for path, part in parts.items():
            put(layer, path, part)
        return LoadedBlock(lambda joined, _: layer(joined), self.device, linears)

    def _load_head(
        self, block: Block, tensors: BlockTensors, parts: Parts, linears: dict[Key, nn.Module]
    ) -> LoadedBlock:
        final = self.head_input(block, tensors)
        return LoadedBlock(lambda hidden, _: linears["head"](final(hidden).flatten(0, -2)), self.device, linears)
