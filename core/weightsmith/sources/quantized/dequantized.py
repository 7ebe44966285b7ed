"""The floats of a quantized checkpoint, each made from only its own codes and scales."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..source import ReadPart, Source, StoredFile
from .named_tensors import NamedTensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Dequantized:
    """The derivation of a source that is read with --dequantize."""

    checkpoint: NamedTensors
    stored: Source  # the codes and scales, as the files have them

    def files_of(self, tensor: str) -> list[StoredFile]:
        return [file for name in self.checkpoint.made_from(tensor) for file in self.stored.files_of(name)]

    def reads_parts(self, tensor: str) -> bool:
        is_linear = tensor.removesuffix(".weight") in self.checkpoint.linears
        return not is_linear and all(map(self.stored.reads_parts, self.checkpoint.made_from(tensor)))

    def read(self, tensor: str, part: range | None, read: ReadPart) -> "Tensor":
        from .named_reader import NamedReader  # it needs torch, which a plan does without

        return NamedReader(self.checkpoint, lambda name, rows: read(self.stored, name, rows)).floats(tensor, part)
