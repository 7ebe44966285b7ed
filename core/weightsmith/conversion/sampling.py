"""Draws the tokens that a job calibrates on and verifies on."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from ..calibration.data import DEFAULT_LENGTH, Data, find_data
from ..calibration.dataset_rows import pinned
from ..calibration.documents import builtin_documents
from ..calibration.samples import Packer, Samples, documents_of
from ..errors import Refused
from ..events import Listener, Notice
from ..planning.plan import Plan
from ..planning.workload import default_batch_size
from ..recipe import Calibration
from ..sources.access import HubAccess
from ..sources.model import Model

VERIFICATION_WINDOWS = 8
_PACKAGES = ("weightsmith", "torch", "transformers", "nvidia-modelopt")


@dataclass(frozen=True)
class CalibrationSet:
    samples: Samples
    settings: Calibration  # with all that it takes to draw the same samples again


def draw_samples(plan: Plan, access: HubAccess, listen: Listener) -> tuple[Samples | None, Samples | None]:
    """What to calibrate on, and what to verify on. The plan's recipe is left with what it takes to draw them again."""
    model, packer, samples = plan.model, Packer(plan.model, access), None
    plan.recipe = plan.recipe.model_copy(update={"made_with": {name: version(name) for name in _PACKAGES}})
    if plan.data:
        drawn = _draw_calibration(packer, replace(plan.data, settings=plan.recipe.calibration), access, listen)
        samples, plan.recipe = drawn.samples, plan.recipe.model_copy(update={"calibration": drawn.settings})
    verifies = plan.recipe.verify and model.has_tokenizer and not plan.rewrite
    return samples, verification_samples(packer, model, None, access) if verifies else None


def _draw_calibration(packer: Packer, data: Data, access: HubAccess, listen: Listener) -> CalibrationSet:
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
    length = min(DEFAULT_LENGTH, model.positions)
    return packer.first(documents, str(text or "The built-in text"), VERIFICATION_WINDOWS, length)
