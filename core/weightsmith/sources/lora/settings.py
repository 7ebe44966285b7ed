"""An adapter's adapter_config.json says how its tensors change the base model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite, sqrt
from typing import Any

from ...errors import Problem, Refused
from ...models.family import Config

SETTINGS_FILE = "adapter_config.json"
MERGE_IN_PEFT = "Merge it with PEFT's merge_and_unload, and convert the result."
_SERVE_BESIDE = "Convert its base model, and serve the adapter beside that."
_CHANGES_THE_BASE = ("pissa", "corda", "astra", "olora", "loftq", "lora_ga")  # how such initializations' names start
_VARIANTS = {
    "alora_invocation_tokens": ("is an activated LoRA, which applies to only some tokens", _SERVE_BESIDE),
    "arrow_config": ("routes each token among several adapters (Arrow)", _SERVE_BESIDE),
    "use_qalora": ("is a QA-LoRA, which pools the inputs of a GPTQ model", _SERVE_BESIDE),
    "layer_replication": ("repeats layers of its base model (layer_replication)", MERGE_IN_PEFT),
    "use_bdlora": ("is a block-diagonal LoRA", MERGE_IN_PEFT),
    "kasa_config": ("is a KaSA adapter, which truncates its base model's weights", MERGE_IN_PEFT),
}
_PROMPT_METHODS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "ADAPTION_PROMPT", "CPT")


@dataclass(frozen=True)
class LoraSettings:
    """The settings of the adapter called `owner`, with PEFT's defaults."""

    owner: str
    config: Config

    def flag(self, key: str) -> bool:
        return bool(self.config.values.get(key))

    def names(self, key: str) -> list[str]:
        return [str(name) for name in self.config.items(key)]

    def problems(self) -> Iterator[Problem]:
        """Why this adapter is not merged here."""
        if (kind := self.config.text("peft_type", "LORA").upper()) in _PROMPT_METHODS:
            yield Problem(f"{self.owner} is a {kind} adapter, which changes no weights.", _SERVE_BESIDE)
        elif kind != "LORA":
            yield Problem(f"{self.owner} is a {kind} adapter, and only LoRA and DoRA are merged here.", MERGE_IN_PEFT)
        for key, (what, fix) in _VARIANTS.items():
            if self.flag(key):
                yield Problem(f"{self.owner} {what}.", fix)
        if (start := str(self.config.values.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
            cause = f"{self.owner} was trained on weights that its initialization ({start}) had changed."
            fix = "If --base-model names those changed weights, set init_lora_weights to true. Or merge it in PEFT."
            yield Problem(cause, fix)

    def rank(self, path: str) -> int:
        rank = self._patterned("rank_pattern", "r", path)
        if rank < 1 or rank != int(rank):
            raise self._damaged(f"the rank {rank}")
        return int(rank)

    def scale(self, path: str) -> float:
        """What the product of a module's two factors is multiplied by."""
        rank = self.rank(path)
        return self._patterned("alpha_pattern", "lora_alpha", path) / (sqrt(rank) if self.flag("use_rslora") else rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.names("target_parameters"))

    def copies(self, path: str) -> bool:
        """Whether a copy of this module was trained in full, which ends any tie that it had."""
        return any(path.endswith(name) for name in self.names("modules_to_save"))

    def trained_tokens(self, path: str) -> list[int]:
        """The rows of this table that were trained alone."""
        rows: Any = self.config.values.get("trainable_token_indices")
        if isinstance(rows, dict):
            rows = next((own for name, own in rows.items() if path.endswith(name)), None)
        if not (isinstance(rows, list) and all(type(row) is int for row in rows)):
            raise self._damaged(f"no trainable_token_indices for {path}")
        return rows

    def _patterned(self, patterns_key: str, key: str, path: str) -> float:
        """The value of the first pattern that matches the end of the path, or else the general one."""
        patterns = self.config.section(patterns_key)
        try:
            matched = next((pattern for pattern in patterns if re.match(rf"(.*\.)?({pattern})$", path)), path)
        except re.error as error:
            raise self._damaged(f"a {patterns_key} that is no regular expression") from error
        value = patterns.get(matched, self.config.values.get(key, 8))
        if not isinstance(value, int | float) or not isfinite(value):
            raise self._damaged(f"{value!r} as the {key} of {path}")
        return value

    def _damaged(self, what: str) -> Refused:
        return Refused(f"The {SETTINGS_FILE} of {self.owner} has {what}.", "Get the file again, or correct it.")
