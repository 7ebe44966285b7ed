"""Reads TensorRT-LLM's rank files: a block as its codes and scales, or one tensor as floats."""

from functools import lru_cache

from torch import Tensor

from ...compute.tensor_io import TORCH_DTYPES
from ...formats.quantize import BlockTensors
from ...targets.codec import decode
from ...targets.layout import BlockLayout
from ..model import Model
from ..tensors import TensorFiles
from .decoding import real_weight, with_rows_of
from .trtllm_ranks import RankFiles


class RankReader:
    def __init__(self, checkpoint: RankFiles, files: TensorFiles) -> None:
        self._checkpoint, self._files = checkpoint, files
        self._places = {
            name: (number, module, is_bias)
            for number, block in enumerate(checkpoint.architecture.blocks())
            for module in block.modules
            for is_bias, name in enumerate(block.stored_shapes(module))
        }
        # Tensors are asked for a block at a time, and one stored tensor can hold the pieces of many.
        self._last_block = lru_cache(maxsize=1)(lambda number: self._decoded(checkpoint.blocks[number]))

    def floats(self, name: str) -> Tensor:
        number, module, is_bias = self._places[name]
        layout, tensors = self._checkpoint.blocks[number], self._last_block(number)[module.key]
        value = tensors["bias"] if is_bias else real_weight(layout.schemes.get(module.key), tensors)
        value = with_rows_of(module, layout.block.module(module.key), value)
        if value.ndim == 2:
            value = value[:, : module.shape[1]].T if module.transposed else value[:, : module.shape[1]]
        return value.to(TORCH_DTYPES[self._checkpoint.headers[name].dtype], copy=True).contiguous()

    def codes(self, model: Model, layout: BlockLayout) -> BlockTensors:
        tensors = self._decoded(layout)
        if layout.block.kind == "head" and "head" not in tensors:
            embeddings = self._checkpoint.blocks[0]
            table = self._decoded(embeddings)["embedding"]["weight"]
            rows = with_rows_of(layout.block.module("head"), embeddings.block.module("embedding"), table)
            tensors["head"] = {"weight": rows}
        return tensors

    def _decoded(self, layout: BlockLayout) -> BlockTensors:
        return decode(layout, lambda stored: self._files.read(stored.file, stored.name))
