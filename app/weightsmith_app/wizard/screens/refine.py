"""The screen that refines a format: zero points, and rules that give some linears another format."""

from collections.abc import Sequence
from functools import partial

from weightsmith import Problem, Recipe, Refused
from weightsmith.frontend import Adviser, Offer, title_of
from weightsmith.wording import size

from ...drawing import FAINT, Words, plain
from ..glossary import defined
from ..state import WizardState
from ..widgets.choices import Choice
from ..widgets.panels import Keys
from .page import remarks
from .step import Step

_ZERO, _ADD, _DONE = "Zero points", "Add a rule ...", "Done"
_RULE = (
    "A rule gives some of the model's matrices another format. Write PATTERN=FORMAT, such as down_proj=int8_wo. The "
    "pattern is a name, a glob (layers.*.mlp), a range of layers (0-3), or re: and a regular expression. A later rule "
    "wins."
)


class RefineStep(Step):
    NAME = "Format"
    QUESTION = "Refine the format? None of this is needed."
    TERMS = ("Zero point", "Linear", "Layer")

    def __init__(self, state: WizardState) -> None:
        super().__init__(state)
        self._cursor = _ZERO

    def keys(self) -> Keys:
        return [("enter", "Change"), ("esc", "Done"), ("o", "Options")]

    def _offer(self, recipe: Recipe) -> Offer:
        return Adviser(recipe, self.state.model).offer()

    def _problems_added_by(self, recipe: Recipe, **values: object) -> list[Problem]:
        before = self._offer(recipe).problems
        return [problem for problem in self._offer(recipe.changed(**values)).problems if problem not in before]

    def choices(self) -> list[Choice]:
        recipe = self.state.recipe
        offer, title = self._offer(recipe), title_of(recipe.format)
        now: Sequence[Words] = remarks(offer.problems) or [f"The weights now take about {size(offer.weight_bytes)}."]
        obstacles = [] if recipe.zero_point else self._problems_added_by(recipe, zero_point=True)
        zero = Choice(
            (_ZERO, f"not available for {title} here" if obstacles else "[x] on" if recipe.zero_point else "[ ] off"),
            self._toggle_zero_point,
            [*now, defined(["Zero point"])],
            obstacles,
            is_default=self._cursor == _ZERO and not obstacles,
        )
        rules = (
            Choice(
                (f"Rule {index + 1}", rule),
                partial(self._ask, index, rule),
                [*now, "Enter edits this rule. An empty text removes it."],
            )
            for index, rule in enumerate(recipe.layer_format)
        )
        add = Choice(
            (_ADD, plain(f"to store some matrices in another format than {title}", FAINT)),
            partial(self._ask, len(recipe.layer_format), ""),
            [*now, _RULE],
            is_default=self._cursor == _ADD,
        )
        return [zero, *rules, add, Choice((_DONE,), self.action_back, now)]

    def _toggle_zero_point(self) -> None:
        self._cursor = _ZERO
        self.state.change(zero_point=not self.state.recipe.zero_point)
        self.reload()

    def _ask(self, index: int, value: str, refusal: str = "") -> None:
        """Ask for the rule at that place. One that the planner refuses is asked for again, and never stored."""
        recipe, typed = self.state.recipe, value

        def rules(text: str) -> list[str]:
            return [*recipe.layer_format[:index], *filter(None, [text]), *recipe.layer_format[index + 1 :]]

        def accept(text: str) -> None:
            nonlocal typed
            try:
                recipe.changed(layer_format=rules(text))
            except Refused as error:
                raise Refused(f"'{text}' is not a rule.", error.problems[0].fix) from None
            typed = text

        def check() -> list[Problem]:
            return self._problems_added_by(recipe, layer_format=rules(typed)) if typed else []

        def store(problems: list[Problem]) -> None:
            if problems:
                self._ask(index, typed, str(problems[0]))
            else:
                self._cursor = _ADD
                self.state.change(layer_format=rules(typed))
                self.reload()

        self.ask("A rule", _RULE, value, accept, then=partial(self.later, "rule", check, store), refusal=refusal)
