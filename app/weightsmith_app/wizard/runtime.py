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
            values = {"runtime": name, "target": recipe.target if is_current else None}
            problems = choose_route(recipe.changed(**values, **UNQUANTIZED, tp=1, pp=1), model).problems
            label = f"{runtime.title:22}{f'cannot load {model.family.title}' if problems else ''}"
            choices.append(Choice(label, values, runtime.explanation, problems, is_current=is_current))
        return choices
