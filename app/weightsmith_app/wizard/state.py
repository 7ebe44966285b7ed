"""The state that the wizard's screens share."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import weightsmith
from weightsmith import frontend, jobs

if TYPE_CHECKING:
    from weightsmith.hardware import SimulatedGpus

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The recipe's keys that affect how a model is opened. None of them carries over to another model.
SOURCE_KEYS = (
    *("revision", "variant", "tokenizer", "dequantize", "base_model", "base_revision"),
    *("medusa", "medusa_revision", "medusa_heads", "quantize_medusa"),
)


def simulation() -> SimulatedGpus | None:
    """Return the GPUs that the serving steps are to treat as this machine's, if the environment names any."""
    if not (text := os.environ.get("WEIGHTSMITH_SIMULATE_GPUS")):
        return None
    from weightsmith.hardware import simulated_gpus  # it imports pydantic, which would delay the first frame

    return simulated_gpus(text)


def _of_another_model() -> dict[str, Any]:
    return {
        key: weightsmith.Recipe.model_fields[key].default
        for key in (*SOURCE_KEYS, "native", "draft_length", "scales", "layer_formats", "smaller_batches", "checksums")
    }


def access_of(job: jobs.Job, access: weightsmith.HubAccess) -> weightsmith.HubAccess:
    """Return the settings for the Hub, with the cache that the job used."""
    cache_dir, offline = (job.facts.get(key) or getattr(access, key) for key in ("cache_dir", "offline"))
    return replace(access, cache_dir=cache_dir, offline=offline)


class WizardState:
    """The recipe that the answers so far have made, and the models that have been opened."""

    def __init__(
        self, start: weightsmith.Recipe | str | None, access: weightsmith.HubAccess, *, overwrite: bool = False
    ) -> None:
        self.access, self.overwrite, self._start = access, overwrite, start or DEMO_MODEL
        # The keys that the user has answered. A recommendation moves the cursor only until then.
        self.answered = {"model"} if isinstance(start, str) else set(type(start).model_fields) if start else set()
        self._opened: dict[object, frontend.Model] = {}

    @cached_property
    def recipe(self) -> weightsmith.Recipe:
        """Return the recipe. It is made on first use, since importing pydantic would double the time to start."""
        return weightsmith.Recipe(model=self._start) if isinstance(self._start, str) else self._start

    @classmethod
    def of_job(cls, job: jobs.Job, access: weightsmith.HubAccess) -> WizardState:
        """Rebuild the state that started a job, so that the job can be edited or resumed."""
        overwrite = bool(job.facts.get("overwrite")) and job.state != "done"
        return cls(weightsmith.load_recipe(job.recipe_path), access_of(job, access), overwrite=overwrite)

    @property
    def name(self) -> str:
        return self._start if isinstance(self._start, str) and "recipe" not in vars(self) else self.recipe.model

    def change(self, **values: Any) -> None:
        recipe = self.recipe.changed(**values)
        inputs = {"model": True, "tokenizer": True, "calibration": set(type(recipe.calibration).model_fields)}
        if recipe.model_dump(include=inputs) != self.recipe.model_dump(include=inputs):  # type: ignore[arg-type]
            # The stored hash is of the calibration tokens of an earlier run, which no longer apply.
            recipe = recipe.changed(calibration=recipe.calibration.model_dump() | {"sha256": None})
        # Drop emptied options: an explicit None would ask to undo the quantized head or KV cache of a source.
        self.recipe = recipe.of(recipe.model_dump(exclude_unset=True, exclude_none=True))
        self.answered |= values.keys()

    def calibrate(self, **values: Any) -> None:
        self.change(calibration=self.recipe.calibration.model_dump() | values)

    def choose_format(self, name: str, **values: Any) -> None:
        """Set the format. This drops what only the old one took, and renames an output that is named after it."""
        old, output = self.recipe.format, self.recipe.output or ""
        if old == "auto" and name != "auto":
            values |= {"max_size": None, "layer_formats": {}}
        if old != name and (name == "auto" or self.recipe.method not in frontend.FORMATS[name].methods):
            values["method"] = None
        if old != name and output.endswith(f"-{old}"):
            values["output"], self.overwrite = output.removesuffix(old) + name, False
        self.change(format=name, **values)

    def name_model(self, name: str) -> None:
        is_same = name == self.recipe.model
        self.overwrite = self.overwrite and is_same
        self.change(**{"model": name} | ({} if is_same else _of_another_model()))

    def _key(self, name: str) -> object:
        recipe = self.recipe_for(name)
        return (name, self.access, *(getattr(recipe, key) for key in SOURCE_KEYS))

    def recipe_for(self, name: str) -> weightsmith.Recipe:
        return self.recipe if name == self.recipe.model else self.recipe.changed(model=name, **_of_another_model())

    def opened(self, name: str | None = None) -> frontend.Model | None:
        """Return the named model, or else the recipe's, if it is already open with the current settings."""
        return self._opened.get(self._key(name or self.name)) if self._opened else None

    def open(self, name: str) -> frontend.Model:
        """Read a model's config and tensor headers. This may wait for the network, so call it in the background."""

        key, model = self._key(name), frontend.open_model(self.recipe_for(name), self.access)
        if not model.problems:  # a model with problems is read again, in case the user has fixed them
            self._opened[key] = model
        return model

    @property
    def model(self) -> frontend.Model:
        model = self.opened()
        assert model, "the app shows no later step until the model is open"
        return model
