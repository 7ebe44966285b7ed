"""The part of a plan that finds the calibration text and checks it, without a tokenizer."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..calibration.data import DEFAULT_LENGTH, DEFAULT_SAMPLES, NO_TOKENIZER, find_data
from ..calibration.documents import Tokens
from ..errors import Problem, Refused

if TYPE_CHECKING:
    from .plan import Plan


def settle_calibration(plan: "Plan") -> Iterator[Problem]:
    settings, positions = plan.recipe.calibration, plan.model.positions
    if settings.length and settings.length > positions:
        cause = f"Samples of {settings.length} tokens are longer than the model's {positions} positions."
        yield Problem(cause, f"Use --calib-length {positions} or less.")
    sizes = {
        "samples": settings.samples or DEFAULT_SAMPLES,
        "length": settings.length or min(DEFAULT_LENGTH, positions),
    }
    try:
        plan.data = data = find_data(settings.model_copy(update=sizes))
        first = next(data.plain_documents(), None) if data.kind in ("builtin", "file") else Tokens([])
    except Refused as error:
        yield from error.problems
        return
    plan.recipe = plan.recipe.model_copy(update={"calibration": data.settings})
    plan.warnings += [f"--calib-{name} has no effect on {data.settings.data}." for name in data.unused_settings]
    if first is None:
        yield Problem(f"{data.settings.data} holds no text to use.", "Give data with at least a few sentences.")
    elif not isinstance(first, Tokens) and not plan.model.has_tokenizer and plan.model.headers:
        yield Problem(*NO_TOKENIZER)
