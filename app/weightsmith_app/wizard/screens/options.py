"""The screen of all other options. Its rows are built from the command line's options, so the two always agree."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import click

from weightsmith import Calibration, Recipe, WeightsmithError
from weightsmith.frontend import choices_of, resolve
from weightsmith.wording import size

from ... import options
from ...drawing import FAINT, GOOD, Words, plain
from ..glossary import defined
from ..state import SOURCE_KEYS, WizardState
from ..widgets.choices import Choice, heading
from ..widgets.panels import Keys
from .page import remarks
from .step import Step

# Options that have a step or a key of their own, and so no row here.
_ELSEWHERE = ("format", "runtime", "gpu", "tp", "pp", "context_length", "concurrency", "save_recipe", "token")
_GROUPS = {
    "Quantization": r"kv_cache|lm_head|group_size|zero_point|layer_format|exclude|dtype|method|alpha|smoothquant_form"
    r"|.*scales?|max_size",
    "Source": r"revision|variant|tokenizer|dequantize|native",
    "Draft heads": r"base_.*|.*medusa.*|draft_.*",
    "Calibration": r"calibration_.*",
    "This machine": r"device|max_memory|discard_shards|no_verify|cache_dir|offline|trust_remote_code",
    "Files, and the rest": r".*",
}
_TERMS = {"kv_cache": "KV cache", "lm_head": "Head (lm_head)", "group_size": "Group size", "target": "Target"}
_TERMS |= {"max_size": "Measured mix", "exclude": "Linear", "medusa": "Draft heads", "base_model": "Draft heads"}
_TERMS |= dict.fromkeys(("alpha", "smoothquant_form"), "SmoothQuant")
_PATHS = ("FILE", "DIR", "MODEL", "DATA")


@click.command()
@options.recipe
@options.hub
def _all_options() -> None:
    pass


@dataclass(frozen=True)
class Setting:
    """One option of the command line, bound to the place in the wizard's state that holds its value."""

    state: WizardState
    option: click.Option

    @property
    def key(self) -> str:
        name = str(self.option.name)
        return "verify" if name == "no_verify" else name.removeprefix("calibration_")

    @property
    def flag(self) -> str:
        return max(self.option.opts, key=len)

    @property
    def _holder(self) -> Any:
        if str(self.option.name).startswith("calibration_"):
            return self.state.recipe.calibration
        return self.state.recipe if self.key in Recipe.model_fields else self.state.access

    @property
    def value(self) -> Any:
        value = getattr(self._holder, self.key)
        return not value if self.option.name == "no_verify" else value

    @property
    def is_set(self) -> bool:
        return bool(self._holder.asked(self.key) if isinstance(self._holder, Recipe | Calibration) else self.value)

    @property
    def typed(self) -> str:
        return ", ".join(self.value) if isinstance(self.value, tuple) else "" if self.value is None else str(self.value)

    @property
    def shown(self) -> str:
        if self.option.is_flag:
            return "[x]" if self.value else "[ ]"
        return size(self.value) if self.option.metavar == "SIZE" and self.value else self.typed or "default"

    @property
    def names(self) -> list[str]:
        return list(choices_of(self.key))

    def set(self, value: Any) -> None:
        """Store the value. An empty text restores the default."""
        holder = self._holder
        if not isinstance(holder, Recipe | Calibration):
            self.state.access = replace(holder, **{self.key: None if value == "" else value})
            return
        if value == "":
            value = type(holder).model_fields[self.key].default
        elif self.option.name == "no_verify":
            value = not value
        elif self.option.multiple:
            value = [word.strip() for word in re.split(r",(?![^{\[]*[}\]])", value) if word.strip()]
        change = self.state.calibrate if isinstance(holder, Calibration) else self.state.change
        change(**{self.key: value})


def settings_of(state: WizardState) -> list[Setting]:
    found = (option for option in _all_options.params if isinstance(option, click.Option))
    return [Setting(state, option) for option in found if option.name not in _ELSEWHERE]


class OptionsStep(Step):
    NAME = "Options"
    QUESTION = "Every other option. None of them is needed for a first conversion."
    TERMS = ("KV cache", "Head (lm_head)", "Group size", "Draft heads", "Target", "SmoothQuant")

    def __init__(self, state: WizardState, hint: str = "") -> None:
        super().__init__(state)
        flags = {setting.flag for setting in settings_of(state)}
        self._cursor = next((flag for flag in re.findall(r"--[a-z-]+", hint) if flag in flags), "--kv-cache")

    def keys(self) -> Keys:
        return [("enter", "Change"), ("esc", "Done")]

    def action_options(self) -> None:
        self.action_back()

    def choices(self) -> list[Choice]:
        findings, groups = self._findings(), {title: list[Choice]() for title in _GROUPS}
        for setting in settings_of(self.state):
            title = next(title for title, keys in _GROUPS.items() if re.fullmatch(keys, str(setting.option.name)))
            groups[title].append(self._choice(setting, findings))
        return [row for title, rows in groups.items() for row in (heading(title), *rows)]

    def _findings(self) -> tuple[Sequence[object], Sequence[str]]:
        """Return the planner's problems and warnings for the recipe as it now is."""
        if not self.state.opened() and "runtime" not in self.state.answered:
            return (), ()
        try:
            model = self.state.opened() or self.state.open(self.state.recipe.model)
        except WeightsmithError as error:
            return error.problems, ()
        plan = resolve(self.state.recipe, model, only_problems=True)
        return plan.problems, plan.warnings

    def _choice(self, setting: Setting, findings: tuple[Sequence[object], Sequence[str]]) -> Choice:
        problems, warnings = findings
        meaning = setting.option.help or ""
        explanation: list[Words] = [
            *remarks(problems if setting.is_set else (), [text for text in warnings if setting.flag in text]),
            meaning,
            *([defined([_TERMS[setting.key]])] if setting.key in _TERMS else []),
        ]
        if setting.option.name in SOURCE_KEYS:
            explanation.append("Changing it reads the model's headers again.")
        value = plain(
            setting.shown if len(setting.shown) < 17 else f"…{setting.shown[-15:]}",
            f"bold {GOOD}" if setting.is_set else FAINT,
        )
        cells = (setting.flag, value, plain(re.split(r"[.:] (?=[A-Za-z])(?<!files: )", meaning)[0].rstrip("."), FAINT))
        return Choice(cells, partial(self._change, setting), explanation, is_default=setting.flag == self._cursor)

    def _change(self, setting: Setting) -> None:
        def set_to(value: Any) -> None:
            setting.set(value)
            self.reload()

        self._cursor, option = setting.flag, setting.option
        if option.is_flag:
            set_to(not setting.value)
        elif names := setting.names:
            rows = [
                Choice((name or "default",), partial(set_to, name), is_default=name == setting.typed)
                for name in ("", *names)
            ]
            self.pick(setting.flag, option.help or "", rows)
        else:
            commas = "Separate them with commas. " if option.multiple else ""
            text = f"{option.help} {commas}Empty means the default."
            self.ask(setting.flag, text, setting.typed, setting.set, is_path=option.metavar in _PATHS)
