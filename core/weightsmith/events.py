"""The events that a job emits. The core never prints; progress bars, the wizard and the log all read these."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

Stage = Literal[
    "prepare", "download", "search", "gradients", "convert", "verify", "compare", "load", "score", "start", "upload"
]


@dataclass(frozen=True)
class Progress:
    """A stage has finished `done` of `total` units. They are bytes for a download or an upload, and otherwise steps."""

    stage: Stage
    done: int
    total: int
    detail: str = ""
    at: float = field(default_factory=time.time)
    left: float | None = None  # the seconds until the whole job is done, where a conversion can tell


@dataclass(frozen=True)
class Batch:
    """Of the `total` batches of calibration samples, `done` have passed through the current layer."""

    done: int
    total: int
    tokens_per_second: float  # through this one layer


@dataclass(frozen=True)
class LayerError:
    """The relative error that quantization caused in a layer's linears, where 0.01 is 1%."""

    name: str
    error: float


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Ended:
    """The last event of a recorded job."""

    state: Literal["done", "failed", "cancelled", "interrupted"]
    exit_code: int
    message: str = ""
    report: dict[str, Any] | None = None


Event = Progress | Batch | LayerError | Notice | Ended
Listener = Callable[[Event], None]

_KINDS = {kind.__name__: kind for kind in get_args(Event)}


def ignore(event: Event) -> None:
    """Discards an event. It is the listener for callers that want no progress."""


def to_line(event: Event) -> str:
    return json.dumps({"event": type(event).__name__, **asdict(event)}) + "\n"


def from_line(line: str | bytes) -> Event:
    values = json.loads(line)
    event: Event = _KINDS[values.pop("event")](**values)
    return event
