from itertools import count
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Label, OptionList, Static

from weightsmith import Plan, Refused, save_recipe
from weightsmith.planning.output import default_output
from weightsmith.planning.plan import require_workable
from weightsmith.recipe_file import recipe_to_yaml

from ..summaries import as_table, plan_rows
from .choice_step import Choice, ChoiceList
from .step import Field, Step

_ACTIONS = ("Convert", "Save the recipe only")


class ReviewStep(Step):
    NAME = "Review"
    QUESTION = "Ready to convert?"
    AUTO_FOCUS = "ChoiceList"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("tab", "app.focus_next", "Edit the folder")]

    def body(self) -> ComposeResult:
        recipe = self.draft.recipe
        yield Static(id="facts")
        yield Label("Output folder", classes="label")
        yield Field(recipe.output or str(default_output(recipe)))
        yield ChoiceList([Choice(action, {}, "") for action in _ACTIONS])

    def _plan(self) -> Plan:
        return self.draft.plan(output=self.query_one(Field).value.strip() or str(default_output(self.draft.recipe)))

    @on(Input.Changed)
    def _review(self, event: Input.Changed) -> None:
        if event.value.strip() != str(default_output(self.draft.recipe)):  # the default follows the format
            self.draft.change(output=event.value.strip() or None)
        plan = self._plan()
        self.query_one("#facts", Static).update(as_table(plan_rows(plan)))
        fine = "The recipe is saved with the output, and gives the same files again."
        self.explain(" ".join(plan.notes) or fine if plan.ok else "", plan.problems, plan.warnings)

    @on(Input.Submitted)
    def _leave_field(self) -> None:
        self.query_one(ChoiceList).focus()

    @on(OptionList.OptionSelected)
    def _act(self, event: OptionList.OptionSelected) -> None:
        plan = self._plan()
        try:
            if _ACTIONS[event.option_index] == "Convert":
                require_workable(plan)
                self.draft.change(output=plan.recipe.output)
                self.finish()
            else:
                self._save(plan)
        except Refused as error:
            self.explain(problems=error.problems)

    def _save(self, plan: Plan) -> None:
        """Beside the output, and never over another recipe."""
        if plan.problems:
            raise Refused.because(plan.problems)
        text = recipe_to_yaml(plan.recipe).encode()
        names = (f"{plan.output.name}{f'-{number}' if number > 1 else ''}.yaml" for number in count(1))
        paths = map(plan.output.with_name, names)
        path = save_recipe(plan.recipe, next(p for p in paths if not p.exists() or p.read_bytes() == text))
        self.explain(f"Saved {path}. Run it with 'weightsmith run', or open it with 'weightsmith', and that path.")
