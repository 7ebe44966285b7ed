"""The step that asks how a 4-bit format's weights are rounded, and shows how long each method takes."""

from collections.abc import Sequence
from functools import partial

from weightsmith.frontend import FORMATS, METHODS, kept_format, make_plan

from ...drawing import FAINT, plain
from ..messages import Open
from ..state import WizardState
from ..timing import job_time, where_timed
from ..widgets.choices import Choice
from ..widgets.pictures import recommended, weight_bits
from .step import Step

_WHAT = (
    "With 4 bits, how the weights are rounded decides much of the loss. Every method gives files of the same size, "
    "which are served at the same speed."
)


class MethodStep(Step):
    NAME, PLACE = "Format", "2/2"
    QUESTION = "Which method should round the weights?"
    TERMS = ("Fisher", "GPTQ", "AWQ", "Calibration", "Loss")

    @classmethod
    def applies(cls, state: WizardState) -> bool:
        recipe = state.recipe
        if recipe.format == "auto" or recipe.scales or kept_format(recipe, state.model):
            return False
        return weight_bits(recipe.format) == 4 and len(FORMATS[recipe.format].methods) > 1

    def heading(self) -> Sequence[str]:
        return ("Method", "The whole job takes", "What it is")

    def choices(self) -> list[Choice]:
        methods = FORMATS[self.state.recipe.format].methods
        refine = Choice(
            ("Refine the format ...",),
            partial(self.go, Open("refine")),
            ["Add zero points, or give some parts of the model another format."],
        )
        return [*map(self._choice, methods), refine]

    def _choice(self, name: str) -> Choice:
        recipe, method = self.state.recipe, METHODS[name]
        plan = make_plan(recipe.changed(method=name, output=None), self.state.model)
        best = FORMATS[recipe.format].methods[0]
        advice = recommended("It loses the least of these methods.") if name == best else f"It loses more than {best}."
        return Choice(
            (name, job_time(plan.recipe, plan.model) if plan.layout else "", method.title),
            partial(self.answer, method=name),
            [advice, _WHAT, plain(where_timed(recipe), FAINT)],
            # A problem with the calibration text is for the next step to show.
            () if plan.layout else plan.problems,
            is_default=name == recipe.method,
            is_recommended=name == best,
        )
