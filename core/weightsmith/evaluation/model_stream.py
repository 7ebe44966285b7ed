"""Takes held-out tokens through one model, which is the source or a quantized one, a block at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..architecture import CACHE
from ..compute.placement import Placement
from ..formats.quantize import BlockTensors, ModuleTensors, fake_quantize
from ..formats.spec import QuantScheme, QuantSpec
from ..models.meta_model import Lookup
from ..models.runner import LoadedBlock, Runner
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout

_LOGITS_AT_ONCE, _FEWEST_POSITIONS = 2**22, 256


@dataclass
class ModelStream:
    """One model, with the hidden states [windows, positions, hidden] that its next block will get."""

    runner: Runner
    read: Callable[[BlockLayout], BlockTensors]
    source: SourceWeights | None = None  # for the source itself, where nothing is rounded
    rounds_cache: bool = True
    hidden: Tensor = torch.empty(0)  # noqa: RUF009 - replaced, never changed

    @classmethod
    def of_source(cls, runner: Runner, source: SourceWeights, placement: Placement) -> "ModelStream":
        return cls(runner, lambda layout: source.read(layout.block, placement), source)

    def embedder(self, layout: BlockLayout) -> Callable[[Tensor], Tensor]:
        if self.source:
            tensors, tables = self.source.embedding_parts(self.runner.device)
        else:
            tensors = self.read(layout)
            tables = {m.key: _lookup(tensors[m.key]["weight"]) for m in layout.block.modules if m.kind == "table"}
        return lambda tokens: torch.cat(list(self.runner.embed(tensors, tables, tokens)))

    def load(self, layout: BlockLayout, tensors: BlockTensors) -> LoadedBlock:
        """Builds a block whose activations and KV cache are quantized as the runtime would quantize them."""
        loaded = self.runner.load(layout.block, tensors)
        for key, scheme in () if self.source else layout.schemes.items():
            scales: ModuleTensors = {
                name: value for name, value in tensors[key].items() if name in ("pre_quant_scale", "input_scale")
            }
            loaded.linears[key].register_forward_pre_hook(partial(_as_served, scheme, scales))
        if layout.cache and self.rounds_cache and not self.source:
            loaded.cache_hook = partial(_as_cached, layout.cache, tensors[CACHE])
        return loaded

    def advance(self, layout: BlockLayout, batch_size: int) -> None:
        self.hidden = self.load(layout, self.read(layout)).run(self.hidden, batch_size)

    def head_tensors(self, head: BlockLayout, embeddings: BlockLayout) -> BlockTensors:
        tensors = self.read(head)
        return tensors if "head" in tensors else tensors | {"head": self.read(embeddings)["embedding"]}

    def logits(self, loaded: LoadedBlock, vocabulary: int, *, drop_last: bool) -> Iterator[Tensor]:
        """Yields the logits a few positions at a time, without any padding of the vocabulary."""
        rows = self.hidden[:, : self.hidden.shape[1] - drop_last].flatten(0, 1)
        for part in rows.split(max(_FEWEST_POSITIONS, _LOGITS_AT_ONCE // vocabulary)):
            yield loaded(part[None])[:, :vocabulary]


def _lookup(table: Tensor) -> Lookup:
    return lambda ids: table[ids]


def _as_served(scheme: QuantScheme, scales: ModuleTensors, linear: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    inputs = arguments[0] * scales["pre_quant_scale"] if "pre_quant_scale" in scales else arguments[0]
    return fake_quantize(scheme.inputs, inputs, scales.get("input_scale")) if scheme.inputs else inputs


def _as_cached(spec: QuantSpec, scales: ModuleTensors, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    shared = scales.get("cache_scale")
    return (
        fake_quantize(spec, keys, scales.get("key_scale", shared)),
        fake_quantize(spec, values, scales.get("value_scale", shared)),
    )
