"""Opens the reader that suits a quantized checkpoint."""

from torch import Tensor

from ..tensors import TensorFiles
from .named_reader import NamedReader
from .named_tensors import NamedTensors
from .trtllm_ranks import RankFiles
from .trtllm_ranks_reader import RankReader


def open_reader(checkpoint: NamedTensors | RankFiles) -> NamedReader | RankReader:
    files = TensorFiles({file: checkpoint.repository.fetch(file) for file in checkpoint.files})
    if isinstance(checkpoint, RankFiles):
        return RankReader(checkpoint, files)
    headers = checkpoint.stored

    def read(name: str, part: range | None) -> Tensor:
        return files.read(headers[name].file, headers[name].stored_name or name, part)

    return NamedReader(checkpoint, read)
