"""The steps of turning flags into a recipe that the three replaced scripts share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import weightsmith
from weightsmith import Calibration, HubAccess, Notice, Recipe, Refused, frontend, hardware
from weightsmith.frontend import absolute
from weightsmith.wording import listed

from .flags import NUMBER, SWITCH, Flag, Given, one_of

_DTYPES = {"auto": None, "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_UPSTREAM_SAMPLES = 512
_DATASETS: dict[str, dict[str, str]] = {
    "ccdv/cnn_dailymail": {"data": "cnn_dailymail"},  # the same articles; that copy needs its own loading script
    "lambada": {"data": "cimec/lambada", "split": "train", "column": "text"},
    "wikitext": {"data": "wikitext", "config": "wikitext-103-v1"},
}
NOT_CALIBRATED = "nothing is calibrated"
_NO_MEDUSA = "there is no --medusa_model_dir"

DTYPE = Flag(
    "--dtype",
    "`--dtype`. Default `float16`; `auto` is the source's",
    one_of("auto float16 bfloat16 float32 fp16 bf16 fp32"),
)
DEVICE = Flag("--device", "`--device`. Default: the freest GPU, or else the CPU")
NEMO = Flag("--nemo_ckpt_path", "`MODEL`")
PARALLELISM = (
    Flag("--tp_size --world-size", "`--tp`", NUMBER),
    Flag("--pp_size", "`--pp`", NUMBER),
    Flag("--cp_size", "Only 1: rank files for context parallelism are not written", NUMBER),
)
CALIBRATION = (
    Flag("--calib_dataset", "`--calib`. Default `cnn_dailymail`", idle=NOT_CALIBRATED),
    Flag("--calib_size", "`--calib-samples`", NUMBER, NOT_CALIBRATED),
    Flag("--calib_max_seq_length", "`--calib-length`", NUMBER, NOT_CALIBRATED),
)
MEDUSA = (
    Flag("--medusa_model_dir", "`--medusa`"),
    Flag("--num_medusa_heads", "`--medusa-heads`. Default: all that the files hold", NUMBER, _NO_MEDUSA),
    Flag("--max_draft_len --max_medusa_token_len", "`--draft-length`", NUMBER, _NO_MEDUSA),
    Flag("--quant_medusa_head", "`--quantize-medusa`", SWITCH, _NO_MEDUSA),
    Flag("--num_medusa_layers", parsing=NUMBER, idle="the layers of a head are counted from its tensors"),
    Flag("--medusa_hidden_act", parsing=one_of("silu"), idle="the heads get the base model's activation"),
)


@dataclass
class Translation:
    """A recipe that is being built from a script's flags, with the notices to show for it."""

    given: Given
    access: HubAccess
    settings: dict[str, Any] = field(default_factory=dict)  # by the recipe's keys
    notices: list[Notice] = field(default_factory=list)

    @property
    def recipe(self) -> Recipe:
        return Recipe.of({key: value for key, value in self.settings.items() if value is not None})

    def copy(self, **flags_by_key: str) -> None:
        self.settings |= {key: self.given.take(flag) for key, flag in flags_by_key.items()}

    def warn(self, text: str) -> None:
        self.notices.append(Notice(text, warning=True))

    def note(self, text: str) -> None:
        self.notices.append(Notice(text))

    def problems_that_go_with(self, **changes: Any) -> list[str]:
        """Return the causes for refusing the recipe that these changes would remove."""
        asked = self.recipe.changed(output=None)
        if not (problems := weightsmith.plan(asked, access=self.access).problems):
            return []
        remaining = weightsmith.plan(asked.changed(**changes), access=self.access).problems
        return [problem.cause for problem in problems if problem not in remaining]

    def take_model(self, *keys: str) -> None:
        named = [key for key in keys if key in self.given]
        if len(named) != 1:
            cause = "Several flags name a model." if named else "No flag names a model."
            raise Refused(cause, f"Give one of {listed(f'--{key}' for key in named or keys)}.")
        self.copy(model=named[0])

    def take_dtype(self, default: str = "float16") -> None:
        name = self.given.take("dtype", default)
        self.settings["dtype"] = _DTYPES.get(name, name)

    def take_device(self) -> None:
        self.copy(device="device")
        if "device" not in self.given and not hardware.gpus():
            self.note("Upstream's default device is cuda. This machine has no GPU, so the CPU does the work.")

    def take_parallelism(self) -> None:
        self.copy(tp="tp_size", pp="pp_size")
        if self.given.take("cp_size", 1) != 1:
            raise Refused("Rank files for context parallelism are not written.", "Use --cp_size 1.")

    def take_medusa(self) -> None:
        if "medusa_model_dir" not in self.given:
            return
        self.copy(medusa="medusa_model_dir", medusa_heads="num_medusa_heads", draft_length="max_draft_len")
        self.copy(quantize_medusa="quant_medusa_head")
        if "num_medusa_heads" not in self.given:
            self.note("All the Medusa heads are merged. Upstream's default was the first 4: --num_medusa_heads 4.")

    def take_calibration(self, samples: int = _UPSTREAM_SAMPLES, **defaults: Any) -> None:
        """Set the calibration options. Call it last, since they depend on the formats.

        `samples` and `defaults` are the script's own defaults.
        """
        recipe, given = self.recipe, self.given
        if not frontend.needs_calibration(recipe) or recipe.scales:
            return
        if any(len(format.methods) > 1 for format in frontend.formats_in(recipe)):
            self.copy(method="method")
            if "method" not in given:
                self.note("Calibrating with weightsmith's own method. --method modelopt runs ModelOpt's instead.")
        data = _dataset(given.take("calib_dataset", "cnn_dailymail"))
        if "calib_dataset" not in given and (why := self._unavailable(data)):
            self.warn(f"The built-in text takes the place of upstream's default, cnn_dailymail. {why}")
            data, defaults = {}, defaults | {"samples": None}
        flags = {"samples": "calib_size", "length": "calib_max_seq_length", "batch_size": "batch_size", "seed": "seed"}
        typed = {key: given.take(flag) for key, flag in flags.items() if flag in given}
        self.settings["calibration"] = {"samples": samples} | defaults | data | typed

    def _unavailable(self, data: dict[str, str]) -> str | None:
        try:
            frontend.pinned(frontend.find_data(Calibration.model_validate(data)), self.access)
        except Refused as error:
            return error.problems[0].cause
        return None


def _dataset(name: str) -> dict[str, str]:
    """Return the calibration settings for a dataset's name, from which upstream infers the column to read."""
    if absolute(name).exists():
        return {"data": name} | ({"column": "article"} if "cnn_dailymail" in absolute(name).name else {})
    return _DATASETS.get(name, {"data": name})


@dataclass(frozen=True)
class Script:
    """A replaced script: its flags, and the function that translates them."""

    name: str
    summary: str
    flags: tuple[Flag, ...]
    translate: Callable[[Translation], None]
