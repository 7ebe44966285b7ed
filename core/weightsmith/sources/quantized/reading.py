"""Opens the reader that suits a quantized checkpoint."""

from ..tensors import TensorFiles
from .named_reader import NamedReader
from .named_tensors import NamedTensors
from .trtllm_ranks import RankFiles
from .trtllm_ranks_reader import RankReader


def open_reader(checkpoint: NamedTensors | RankFiles) -> NamedReader | RankReader:
    files = TensorFiles({file: checkpoint.repository.fetch(file) for file in checkpoint.files})
    return NamedReader(checkpoint, files) if isinstance(checkpoint, NamedTensors) else RankReader(checkpoint, files)
