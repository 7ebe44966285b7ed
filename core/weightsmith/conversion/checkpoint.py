"""A checkpoint's weight files: each tensor is written once, in place, and read back the same way."""

from pathlib import Path

import torch
from torch import Tensor

from ..errors import Failed, Refused
from ..formats.rounding import BlockTensors, dequantize, round_weight
from ..sources.repository import read_headers
from ..sources.tensors import TensorFiles
from ..targets.codec import decode, encode
from ..targets.layout import BlockLayout, Layout, StoredTensor
from ..wording import listed


def is_finite(tensor: Tensor) -> bool:
    if tensor.dtype == torch.float8_e4m3fn:  # it has no infinity, and one NaN of each sign
        return bool((tensor.view(torch.uint8) & 0x7F).amax() != 0x7F)
    return not (tensor.is_floating_point() and tensor.numel()) or bool(torch.stack(tensor.aminmax()).isfinite().all())


class CheckpointWriter:
    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._files = folder, layout.files
        for name, file in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
            with (folder / name).open("r+b") as stream:
                stream.write(file.header)
                stream.truncate(file.size)

    def write(self, block: BlockLayout, tensors: BlockTensors) -> None:
        for stored, tensor in encode(block, tensors):
            if block.block.kind != "carried" and not is_finite(tensor):
                cause = f"{stored.name} ({block.block.name}) would hold numbers that are not finite in {stored.dtype}."
                raise Failed(cause, "Try --dtype bfloat16, which has a wider range, or another --format.")
            with (self._folder / stored.file).open("r+b") as stream:
                stream.seek(self._files[stored.file].offsets[stored.name])
                stream.write(tensor.reshape(-1).contiguous().view(torch.uint8).cpu().numpy().data)


class CheckpointReader:
    """Finds tensors by the files' own headers, so it sees what a runtime would."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        fix = "The checkpoint is damaged: copy it or convert it again."
        if absent := [name for name in layout.files if not (folder / name).is_file()]:
            raise Refused(f"{folder} lacks {listed(absent, 'and', most=3)}.", fix)
        for name, file in layout.files.items():
            shapes = {tensor: header.shape for tensor, header in read_headers(folder / name).items()}
            if wrong := [tensor.name for tensor in file.tensors.values() if shapes.get(tensor.name) != tensor.shape]:
                raise Refused(f"{folder / name} lacks, or has in another shape, {listed(wrong, 'and', most=3)}.", fix)
        self._files = TensorFiles({name: folder / name for name in layout.files})

    def read(self, block: BlockLayout, device: torch.device) -> BlockTensors:
        """The block with real numbers for weights, as the runtime's kernels would multiply by them."""

        def read_tensor(stored: StoredTensor) -> Tensor:
            return self._files.read(stored.file, stored.name).to(device)

        tensors = decode(block, read_tensor)
        for key, scheme in block.schemes.items():
            if scheme.at_load:
                tensors[key] |= round_weight(scheme, tensors[key]["weight"])
            tensors[key]["weight"] = dequantize(scheme, tensors[key])
        return tensors
