"""What every kind of checkpoint comes down to: a Hugging Face config, and lazily read tensors under its names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from .pickle.index import ENDINGS
from .repository import Repository, TensorHeader

if TYPE_CHECKING:
    from torch import Tensor

ReadTensor = Callable[[str], "Tensor"]
# Reads a source's tensor: a stretch of its first axis, or with None all of it.
ReadPart = Callable[["Source", str, range | None], "Tensor"]


@dataclass(frozen=True)
class StoredFile:
    repository: Repository
    name: str
    size: int

    @property
    def is_here(self) -> bool:
        return self.repository.local_path(self.name) is not None


class Derivation(Protocol):
    """A way to compute each of a source's tensors from a few tensors of other sources, as dequantizing does."""

    def files_of(self, tensor: str) -> list[StoredFile]: ...

    def reads_parts(self, tensor: str) -> bool: ...

    def read(self, tensor: str, part: range | None, read: ReadPart) -> "Tensor":
        """The tensor, or a stretch of its first axis. It is asked for a stretch only where it `reads_parts`."""


@dataclass(frozen=True)
class Source:
    repository: Repository
    config: dict[str, Any]
    headers: dict[str, TensorHeader]  # empty where there is only a config
    # Called once all the weight files are on this machine. Without it or a derivation, they are as the headers say.
    open: Callable[[], ReadTensor] | None = None
    container: str = "Hugging Face"
    files: Mapping[str, int] | None = None  # what is read from the repository, with sizes, if not what the headers name
    tokenizer: Repository | None = None  # where its files are not simply the repository's
    dropped: Mapping[str, str] = field(default_factory=dict)  # stored tensors that have no header here, and why
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    derivation: Derivation | None = None
    merged_into: "Source | None" = None  # the base model of an adapter, if that is in another repository

    @property
    def weight_files(self) -> dict[str, int]:
        if self.files is not None:
            return dict(self.files)
        return {file: self.repository.files[file] for file in sorted({h.file for h in self.headers.values()})}

    def files_of(self, tensor: str) -> list[StoredFile]:
        if self.derivation:
            return list(dict.fromkeys(self.derivation.files_of(tensor)))
        if self.open:
            return self.stored_files
        name = self.headers[tensor].file
        return [StoredFile(self.repository, name, self.repository.files[name])]

    def reads_parts(self, tensor: str) -> bool:
        """Whether a stretch of the tensor's first axis can be read without the rest."""
        if self.derivation:
            return self.derivation.reads_parts(tensor)
        return self.open is None and not self.headers[tensor].file.endswith(ENDINGS)

    @property
    def stored_files(self) -> list[StoredFile]:
        return [StoredFile(self.repository, name, size) for name, size in self.weight_files.items()]
