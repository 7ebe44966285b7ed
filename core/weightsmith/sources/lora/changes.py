"""The changes that an adapter makes to its base model's tensors, each in terms of the adapter's tensor names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    """Where a stored tensor lies within a parameter of the model as transformers holds it."""

    stored: str
    expert: int | None = None  # its place in a stack, where the files keep experts apart
    first_row: int = 0  # where several stored matrices make one
    transposed: bool = False


@dataclass(frozen=True)
class Replacement:
    """A tensor that the adapter holds in full."""

    tensor: str
    is_split: bool = False  # several stored tensors each take a part of it


@dataclass(frozen=True)
class LowRank:
    """LoRA's update, scale * B @ A. The factors of a stack hold those of all its experts."""

    a: str
    b: str
    scale: float
    transposed: bool  # the parameter is [in, out]
    experts: int = 1
    magnitude: str | None = None  # DoRA's length for each output
    rounds_first: bool = False  # PEFT casts the update before adding it, for all but linears


@dataclass(frozen=True)
class BiasShift:
    """The bias of LoRA's B, which is scaled like the update."""

    tensor: str
    scale: float


@dataclass(frozen=True)
class TokenRows:
    """New values for a few rows of an embedding or head."""

    tensor: str
    rows: tuple[int, ...]


Change = Replacement | LowRank | BiasShift | TokenRows


@dataclass(frozen=True)
class Edit:
    place: Place
    change: Change
