"""Everything that a job reads, made ready: text as tokens first, since it can still be refused, then the weights."""

from dataclasses import dataclass
from pathlib import Path

from ..calibration.data import DEFAULT_LENGTH, Data, find_data
from ..calibration.dataset_rows import pinned
from ..calibration.documents import builtin_documents
from ..calibration.samples import Packer, Samples, documents_of
from ..errors import Failed, Refused
from ..events import Listener, Notice, Progress
from ..recipe import Calibration
from ..running.runner import default_batch_size
from ..sources.access import HubAccess
from ..sources.model import Model
from ..sources.tensors import SourceWeights

VERIFICATION_WINDOWS = 8


@dataclass(frozen=True)
class CalibrationSet:
    samples: Samples
    settings: Calibration  # with all that it takes to draw the same samples again


def draw_calibration(packer: Packer, data: Data, access: HubAccess, listen: Listener) -> CalibrationSet:
    data = pinned(data, access)
    asked = data.settings
    assert asked.samples and asked.length
    samples = packer.draw(documents_of(data, access), asked.data, asked.samples, asked.length, asked.seed)
    if samples.tokens < asked.samples * asked.length:
        got = f"{len(samples.windows)} x {len(samples.windows[0])} tokens"
        listen(
            Notice(f"{asked.data} gives only {got}, not the {asked.samples} x {asked.length} asked for.", warning=True)
        )
    if asked.sha256 not in (None, samples.sha256):
        text = (
            "The calibration tokens are not those that the recipe recorded, so the result will differ from that run's."
        )
        listen(Notice(text, warning=True))
    facts = {"sha256": samples.sha256, "batch_size": asked.batch_size or default_batch_size(asked.length)}
    return CalibrationSet(samples, asked.model_copy(update=facts))


def verification_samples(packer: Packer, model: Model, text: Path | None, access: HubAccess) -> Samples:
    if text is None:
        documents = builtin_documents("verification")
    elif text.exists():
        documents = documents_of(find_data(Calibration(data=str(text))), access)
    else:
        raise Refused(f"There is no file {text}.", "Check the path.")
    length = min(DEFAULT_LENGTH, model.architecture.positions)
    return packer.first(documents, str(text or "The built-in text"), VERIFICATION_WINDOWS, length)


def fetch_weights(model: Model, listen: Listener) -> SourceWeights:
    total, done = model.download_size, 0
    for file, size in model.weight_files.items():
        if model.repository.local_path(file):
            continue
        shown = -1

        def show(received: int, file: str = file, before: int = done) -> None:
            nonlocal shown
            if (thousandths := 1000 * (before + received) // total) != shown:
                shown = thousandths
                listen(Progress("download", min(before + received, total - 1), total, file))

        show(0)
        try:
            model.repository.fetch(file, show)
        except Refused as error:
            raise Failed(
                error.problems[0].cause, f"{error.problems[0].fix} Then run the same command again."
            ) from error
        done += size
    if total:
        listen(Progress("download", total, total))
    return SourceWeights(model)
