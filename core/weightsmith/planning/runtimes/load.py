"""The requests that a checkpoint is planned to serve."""

from typing import NamedTuple

from ...recipe import Recipe
from ...sources.model import Model

DEFAULT_CONTEXT, DEFAULT_CONCURRENCY = 8192, 4


class Load(NamedTuple):
    context_length: int
    concurrency: int

    @classmethod
    def of(cls, recipe: Recipe, model: Model) -> "Load":
        context = recipe.context_length or min(DEFAULT_CONTEXT, model.positions)
        return cls(context, recipe.concurrency or DEFAULT_CONCURRENCY)

    def __str__(self) -> str:
        return f"{self.concurrency} request{'s' * (self.concurrency > 1)} of {self.context_length:,} tokens"
