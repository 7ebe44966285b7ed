"""Draws the tokens that a job calibrates on, and those that it verifies on."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from ..calibration.data import DEFAULT_LENGTH, FEWEST_TOKENS, Data, columns_note, find_data, too_little
from ..calibration.dataset_rows import pinned
from ..calibration.documents import builtin_documents
from ..calibration.rows import UnclearColumn
from ..calibration.samples import Packer, Samples
from ..errors import Refused
from ..events import Listener, Notice
from ..files import absolute
from ..planning.calibration_text import SHORT_TEXT_ADVICE
from ..planning.plan import Plan
from ..planning.workload import default_batch_size
from ..recipe import Calibration
from ..sources.access import HubAccess
from ..sources.model import Model

VERIFICATION_WINDOWS = 8
_PACKAGES = ("weightsmith", "torch", "transformers", "nvidia-modelopt")


def draw_samples(plan: Plan, access: HubAccess, listen: Listener) -> tuple[Samples | None, Samples | None]:
    """The samples to calibrate on and to verify on. The plan's recipe gains what it takes to draw them again."""
    model, packer, samples = plan.model, Packer(plan.model, access), None
    plan.recipe = plan.recipe.model_copy(update={"made_with": {name: version(name) for name in _PACKAGES}})
    if plan.data:
        data = pinned(replace(plan.data, settings=plan.recipe.calibration), access)
        samples = _draw_calibration(plan, packer, data, listen)
    verifies = plan.recipe.verify and model.has_tokenizer and not plan.rewrite
    return samples, verification_samples(packer, model, None, access) if verifies else None


def _draw_calibration(plan: Plan, packer: Packer, data: Data, listen: Listener) -> Samples:
    asked = data.settings
    assert asked.samples and asked.length
    samples, reading = packer.sample(data, asked.samples, asked.length), packer.reading(asked.data)
    if samples.tokens < min(FEWEST_TOKENS, asked.samples * asked.length):
        raise too_little(asked.data, samples.tokens)
    if data.is_dataset and not asked.column:  # the plan could not look at its rows
        plan.notes.append(columns_note(asked.data, list(reading.columns)))
        listen(Notice(plan.notes[-1]))
    # The exact count takes the place of the plan's estimate.
    plan.warnings[:] = [warning for warning in plan.warnings if not warning.endswith(SHORT_TEXT_ADVICE)]
    warnings = reading.warnings
    if samples.tokens < asked.samples * asked.length:
        got = f"{len(samples.windows)} x {len(samples.windows[0])} tokens"
        warnings.append(f"{asked.data} gives only {got}, not the {asked.samples} x {asked.length} asked for.")
    if asked.sha256 not in (None, samples.sha256):
        warnings.append(
            "The calibration tokens are not those that the recipe recorded, so the result will differ from that run's."
        )
    for warning in warnings:
        listen(Notice(warning, warning=True))
    facts = {"sha256": samples.sha256, "batch_size": asked.batch_size or default_batch_size(asked.length)}
    plan.recipe = plan.recipe.model_copy(update={"calibration": asked.model_copy(update=facts)})
    return samples


def verification_samples(packer: Packer, model: Model, text: Path | None, access: HubAccess) -> Samples:
    """The start of the built-in text for verification, or a fixed random choice from all of the user's own text."""
    length = min(DEFAULT_LENGTH, model.positions)
    if text is None:
        return packer.first(builtin_documents("verification"), "The built-in text", VERIFICATION_WINDOWS, length)
    if not absolute(text).exists():
        raise Refused(f"There is no file {text}.", "Check the path.")
    try:
        return packer.sample(
            find_data(Calibration(data=str(text.expanduser().absolute()))), VERIFICATION_WINDOWS, length
        )
    except UnclearColumn as error:
        raise Refused(error.problems[0].cause, "Rename the column that holds the text to 'text'.") from error
