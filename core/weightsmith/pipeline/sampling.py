"""Draws the tokens that a job calibrates on, and those that it verifies on."""

from importlib.metadata import version
from pathlib import Path

from ..data.dataset_rows import pinned
from ..data.documents import builtin_documents
from ..data.origin import DEFAULT_LENGTH, FEWEST_TOKENS, Data, columns_note, find_data, too_little
from ..data.rows import UnclearColumn
from ..data.samples import Packer, Samples
from ..dtypes import ceil_div
from ..errors import Refused
from ..events import Listener, Notice, ignore
from ..files import absolute
from ..planning.estimates.workload import default_batch_size, verified_tokens
from ..recipe import Calibration, Recipe
from ..sources.hub.access import HubAccess
from ..sources.model import Model

VERIFICATION_WINDOWS, _SHORTEST_WINDOW = 8, 32
_PACKAGES = ("weightsmith", "torch", "transformers", "nvidia-modelopt")


def package_versions() -> dict[str, str]:
    """The versions of the libraries that decide an output's bytes."""
    return {name: version(name) for name in _PACKAGES}


def calibration_samples(packer: Packer, data: Data, access: HubAccess, listen: Listener) -> tuple[Samples, Calibration]:
    """Draws the samples, and returns them with the settings that draw the same ones again."""
    data = pinned(data, access)
    asked = data.settings
    assert asked.samples and asked.length
    samples, reading = packer.sample(data, asked.samples, asked.length), packer.reading(asked.data)
    if samples.tokens < min(FEWEST_TOKENS, asked.samples * asked.length):
        raise too_little(asked.data, samples.tokens)
    if data.is_dataset and not asked.column:  # the plan could not look at its rows
        listen(Notice(columns_note(asked.data, list(reading.columns))))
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
    return samples, asked.model_copy(update=facts)


def verification_samples(
    packer: Packer,
    model: Model,
    text: Path | None,
    access: HubAccess,
    recipe: Recipe | None = None,
    listen: Listener = ignore,
) -> Samples:
    """The tokens that a result is scored on. Short windows from many places tell more than a few long ones."""
    wanted, longest = verified_tokens(recipe), min(DEFAULT_LENGTH, model.positions)
    count, is_asked = min(VERIFICATION_WINDOWS, ceil_div(wanted, _SHORTEST_WINDOW)), recipe and recipe.verify_tokens
    count = max(count, ceil_div(wanted, longest - 1)) if is_asked else count
    windows = [window[: wanted // count + 1] for window in _windows(packer, text, count, longest).windows]
    if is_asked and len(windows) < count:
        scored = sum(len(window) - 1 for window in windows)
        short = f"{text or 'The built-in text'} gives only {scored:,} tokens to score, not {wanted:,}."
        listen(Notice(f"{short} 'weightsmith verify --text FILE' takes a longer one.", warning=True))
    return Samples(windows)


def _windows(packer: Packer, text: Path | None, count: int, length: int) -> Samples:
    """The start of the built-in text for verification, or a fixed random choice from all of the user's own text."""
    if text is None:
        return packer.first(builtin_documents("verification"), "The built-in text", count, length)
    if not absolute(text).exists():
        raise Refused(f"There is no file {text}.", "Check the path.")
    try:
        return packer.sample(find_data(Calibration(data=str(text.expanduser().absolute()))), count, length)
    except UnclearColumn as error:
        raise Refused(error.problems[0].cause, "Rename the column that holds the text to 'text'.") from error
