"""One of our own outputs, which says how it was made."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...errors import Refused
from ...recipe import Recipe
from ...recipe_file import RECIPE_FILE, load_recipe
from ...report import REPORT_FILE, Report
from ..repository import Folder, Repository

_LONGEST_CHAIN = 20


@dataclass(frozen=True)
class Earlier:
    recipe: Recipe
    report: Report

    @classmethod
    def of(cls, repository: Repository) -> "Earlier | None":
        if not {RECIPE_FILE, REPORT_FILE} <= repository.files.keys():
            return None
        recipe, report = repository.fetch(RECIPE_FILE), repository.fetch(REPORT_FILE)
        try:
            saved = load_recipe(recipe)
            # The files hold all that came of the scales and the calibration data, which may be gone by now.
            calibration = saved.calibration.model_copy(update={"data": "builtin"})
            return cls(saved.changed(scales=None, calibration=calibration), Report.load(report.parent))
        except Refused:  # the weights are then read like anyone's
            return None

    @property
    def has_codes(self) -> bool:
        recipe = self.recipe
        in_floats = recipe.format == "full_prec" or recipe.weight_order == "portable"
        return bool(not in_floats or recipe.lm_head or recipe.int8_embedding)

    @property
    def has_scales(self) -> bool:
        """Whether it holds more than floats, if only the scales of a KV cache."""
        return self.has_codes or self.recipe.kv_cache is not None

    @property
    def first_recipe(self) -> Recipe:
        """That of the conversion which quantized it, as far back as the outputs since then are still here."""
        recipe = self.recipe
        for _ in range(_LONGEST_CHAIN):
            is_here = os.access(Path(recipe.model, RECIPE_FILE), os.R_OK)
            before = Earlier.of(Folder(Path(recipe.model))) if is_here else None
            if before is None or not before.has_scales or recipe.dequantize:
                break
            recipe = before.recipe
        return recipe
