from weightsmith.formats.catalogue import FORMATS
from weightsmith.planning.plan import plan_files
from weightsmith.wording import size

from .choice_step import Choice, ChoiceStep


class FormatStep(ChoiceStep):
    NAME = "Format"
    QUESTION = "How should the weights be stored?"
    HEADING = f"{'Format':20}{'On disk':>9}   Calibration"

    def choices(self) -> list[Choice]:
        recipe, model, choices = self.draft.recipe, self.draft.model, []
        assert model
        for name, format in FORMATS.items():
            plan = plan_files(recipe.changed(format=name), model)
            facts = f"{size(plan.weight_bytes):>9}   {'needed' if format.methods else 'none'}"
            label = f"{format.title:20}{facts if plan.ok else 'unavailable'}"
            is_current = name == recipe.format
            choices.append(
                Choice(label, {"format": name}, format.explanation, plan.problems, plan.warnings, is_current)
            )
        return choices
