"""Reads a written checkpoint back, with its weights dequantized as the runtime's kernels would use them."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ..architecture import CACHE
from ..compute.placement import Placement
from ..compute.transfer import HOST, upload
from ..errors import Refused
from ..formats.quantize import BlockTensors, ModuleTensors, dequantize, quantize_rtn, rows_at_a_time
from ..formats.spec import QuantScheme
from ..sources.repository import read_headers
from ..sources.tensors import TensorFiles
from ..targets.codec import decode
from ..targets.layout import BlockLayout, Layout, StoredTensor
from ..wording import listed


class CheckpointReader:
    """Reads the files of one of our outputs. It finds tensors by the files' own headers, as a runtime would."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        fix = "The checkpoint is damaged: copy it or convert it again."
        if absent := [name for name in layout.files if not (folder / name).is_file()]:
            raise Refused(f"{folder} lacks {listed(absent, 'and', most=3)}.", fix)
        for name, file in layout.files.items():
            shapes = {tensor: header.shape for tensor, header in read_headers(folder / name).items()}
            if wrong := [tensor.name for tensor in file.tensors.values() if shapes.get(tensor.name) != tensor.shape]:
                raise Refused(f"{folder / name} lacks, or has in another shape, {listed(wrong, 'and', most=3)}.", fix)
        self._files = TensorFiles({name: folder / name for name in layout.files})

    def read(self, block: BlockLayout, placement: Placement) -> BlockTensors:
        return as_multiplied(block, lambda stored: self._files.read(stored.file, stored.name), placement)


def as_multiplied(block: BlockLayout, read: Callable[[StoredTensor], Tensor], placement: Placement) -> BlockTensors:
    """The block with real numbers for weights, as the runtime's kernels would multiply by them."""
    home = HOST if any(map(placement.offloads, block.block.modules)) else placement.device
    return multiplied(block, decode(block, lambda stored: upload(read(stored), home).to(home)), placement)


def multiplied(block: BlockLayout, tensors: BlockTensors, placement: Placement) -> BlockTensors:
    """Replaces a block's codes by real numbers, and moves all but the offloaded weights to the device."""
    if block.cache and CACHE not in tensors:  # the layout fixes its scales at 1
        tensors[CACHE] = {"cache_scale": torch.ones(())}
    for key, module in tensors.items():
        if scheme := block.schemes.get(key):
            module["weight"] = _real(scheme, module)
        stays = "weight" if key != CACHE and placement.offloads(block.block.module(key)) else None
        tensors[key] = {name: v if name == stays else upload(v, placement.device) for name, v in module.items()}
    return tensors


def _real(scheme: QuantScheme, module: ModuleTensors) -> Tensor:
    codes = module["weight"]
    real, height = (
        torch.empty_like(codes, dtype=torch.float32, memory_format=torch.contiguous_format),
        rows_at_a_time(codes),
    )
    for start in range(0, len(codes), height):
        rows = {name: value[start : start + height] if value.ndim == 2 else value for name, value in module.items()}
        real[start : start + height] = dequantize(
            scheme, quantize_rtn(scheme, rows["weight"]) if scheme.at_load else rows
        )
    return real
