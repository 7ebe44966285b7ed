"""What a finished job says about itself, saved beside the checkpoint."""

from math import nan
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import Refused
from .files import json_bytes, read_json_object, write_atomically

REPORT_FILE = "weightsmith-report.json"
LARGE_KL, BROKEN_KL = 0.5, 2.0
# Our own rule of thumb, by the most KL that each allows.
_VERDICTS = (
    (0.005, "Practically identical to the source."),
    (0.05, "Very close to the source."),
    (0.15, "A small loss: try it on your own task."),
    (LARGE_KL, "A noticeable loss: consider a format with more bits."),
    (BROKEN_KL, "A large loss: use a format with more bits."),
)


class Quality(BaseModel):
    """The written files against the source, on the same tokens."""

    kl: float  # mean per token, in nats, from the source's distribution
    perplexity: float | None = None  # None for a model that predicts no tokens
    source_perplexity: float | None = None
    top1: float = nan  # the share of tokens at which both predict the same next token
    tokens: int = 0
    text: str = "builtin"
    kl_error: float | None = None  # the standard error of `kl`
    cosine: float | None = None  # of an embedding model: the mean cosine similarity with the source's embeddings
    score_error: float | None = None  # of a reranker: the RMS error of its scores, as a share of their spread
    kl_without_cache: float | None = None  # with a quantized KV cache: the KL if that stayed in floats
    draft_top1: float | None = None  # the share of guesses on which a draft, or extra heads, agree with the float ones

    @property
    def kl_text(self) -> str:
        """The KL, with its standard error where that is known."""
        style = ".1e" if 0 < self.kl < 1e-4 else ".4f"
        return f"{self.kl:{style}}" + (f" ± {self.kl_error:{style}}" if self.kl_error is not None else "")

    @property
    def headline(self) -> tuple[str, str]:
        """The name and the value, in words, of the figure that suits what the model outputs."""
        if self.cosine is not None:
            return "Cosine", f"{self.cosine:.4f} with the source's embeddings"
        if self.score_error is not None:
            return "Scores", f"off by {self.score_error:.1%} of their spread"
        return "Perplexity", f"{self.source_perplexity or nan:.2f} -> {self.perplexity or nan:.2f}"

    @property
    def warning(self) -> str | None:
        """What to tell the user wherever the result is shown, if the loss is large."""
        if self.kl <= LARGE_KL:
            return None
        return (
            f"The loss is large (KL {self.kl:.3g}), so expect clearly worse answers. Try a format with more bits, "
            "a calibrated one such as int4_awq, a smaller --group-size, or --exclude for the worst layers."
        )

    @property
    def verdict(self) -> str:
        return next((words for limit, words in _VERDICTS if self.kl <= limit), "Broken: do not serve it.")


class Continuation(BaseModel):
    """What each model writes after one prompt, always taking its likeliest token."""

    prompt: str
    source: str
    converted: str


class Score(BaseModel):
    """One metric of a task, for the source and the result."""

    source: float
    result: float
    recovery: float | None = None  # the result in percent of the source, turned over where less is better
    recovery_error: float | None = None  # its standard error, from the two models' answers to the same questions

    @property
    def recovery_text(self) -> str:
        error = "" if self.recovery_error is None else f" ± {self.recovery_error:.1f}"
        return "undefined" if self.recovery is None else f"{self.recovery:.1f}%{error}"


class TaskScore(Score):
    """A task's first metric, and all of its metrics by name."""

    metric: str
    questions: int
    metrics: dict[str, Score]


class Report(BaseModel):
    """A finished job's facts. Every field has a default and unknown ones are kept, so any release opens any report."""

    model_config = ConfigDict(extra="allow")

    version: int = 1
    model: str = ""
    revision: str | None = None
    family: str = ""
    output: str = ""
    format: str = ""
    method: str | None = None
    dtype: str = ""
    target: str = ""
    runtime: str | None = None
    tp: int = 1
    pp: int = 1
    files: dict[str, int] = {}
    digests: dict[str, str] = {}  # the SHA-256 of each of those files but the weights
    source_bytes: int = 0
    weight_bytes: int = 0
    parameters: int = 0
    quantized_parameters: int = 0
    dropped: dict[str, str] = {}  # source tensors that were left out, and why
    calibration_tokens: int = 0
    starved_experts: dict[str, list[int]] = {}  # by layer: those that too few calibration tokens chose
    expert_tokens: dict[str, list[int]] = {}  # by layer: how many chose each
    device: str = ""
    seconds: float = 0
    peak_ram_bytes: int = 0
    peak_gpu_bytes: int | None = None
    quality: Quality | None = None
    tasks: dict[str, TaskScore] = {}  # what `eval` measured
    layer_formats: dict[str, str] = {}  # what `auto` chose
    layer_errors: dict[str, float] = {}  # as in `LayerError` events
    continuation: Continuation | None = None
    command: str | None = None
    loads_in: str | None = None  # a sentence that says which programs load the folder
    warnings: list[str] = []
    notes: list[str] = []
    # What it takes to read rank files back as the model that they were made from.
    source_config: dict[str, Any] = {}
    source_stores_head: bool = True

    @property
    def quantized_share(self) -> float:
        return min(self.quantized_parameters / max(self.parameters, 1), 1)

    def with_quality(self, quality: Quality | None) -> "Report":
        """The report with a new measurement, and with that one's warning in place of the old one's."""
        stale = self.quality and self.quality.warning
        warnings = [quality and quality.warning, *(text for text in self.warnings if text != stale)]
        return self.model_copy(update={"quality": quality, "warnings": list(filter(None, warnings))})

    def save(self, folder: Path) -> None:
        write_atomically(folder / REPORT_FILE, json_bytes(self.model_dump()))

    @classmethod
    def load(cls, folder: Path) -> "Report":
        try:
            return cls.model_validate({"files": None} | read_json_object(folder / REPORT_FILE))  # it has to list them
        except ValidationError as error:
            cause = f"{folder / REPORT_FILE} is not a report that this weightsmith reads."
            raise Refused(cause, "Upgrade weightsmith, or convert the model again.") from error
