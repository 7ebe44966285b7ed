from typing import Any

from weightsmith import Problem
from weightsmith.planning.route import choose_route
from weightsmith.planning.runtimes import RUNTIMES

from .choice_step import Choice, ChoiceStep

# Takes the later steps' answers out of the question: they are judged against this one, when their turn comes.
UNQUANTIZED = {"format": "full_prec", "lm_head": None, "kv_cache": None}


class RuntimeStep(ChoiceStep):
    NAME = "Serving"
    QUESTION = "What will serve the model? This decides how the files are laid out."

    def choices(self) -> list[Choice]:
        recipe, model, choices = self.draft.recipe, self.draft.model, []
        assert model
        for name, runtime in RUNTIMES.items():
            is_current = name == recipe.runtime
            values: dict[str, Any] = {
                "runtime": name,
                "target": recipe.target if is_current else None,
                "native": is_current and recipe.native,
            }
            problems, remark = self._problems(values), ""
            if problems and model.family.native and not self._problems(values | {"native": True}):
                problems, values["native"], remark = [], True, f"written as {model.family.native.title}"
            label = f"{runtime.title:22}{f'cannot load {model.family.title}' if problems else remark}"
            choices.append(Choice(label, values, runtime.explanation, problems, is_current=is_current))
        return choices

    def _problems(self, values: dict[str, Any]) -> list[Problem]:
        assert self.draft.model
        return choose_route(self.draft.recipe.changed(**values, **UNQUANTIZED, tp=1, pp=1), self.draft.model).problems
