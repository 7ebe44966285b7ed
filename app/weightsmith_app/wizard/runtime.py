from typing import Any

from weightsmith.planning.runtimes import RUNTIMES

from .choice_step import Choice, ChoiceStep

# Takes the later steps' answers out of the question: they are judged against this one, when their turn comes.
UNQUANTIZED = {"format": "full_prec", "lm_head": None, "kv_cache": None}
_ALONE = {**UNQUANTIZED, "tp": 1, "pp": 1, "ep": 1}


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
            problems, remark = self.draft.problems(**values, **_ALONE), ""
            if problems and model.family.native and not self.draft.problems(**values | {"native": True}, **_ALONE):
                problems, values["native"], remark = [], True, f"written as {model.family.native.title}"
            label = f"{runtime.title:22}{f'cannot load {model.family.title}' if problems else remark}"
            choices.append(Choice(label, values, runtime.explanation, problems, is_current=is_current))
        return choices
