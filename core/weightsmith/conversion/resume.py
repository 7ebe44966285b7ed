"""Records how far a job has safely come. The resume file also holds the hidden states at that step."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import TracebackType
from typing import Self

from ..compute.activations import ActivationCache, OffloadPolicy
from ..compute.state_files import FLOAT_MODEL, StateFile, write_states
from ..compute.throttle import SaveThrottle
from ..files import sync
from ..formats.catalogue import FormatName
from .identity import Identity


@dataclass(frozen=True)
class RunStats:
    """What a job has learnt so far, for its report and its saved recipe."""

    starved_experts: dict[str, list[int]] = field(default_factory=dict)
    expert_tokens: dict[str, list[int]] = field(default_factory=dict)
    layer_errors: dict[str, float] = field(default_factory=dict)
    batch_size: int | None = None  # that the job began with
    smaller_batches: dict[int, int] = field(default_factory=dict)
    layer_formats: dict[str, FormatName] = field(default_factory=dict)

    def with_experts(self, layer: str, tokens: list[int], starved: list[int]) -> "RunStats":
        all_starved = self.starved_experts | ({layer: starved} if starved else {})
        return replace(self, expert_tokens=self.expert_tokens | {layer: tokens}, starved_experts=all_starved)


@dataclass
class ResumeState:
    """The first step that is not safely on disk, and the hidden states that go into it."""

    step: int = 0
    states: dict[str, ActivationCache] = field(default_factory=dict)  # named by their tokens and their model
    stats: RunStats = field(default_factory=RunStats)

    def take_states(self) -> dict[str, ActivationCache]:
        """Hands the hidden states over, so that they can be freed after the first step."""
        taken, self.states = self.states, {}
        return taken


class ResumeFile:
    """The file that says up to which step the weight files in `folder` are complete."""

    def __init__(self, path: Path, folder: Path, identity: Identity) -> None:
        self.path, self._folder, self._identity = path, folder, identity

    def load(self, offload: OffloadPolicy) -> ResumeState | None:
        """The saved state, or None if it is another job's, or if it or the weight files have been damaged since."""
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            facts = (file := StateFile(self.path)).facts
            if self._identity.matches(facts["fingerprint"]) and facts["files"] == self._file_sizes(facts["files"]):
                found = facts["findings"]
                found["smaller_batches"] = {int(step): size for step, size in found["smaller_batches"].items()}
                return ResumeState(facts["step"], file.states(offload), RunStats(**found))
        return None

    def save(self, state: ResumeState) -> float:
        """Syncs the weights and then saves the state. Returns the seconds that the hidden states took."""
        names = [str(path.relative_to(self._folder)) for path in self._folder.rglob("*.safetensors")]
        sync(*(self._folder / name for name in names), self._folder)
        started, identity = time.monotonic(), self._identity
        facts: dict[str, object] = {"fingerprint": identity.fingerprint, "settings": identity.settings}
        facts |= {"version": identity.version, "step": state.step, "findings": asdict(state.stats)}
        write_states(self.path, facts | {"files": self._file_sizes(names)}, state.states)
        return time.monotonic() - started if FLOAT_MODEL in state.states else 0

    def _file_sizes(self, names: list[str]) -> dict[str, int]:
        return {name: (self._folder / name).stat().st_size for name in names}


class ResumeWriter:
    """Saves states in the background as often as the disk keeps up, and the newest one whatever ends the job."""

    def __init__(self, file: ResumeFile) -> None:
        self._file, self._thread = file, ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._unsaved: tuple[ResumeState, Future[None]] | None = None
        self._throttle = SaveThrottle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._thread.shutdown()
        with suppress(Exception) if error else nullcontext():  # the first error is the one to tell
            self.catch_up()

    def catch_up(self) -> None:
        """Returns once the newest state is on the disk."""
        if self._saving:
            self._saving.result()
        if self._unsaved:
            self._save(*self._unsaved)
            self._unsaved = None

    def reached(self, state: ResumeState, written: Future[None]) -> None:
        self._unsaved = state, written
        if self._saving and not (self._saving.done() and self._throttle.is_rested):
            return
        if self._saving:
            self._saving.result()
        self._saving, self._unsaved = self._thread.submit(self._save, state, written), None

    def _save(self, state: ResumeState, written: Future[None]) -> None:
        written.result()
        self._throttle.rest_after(self._file.save(state))
