"""Reads a block's source tensors, checks their values, and pads them to the sizes of its layout."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..architecture import Block, Key, Module
from ..compute.placement import ON_HOST, Placement
from ..dtypes import DtypeName
from ..errors import Failed
from ..formats.quantize import BlockTensors
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout


def read_block(source: SourceWeights, layout: BlockLayout, without: Collection[Key] = ()) -> BlockTensors:
    """A block's padded tensors in host memory. They keep the source's type, so that nothing is rounded twice."""
    block = layout.block
    stored = {piece.key for entry in layout.entries for piece in entry.pieces}
    modules = [module for module in block.modules if module.key in stored and module.key not in without]
    tensors = source.read(block, ON_HOST, modules, getattr(torch, layout.dtype))
    check_block(block, tensors, layout.dtype)
    return pad(tensors, block)


def check_block(block: Block, tensors: BlockTensors, dtype: DtypeName | None) -> None:
    """Fails on weights that are not finite, or not so in `dtype`. Passthrough tensors may hold anything."""
    for module in map(block.module, tensors if block.kind != "passthrough" else ()):
        for value, ref in zip(tensors[module.key].values(), block.weight_refs(module), strict=True):
            check_values(value, ref.tensor, None if module.kept_type else dtype)


def check_values(value: Tensor, name: str, dtype: DtypeName | None) -> None:
    """Fails on a tensor that is not finite, or that would overflow when it is cast to `dtype`."""
    if not (value.is_floating_point() and value.numel()):
        return
    extremes = torch.stack((value if value.itemsize > 1 else value.float()).aminmax())
    if not extremes.isfinite().all():
        raise Failed(f"The source's {name} holds NaN or infinity.", "Get the model again, or another revision.")
    if dtype and not extremes.to(getattr(torch, dtype)).isfinite().all():
        raise Failed(f"{name} has values too large for {dtype}.", "Use --dtype bfloat16 or float32.")


def pad(tensors: BlockTensors, block: Block) -> BlockTensors:
    """The tensors, padded with zeros to the block's sizes. If none needs that, it is the very same dict."""
    padded: BlockTensors = {
        key: {content: _padded(value, block.module(key)) for content, value in module.items()}
        for key, module in tensors.items()
    }
    is_same = all(padded[key][content] is value for key in tensors for content, value in tensors[key].items())
    return tensors if is_same else padded


def place(tensors: BlockTensors, block: Block, placement: Placement) -> None:
    """Moves a block's tensors to the device, except for those that are offloaded or only pass through."""
    for key in tensors if block.kind != "passthrough" else ():
        tensors[key] = {content: placement.place(block.module(key), value) for content, value in tensors[key].items()}


def _padded(value: Tensor, module: Module) -> Tensor:
    wanted = module.shape[: value.ndim]
    if value.shape == wanted:
        return value
    spans = len(module.rows) if module.groups == 1 and len(value) != wanted[0] else 1  # each gets its own zeros
    whole = value.new_zeros(spans, wanted[0] // spans, *wanted[1:])
    parts = torch.unflatten(value, 0, (spans, -1))
    whole[tuple(map(slice, parts.shape))] = parts
    return whole.flatten(0, 1)
