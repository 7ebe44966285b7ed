"""Reads a quantized checkpoint in a Hugging Face layout: a block as its codes and scales, or one tensor as floats."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...architecture import CACHE, Block, Layer, WeightRef
from ...compute.tensor_io import TORCH_DTYPES
from ...dtypes import ceil_div
from ...errors import Failed
from ...formats.packing import unpack_fp4, unpack_words
from ...formats.quantize import CODE_TYPE, BlockTensors, ModuleTensors
from ...formats.spec import BITS
from ...targets.codec import decode
from ...targets.layout import BlockLayout, Entry, Piece, StoredTensor
from ..model import Model
from ..tensors import referenced_rows
from .decoding import real_scales, real_stack, real_weight
from .named_tensors import GROUP_INDEX, NamedTensors, StoredLinear
from .stacks import StoredStack

_NO_BLOCK = Block("layer", "", Layer(()))


class NamedReader:
    def __init__(self, checkpoint: NamedTensors, read: Callable[[str, range | None], Tensor]) -> None:
        """`read` gives a stretch of a stored tensor's first axis, or with None all of it."""
        self._checkpoint, self._read = checkpoint, read

    def floats(self, name: str, part: range | None = None) -> Tensor:
        """A tensor of the float model. Of any but a quantized linear, `part` picks a stretch of the first axis."""
        if stack := self._checkpoint.stacks.get(name):
            dtype = TORCH_DTYPES[self._checkpoint.headers[name].dtype]
            return real_stack(stack, self._read(stack.codes, part), self._read(stack.scales, part), dtype)
        path = name.removesuffix(".weight")
        if (linear := self._checkpoint.linears.get(path)) is None:
            return self._read(name, part)
        weight = real_weight(linear.scheme, self._decoded(path, linear))
        weight = weight.to(TORCH_DTYPES[self._checkpoint.headers[name].dtype])
        return (weight.T if linear.is_conv1d else weight).contiguous()

    def codes(self, model: Model, layout: BlockLayout) -> BlockTensors:
        block, checkpoint = layout.block, self._checkpoint
        tensors: BlockTensors = {}
        for module in block.modules:
            refs = block.weight_refs(module)
            first, *bias = (ref._replace(tensor=model.source_name(ref.tensor) or ref.tensor) for ref in refs)
            if module.key not in layout.schemes:
                tensors[module.key] = {"tensor" if module.kind == "tensor" else "weight": self._referenced(first)}
            elif first.expert is not None:
                tensors[module.key] = self._mxfp4_expert(checkpoint.stacks[first.tensor], first.expert)
            else:
                path = checkpoint.path_of(model, block, module)
                tensors[module.key] = self._decoded(path, checkpoint.linears[path])
            if bias:
                tensors[module.key]["bias"] = self._referenced(bias[0])
        if layout.cache and block.layer is not None:
            scales = checkpoint.cache_scales.get(block.layer, {})
            stored: ModuleTensors = {what: self._stored(name).float().reshape(()) for what, name in scales.items()}
            tensors[CACHE] = stored or {"cache_scale": torch.ones(())}  # as runtimes take it
        return tensors

    def _stored(self, name: str) -> Tensor:
        return self._read(name, None)

    def _referenced(self, ref: WeightRef) -> Tensor:
        if ref.expert is None:
            return referenced_rows(ref, self.floats(ref.tensor))
        return referenced_rows(ref, self.floats(ref.tensor, range(ref.expert, ref.expert + 1))[0])

    def _mxfp4_expert(self, stack: StoredStack, expert: int) -> ModuleTensors:
        codes, scales = (self._read(name, range(expert, expert + 1))[0] for name in (stack.codes, stack.scales))
        return {"weight": unpack_fp4(codes.flatten(1)).to(CODE_TYPE), "scale": real_scales(scales)}

    def _decoded(self, path: str, linear: StoredLinear) -> ModuleTensors:
        by_block = {
            f"{path}.{field.suffix}": field for field in linear.fields if field.holds in ("scale", "zero_point")
        }

        is_fp4 = linear.scheme.weights.element == "fp4"

        def read(stored: StoredTensor) -> Tensor:
            value = self._stored(stored.name)
            if stored.name not in by_block:
                return value.view(torch.uint8) if value.dtype == torch.int8 and is_fp4 else value
            if by_block[stored.name].holds == "scale":
                value = real_scales(value)
            if value.dtype == torch.int32:  # zero points are packed like the codes, but along each column
                value = unpack_words(value.T, BITS[linear.scheme.weights.element], linear.shape[0]).T
            return self._by_group(path, linear, value.float())

        fields = tuple(replace(field, dtype="F32") if field.holds == "scale" else field for field in linear.fields)
        entry = Entry("", path, (Piece(path, *map(range, linear.shape)),), fields)
        tensors = decode(BlockLayout(_NO_BLOCK, "float32", {path: linear.scheme}, (entry,)), read)[path]
        tensors.setdefault("scale", torch.ones(linear.shape[0], 1))
        return tensors | {"weight": tensors["weight"].to(CODE_TYPE)}

    def _by_group(self, path: str, linear: StoredLinear, values: Tensor) -> Tensor:
        """Spreads one value for each stored block to one for each row and each of the scheme's groups."""
        (rows, columns), (height, width) = linear.shape, linear.block
        values = values.reshape(ceil_div(rows, height), -1)[torch.arange(rows) // height]
        if linear.scheme.weights.group != 1:
            return values
        tiles = torch.arange(columns) // width
        if (name := f"{path}.{GROUP_INDEX}") in self._checkpoint.stored and (order := self._stored(name)).min() >= 0:
            tiles = order.long().flatten()
        if tiles.max() >= values.shape[1]:
            raise Failed(f"{name} names a group that has no scale.", "Get the model again, or give its original.")
        return values[:, tiles]
