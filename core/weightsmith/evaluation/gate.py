"""The limit that `--max-kl` puts on a checkpoint's loss."""

from ..errors import Problem
from ..recipe import Recipe
from ..report import Quality
from ..verdict import Verdict, remedy


def gate(recipe: Recipe, quality: Quality | None) -> Problem | None:
    """Why the checkpoint does not pass the recipe's `max_kl`, or None. One that was not measured does not pass."""
    if recipe.max_kl is None:
        return None
    if quality is None:
        return Problem("The result was not measured, so it cannot be held to --max-kl.", "Drop --max-kl.")
    if quality.kl <= recipe.max_kl:
        return None
    cause = f"The KL from the source is {quality.kl_text}, and --max-kl allows {recipe.max_kl:g}."
    fix = remedy(quality, recipe.format)
    if quality.kl - 2 * (quality.kl_error or 0) <= recipe.max_kl:
        fix += " The excess is within the error of the measurement, which more --verify-tokens would narrow."
    return Problem(" ".join(filter(None, (cause, Verdict.of(quality, recipe.format).comparison))), fix)
