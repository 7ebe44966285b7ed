"""Reads a stored checkpoint's numbers: a block as its codes and scales, or one tensor as floats."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from ...architecture import CACHE, Block, Layer, Module
from ...errors import Failed
from ...formats.packing import unpack_words
from ...formats.rounding import CODE_TYPE, BlockTensors, ModuleTensors, dequantize
from ...formats.scheme import BITS, Scheme
from ...targets.codec import TORCH_DTYPES, decode
from ...targets.layout import BlockLayout, Entry, Piece, StoredTensor
from ..model import Model
from ..tensors import TensorFiles
from . import Checkpoint
from .named_tensors import GROUP_INDEX, ZERO_POINT, NamedTensors, StoredLinear
from .rank_files import RankFiles

_NO_BLOCK = Block("layer", "", Layer(()))


def open_reader(checkpoint: Checkpoint) -> "NamedReader | RankReader":
    files = TensorFiles({file: checkpoint.repository.fetch(file) for file in checkpoint.files})
    return NamedReader(checkpoint, files) if isinstance(checkpoint, NamedTensors) else RankReader(checkpoint, files)


def with_rows_of(wanted: Module, held: Module, value: Tensor, fill: float = 0) -> Tensor:
    """The rows of `held` where `wanted`, the same module with other padding, has them."""
    if wanted.shape[0] == held.shape[0]:
        return value
    result = value.new_full((wanted.shape[0], *value.shape[1:]), fill)
    for index, spans in enumerate(zip(wanted.rows, held.rows, strict=True)):
        part = range(min(span.size for span in spans))
        to, of = ([row for rows in module.stored_rows(index, part) for row in rows] for module in (wanted, held))
        result[to] = value[of]
    return result


def _real_weight(scheme: Scheme | None, tensors: ModuleTensors) -> Tensor:
    """The weight that takes the linear's own input, before any pre-scale."""
    if scheme is None or scheme.at_load:
        return tensors["weight"]
    weight = dequantize(replace(scheme, through_fp8=False, fp8_scales=False), tensors)
    return weight.mul_(tensors["pre_scale"]) if "pre_scale" in tensors else weight


class NamedReader:
    def __init__(self, checkpoint: NamedTensors, files: TensorFiles) -> None:
        self._checkpoint, self._files = checkpoint, files

    def floats(self, name: str) -> Tensor:
        path = name.removesuffix(".weight")
        if (linear := self._checkpoint.linears.get(path)) is None:
            return self._stored(name)
        weight = _real_weight(linear.scheme, self._decoded(path, linear))
        weight = weight.to(TORCH_DTYPES[self._checkpoint.headers[name].dtype])
        return (weight.T if linear.is_conv1d else weight).contiguous()

    def codes(self, model: Model, layout: BlockLayout) -> BlockTensors:
        block, checkpoint = layout.block, self._checkpoint
        tensors: BlockTensors = {}
        for module in block.modules:
            first, *bias = (model.source_name(name) or name for name in block.stored_shapes(module))
            if module.key in layout.schemes:
                path = checkpoint.path_of(model, block, module)
                tensors[module.key] = self._decoded(path, checkpoint.linears[path])
            else:
                value = self.floats(first).T.contiguous() if module.transposed else self.floats(first)
                tensors[module.key] = {"tensor" if module.kind == "tensor" else "weight": value}
            if bias:
                tensors[module.key]["bias"] = self._stored(bias[0])
        if layout.cache and block.layer is not None:
            scales = checkpoint.cache_scales.get(block.layer, {})
            stored: ModuleTensors = {what: self._stored(name).float().reshape(()) for what, name in scales.items()}
            tensors[CACHE] = stored or {"cache_scale": torch.ones(())}  # as runtimes take it
        return tensors

    def _stored(self, name: str) -> Tensor:
        return self._files.read(self._checkpoint.stored[name].file, name)

    def _decoded(self, path: str, linear: StoredLinear) -> ModuleTensors:
        scale_names = [f"{path}.{field.suffix}" for field in linear.fields if field.holds == "scale"]

        def read(stored: StoredTensor) -> Tensor:
            value = self._stored(stored.name)
            return self._by_group(path, linear, value.float()) if stored.name in scale_names else value

        entry = Entry("", path, (Piece(path, *map(range, linear.shape)),), linear.fields)
        tensors = decode(BlockLayout(_NO_BLOCK, "float32", {path: linear.scheme}, (entry,)), read)[path]
        tensors.setdefault("scale", torch.ones(linear.shape[0], 1))
        if (name := f"{path}.{ZERO_POINT}") in self._checkpoint.stored:
            zeros, numbers = self._stored(name), linear.scheme.weights
            if zeros.dtype == torch.int32:  # packed like the codes, but along the rows
                zeros = unpack_words(zeros.T, BITS[numbers.element], linear.shape[0]).T
            zeros = self._by_group(path, linear, zeros.float())
            tensors["weight"] = tensors["weight"] - zeros.repeat_interleave(numbers.group or linear.shape[1], dim=1)
        return tensors | {"weight": tensors["weight"].to(CODE_TYPE)}

    def _by_group(self, path: str, linear: StoredLinear, values: Tensor) -> Tensor:
        """One value for each tile, as one for each row and each of the scheme's groups."""
        (rows, columns), (height, width) = linear.shape, linear.tile
        values = values.reshape(-(-rows // height), -1)[torch.arange(rows) // height]
        if linear.scheme.weights.group != 1:
            return values
        tiles = torch.arange(columns) // width
        if (name := f"{path}.{GROUP_INDEX}") in self._checkpoint.stored and (order := self._stored(name)).min() >= 0:
            tiles = order.long().flatten()
        if tiles.max() >= values.shape[1]:
            raise Failed(f"{name} names a group that has no scale.", "Get the model again, or give its original.")
        return values[:, tiles]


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
        value = tensors["bias"] if is_bias else _real_weight(layout.schemes.get(module.key), tensors)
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
