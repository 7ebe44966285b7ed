"""The step that asks which runtime will serve the model. It preselects an installed one, or else vLLM."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from weightsmith.frontend import RUNTIMES, Adviser, Resolution, Runtime, inherited, kept_format

from ...drawing import GOOD, Words, plain
from ..state import WizardState
from ..widgets.choices import Choice
from ..widgets.pictures import recommended
from .step import Step

_USES = {
    "vllm": "most servers",
    "sglang": "prompts that start alike",
    "trtllm": "NVIDIA's own server",
    "trtllm-engine": "its older, compiled form",
    "edge-llm": "Jetson, DRIVE, DGX Spark",
    "transformers": "trying it in Python",
}


def judged_alone(state: WizardState, **answer: Any) -> Resolution:
    """Plan with this answer but without those of later steps, which are checked when their turn comes."""
    later: dict[str, Any] = {"tp": 1, "pp": 1, "ep": 1, "gpu": None}
    if not kept_format(state.recipe, state.model):
        later |= {"format": "full_prec", "lm_head": None, "kv_cache": None, "scales": None, "max_size": None}
    return Adviser(state.recipe.changed(**later | answer), state.model).offer().plan


class RuntimeStep(Step):
    NAME, PLACE = "Serving", "1/5"
    QUESTION = "Which program will serve the model?"
    TERMS = ("Runtime", "Target", "Family")

    def heading(self) -> Sequence[str]:
        return ("Program", "Choose it for", "")

    def choices(self) -> list[Choice]:
        rows = [self._choice(runtime) for runtime in RUNTIMES.values()]
        working = [row for row in rows if not row.problems]
        # transformers is installed with weightsmith itself, so that says nothing about what will serve.
        installed = [row for row in working if row.value.is_installed and not row.value.is_transformers]
        best = next(iter(installed or working), None)
        why = "It is installed here." if installed else "Take this one if you are unsure."
        advice = [recommended(why)]
        return [
            replace(row, is_recommended=True, explanation=[*advice, *row.explanation]) if row is best else row
            for row in rows
        ]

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
            "Each of these programs reads its own kind of files, so this choice decides what is written. The next "
            f"steps offer only what {runtime.title} loads (version {runtime.release.removesuffix(' commits')}).",
        ]
        # Where no row is the default, the cursor starts on the first that works, and vLLM comes first.
        chosen = inherited(recipe, model).runtime
        return Choice(
            (runtime.title, _USES.get(runtime.name, ""), remark),
            partial(self.answer, **values),
            explanation,
            planned.problems,
            [warning for warning in planned.warnings if runtime.title in warning],
            is_default=runtime.name == chosen if chosen else runtime.is_installed and planned.ok,
            value=runtime,
        )
