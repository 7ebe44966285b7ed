from functools import partial
from typing import Any

from weightsmith.planning.advice import Adviser, kept_format
from weightsmith.planning.plan import Resolution
from weightsmith.planning.repack import inherited
from weightsmith.planning.runtimes.support import RUNTIMES, Runtime

from ..drawing import FAINT, GOOD, Words, plain
from .draft import Draft
from .step import Step
from .widgets import Choice


def judged_alone(draft: Draft, **answer: Any) -> Resolution:
    """Without the later steps' answers: those are judged against this one, when their turn comes."""
    later: dict[str, Any] = {"tp": 1, "pp": 1, "ep": 1, "gpu": None}
    if not kept_format(draft.recipe, draft.model):
        later |= {"format": "full_prec", "lm_head": None, "kv_cache": None, "scales": None, "max_size": None}
    return Adviser(draft.recipe.changed(**later | answer), draft.model).offer().plan


class RuntimeStep(Step):
    NAME, PLACE = "Serving", "1/4"
    QUESTION = "Which program will serve the model?"
    TERMS = ("Runtime", "Target", "Family")

    def choices(self) -> list[Choice]:
        return [self._choice(runtime) for runtime in RUNTIMES.values()]

    def _choice(self, runtime: Runtime) -> Choice:
        recipe, model = self.draft.recipe, self.draft.model
        is_current, native = runtime.name == recipe.runtime, model.family.native
        values: dict[str, Any] = {"runtime": runtime.name, "target": None, "native": False}
        if is_current or not recipe.runtime:
            values |= {"native": recipe.native} | ({"target": recipe.target} if is_current else {})

        remark: Words = plain("installed here", GOOD) if runtime.is_installed else ""
        if (planned := judged_alone(self.draft, **values)).problems and native:
            renamed = judged_alone(self.draft, **values | {"native": True})
            values["native"], planned = (True, renamed) if renamed.ok else (values["native"], planned)
        if planned.problems:
            remark = f"cannot load {model.family.title}" if not runtime.has(model.family) else "cannot load this"
        elif values["native"] and native:
            remark = f"written as {native.title}" + ", installed here" * runtime.is_installed
        explanation: list[Words] = [
            runtime.explanation,
            "Each runtime wants its own file layout, so this decides what is written.",
            plain(f"What it loads was read from release {runtime.release}, in {runtime.checked}.", FAINT),
        ]
        return Choice(
            (runtime.title, remark),
            partial(self.answer, **values),
            explanation,
            planned.problems,
            [warning for warning in planned.warnings if runtime.title in warning],
            is_default=runtime.name == before
            if (before := inherited(recipe, model).runtime)
            else runtime.is_installed and planned.ok,
        )
