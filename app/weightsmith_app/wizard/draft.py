"""The wizard's only state: the recipe so far, and the model that it names."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import weightsmith

if TYPE_CHECKING:
    from weightsmith import HubAccess, Recipe
    from weightsmith.sources.model import Model

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What opening a model reads, besides its name. None of it carries over to another model.
SOURCE_KEYS = (
    *("revision", "variant", "tokenizer", "dequantize", "base_model", "base_revision"),
    *("medusa", "medusa_revision", "medusa_heads", "quantize_medusa"),
)


def _of_another_model() -> dict[str, Any]:
    return {
        key: weightsmith.Recipe.model_fields[key].default
        for key in (*SOURCE_KEYS, "native", "draft_length", "scales", "layer_formats", "smaller_batches", "checksums")
    }


class Draft:
    def __init__(self, start: Recipe | str | None, access: HubAccess, *, overwrite: bool = False) -> None:
        self.access, self.overwrite, self._start = access, overwrite, start or DEMO_MODEL
        # The keys that the user has answered. A recommendation moves the cursor only until then.
        self.answered = {"model"} if isinstance(start, str) else set(type(start).model_fields) if start else set()
        self._opened: dict[object, Model] = {}

    @cached_property
    def recipe(self) -> Recipe:
        """Made on first use: importing its schema would double the time to the first frame."""
        return weightsmith.Recipe(model=self._start) if isinstance(self._start, str) else self._start

    @property
    def name(self) -> str:
        return self._start if isinstance(self._start, str) and "recipe" not in vars(self) else self.recipe.model

    def change(self, **values: Any) -> None:
        recipe = self.recipe.changed(**values)
        inputs = {"model": True, "tokenizer": True, "calibration": set(type(recipe.calibration).model_fields)}
        if recipe.model_dump(include=inputs) != self.recipe.model_dump(include=inputs):  # type: ignore[arg-type]
            # The hash is of the tokens that an earlier run drew, and these will be others.
            recipe = recipe.changed(calibration=recipe.calibration.model_dump() | {"sha256": None})
        # An emptied option is open again. Set to None, it would ask to be rid of a source's head or KV cache.
        self.recipe = recipe.of(recipe.model_dump(exclude_unset=True, exclude_none=True))
        self.answered |= values.keys()

    def calibrate(self, **values: Any) -> None:
        self.change(calibration=self.recipe.calibration.model_dump() | values)

    def choose_format(self, name: str, **values: Any) -> None:
        """A budget that was for a mix goes with it, and a folder that was named after the old format is renamed."""
        old, output = self.recipe.format, self.recipe.output or ""
        if old == "auto" != name:
            values |= {"max_size": None, "layer_formats": {}}
        if old != name and output.endswith(f"-{old}"):
            values["output"], self.overwrite = output.removesuffix(old) + name, False
        self.change(format=name, **values)

    def name_model(self, name: str) -> None:
        is_same = name == self.recipe.model
        self.overwrite &= is_same
        self.change(**{"model": name} | ({} if is_same else _of_another_model()))

    def _key(self, name: str) -> object:
        recipe = self.recipe_for(name)
        return (name, self.access, *(getattr(recipe, key) for key in SOURCE_KEYS))

    def recipe_for(self, name: str) -> Recipe:
        return self.recipe if name == self.recipe.model else self.recipe.changed(model=name, **_of_another_model())

    def opened(self, name: str | None = None) -> Model | None:
        return self._opened.get(self._key(name or self.name)) if self._opened else None

    def open(self, name: str) -> Model:
        """May wait for the network, so it is called in the background."""
        from weightsmith.sources.opening import open_model

        key, model = self._key(name), open_model(self.recipe_for(name), self.access)
        if not model.problems:  # which the user may mend, and then try again
            self._opened[key] = model
        return model

    @property
    def model(self) -> Model:
        model = self.opened()
        assert model, "the app shows no later step until the model is open"
        return model
