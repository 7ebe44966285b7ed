"""The step that asks for the concurrency and context length, which set the size of the KV cache."""

from collections.abc import Sequence
from functools import partial

from weightsmith.frontend import MANY_REQUESTS, Load, cache_bytes
from weightsmith.wording import size

from ..widgets.choices import Choice
from .step import Step

_LONG = 32768
_WHY = (
    "The GPUs remember every token of every running request. That memory is the KV cache, and a token is about three "
    "quarters of a word. This answer changes no weights: it decides how much room is left for that cache."
)


class LoadStep(Step):
    NAME, PLACE = "Serving", "3/5"
    QUESTION = "How much will it serve at once?"
    TERMS = ("Concurrency", "Context length", "Token (text)", "KV cache")
    RIGHT = (1, 2, 3)

    def heading(self) -> Sequence[str]:
        return ("Use", "Requests at once", "Tokens in each", "KV cache")

    def choices(self) -> list[Choice]:
        recipe, model = self.state.recipe, self.state.model
        usual = Load.of(recipe.changed(context_length=None, concurrency=None), model)
        current, longest = Load.of(recipe, model), model.positions
        loads = {
            usual._replace(concurrency=1): "One person",
            usual: "A small team",
            usual._replace(concurrency=4 * MANY_REQUESTS): "A busy service",
        }
        loads.setdefault(Load(min(_LONG, longest), usual.concurrency), "Long documents")
        loads.setdefault(Load(longest, 1), "Its longest context")
        loads.setdefault(current, "Your numbers")
        rows = [self._choice(name, load, usual, is_default=load == current) for load, name in loads.items()]
        return [*rows, Choice(("Other numbers ...",), partial(self._ask, current), [_WHY])]

    def _choice(self, name: str, load: Load, usual: Load, *, is_default: bool) -> Choice:
        model = self.state.model
        values = {key: None if value == getattr(usual, key) else value for key, value in load._asdict().items()}
        cache = cache_bytes(self.state.recipe.changed(**values, tp=1), model)
        too_long = f"That is more than the model's {model.positions:,} positions."
        return Choice(
            (name, f"{load.concurrency:,}", f"{load.context_length:,}", size(cache)),
            partial(self.answer, **values),
            [_WHY],
            warnings=[too_long] if load.context_length > model.positions else [],
            is_default=is_default,
        )

    def _ask(self, load: Load) -> None:
        def accept(key: str, text: str) -> None:
            self.state.change(**{key: text.replace(",", "") or None})

        def ask_length() -> None:
            text = f"Tokens in one request, with its answer. This model takes {self.state.model.positions:,}."
            self.ask("Context length", text, load.context_length, partial(accept, "context_length"))

        text = "How many requests are served at the same moment."
        self.ask("Requests at once", text, load.concurrency, partial(accept, "concurrency"), then=ask_length)
