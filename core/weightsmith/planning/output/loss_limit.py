"""Refuses a limit on the loss where the loss would not be measured."""

from collections.abc import Iterator

from ...errors import Problem
from ...recipe import Recipe
from ...sources.model import Model


def limit_problems(recipe: Recipe, model: Model, *, is_repacked: bool) -> Iterator[Problem]:
    """Why the recipe's `max_kl` could not be checked."""
    if recipe.max_kl is None:
        return
    if not recipe.verify:
        yield Problem("--max-kl needs the verification that --no-verify skips.", "Drop one of the two.")
    elif is_repacked:
        fix = "Drop --max-kl, and give it to 'weightsmith verify' afterwards."
        yield Problem("--max-kl cannot be checked while a checkpoint's numbers are only moved into other files.", fix)
    elif obstacle := model.architecture.runnable.obstacle:
        yield Problem(f"--max-kl cannot be checked, since the model cannot be run: {obstacle}.", "Drop --max-kl.")
    elif not model.has_tokenizer:
        yield Problem("--max-kl cannot be checked without a tokenizer.", "Give one with --tokenizer, or drop --max-kl.")
