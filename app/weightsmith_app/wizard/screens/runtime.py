"""The step that asks which runtime will serve the model. It preselects an installed one, or else vLLM."""

from functools import partial
from typing import Any

from weightsmith.frontend import RUNTIMES, Adviser, Resolution, Runtime, inherited, kept_format

from ...drawing import FAINT, GOOD, Words, plain
from ..state import WizardState
from ..widgets.choices import Choice
from .step import Step


def judged_alone(state: WizardState, **answer: Any) -> Resolution:
    """Plan with this answer but without those of later steps, which are checked when their turn comes."""
    later: dict[str, Any] = {"tp": 1, "pp": 1, "ep": 1, "gpu": None}
    if not kept_format(state.recipe, state.model):
        later |= {"format": "full_prec", "lm_head": None, "kv_cache": None, "scales": None, "max_size": None}
    return Adviser(state.recipe.changed(**later | answer), state.model).offer().plan


class RuntimeStep(Step):
    NAME, PLACE = "Serving", "1/4"
    QUESTION = "Which program will serve the model?"
    TERMS = ("Runtime", "Target", "Family")

    def choices(self) -> list[Choice]:
        return [self._choice(runtime) for runtime in RUNTIMES.values()]

    def _choice(self, runtime: Runtime) -> Choice:
        recipe, model = self.state.recipe, self.state.model
        is_current, native = runtime.name == recipe.runtime, model.family.native
        values: dict[str, Any] = {"runtime": runtime.name, "target": None, "native": False}
        if is_current or not recipe.runtime:
            values |= {"native": recipe.native} | ({"target": recipe.target} if is_current else {})

        remark: Words = plain("installed here", GOOD) if runtime.is_installed else ""
        if (planned := judged_alone(self.state, **values)).problems and native:
            renamed = judged_alone(self.state, **values | {"native": True})
            values["native"], planned = (True, renamed) if renamed.ok else (values["native"], planned)
        if planned.problems:
            remark = f"cannot load {model.family.title}" if not runtime.has(model.family) else "cannot load this"
        elif values["native"] and native:
            remark = f"written as {native.title}" + (", installed here" if runtime.is_installed else "")
        explanation: list[Words] = [
            runtime.explanation,
            "Each runtime wants its own file layout, so this decides what is written.",
            plain(f"What it loads was read from release {runtime.release}, in {runtime.checked}.", FAINT),
        ]
        # Where no row is the default, the cursor starts on the first that works, and vLLM comes first.
        chosen = inherited(recipe, model).runtime
        return Choice(
            (runtime.title, remark),
            partial(self.answer, **values),
            explanation,
            planned.problems,
            [warning for warning in planned.warnings if runtime.title in warning],
            is_default=runtime.name == chosen if chosen else runtime.is_installed and planned.ok,
        )
