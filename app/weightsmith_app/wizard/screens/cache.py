"""The step that asks for the format of the KV cache, and shows its size in each."""

from collections.abc import Sequence
from functools import partial

from weightsmith.frontend import Adviser, cache_bytes, choices_of, kept_format
from weightsmith.wording import size

from ..state import WizardState
from ..widgets.choices import Choice
from ..widgets.pictures import brief
from .step import Step

_WHAT = "The KV cache is what the GPUs remember of every running request. It is held beside the weights."
_HALVED = (
    "In 8 bits it takes half the memory, so twice as many tokens fit. The answers lose a little more, and the job has "
    "to run sample text through the model. Choose it when the cache is large beside the weights."
)


def cache_title(name: str | None) -> str:
    return f"8 bits ({name.upper()})" if name else "16 bits"


class CacheStep(Step):
    NAME, PLACE = "Serving", "4/5"
    QUESTION = "How should the KV cache be stored?"
    TERMS = ("KV cache", "FP8, FP4, INT8, INT4", "Calibration")

    @classmethod
    def applies(cls, state: WizardState) -> bool:
        return not kept_format(state.recipe, state.model)

    def heading(self) -> Sequence[str]:
        return ("KV cache", "Size and loss")

    def choices(self) -> list[Choice]:
        return [self._choice(name) for name in (None, *choices_of("kv_cache"))]

    def _choice(self, name: str | None) -> Choice:
        recipe, model = self.state.recipe.changed(kv_cache=name, tp=1, pp=1, ep=1), self.state.model
        # The format is chosen later, so a cache is unavailable only if it works with none.
        offer = Adviser(recipe, model).best_format()
        problems = offer.problems if name else []
        loss = "a little more loss" if name else "no loss"
        remark = brief(offer) if problems else f"{size(cache_bytes(recipe, model))}, {loss}"
        weights = (
            [] if offer.problems else [f"The weights will take about {size(offer.weight_bytes)} in {offer.title}."]
        )
        return Choice(
            (cache_title(name), remark),
            partial(self.answer, kv_cache=name),
            [_WHAT, _HALVED if name else "In 16 bits it is exact. That is the safe choice if it fits.", *weights],
            problems,
            is_default=name == self.state.recipe.kv_cache,
        )
