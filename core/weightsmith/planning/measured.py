"""One row of a comparison, as it is printed and as a job keeps it."""

from typing import Any

from pydantic import BaseModel

from ..formats.catalogue import FormatChoice
from ..recipe import Recipe
from ..report import Quality
from .estimates.serving_memory import Verdict, estimate_footprint
from .plan import Plan


class Measured(BaseModel):
    format: FormatChoice
    weight_bytes: int
    memory_per_gpu: int  # an estimate
    fit: Verdict | None
    quality: Quality
    recipe: Recipe

    @classmethod
    def of(cls, plan: Plan, quality: Quality) -> "Measured":
        footprint = estimate_footprint(plan.recipe, plan.model)
        return cls(
            format=plan.recipe.format,
            weight_bytes=plan.weight_bytes,
            memory_per_gpu=footprint.fullest.total,
            fit=footprint.verdict,
            quality=quality,
            recipe=plan.recipe,
        )

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"quality"}) | self.quality.model_dump()
