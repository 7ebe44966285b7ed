from weightsmith.wording import size

from .choice_step import Choice, ChoiceStep
from .runtime import UNQUANTIZED

_USUAL_SIZES = (1, 2, 4, 8)
_MOST_OFFERED = 16


def _sizes(count: int, current: int, usual: tuple[int, ...] = (1,)) -> list[int]:
    return sorted({*usual, current, *(n for n in range(1, _MOST_OFFERED + 1) if count % n == 0)})


class TensorParallelStep(ChoiceStep):
    NAME = "Serving"
    QUESTION = "Over how many GPUs should each layer be split?"
    HEADING = "Size    Weights on each GPU, before quantization"
    EXPLANATION = (
        "Tensor parallel (TP): each GPU holds a slice of every layer, and they work on each token together. "
        "Use 1 if the model fits on one GPU; more needs fast links between them."
    )

    def choices(self) -> list[Choice]:
        draft, choices = self.draft, []
        assert draft.model
        unsplit = draft.plan(**UNQUANTIZED, tp=1, pp=1, ep=1).weight_bytes
        for tp in _sizes(draft.model.architecture.heads, draft.recipe.tp, _USUAL_SIZES):
            problems = draft.problems(**UNQUANTIZED, tp=tp, pp=1)
            label = f"TP {tp:<5}" + ("does not work" if problems else f"about {size(unsplit / tp)}")
            choices.append(Choice(label, {"tp": tp}, self.EXPLANATION, problems, is_current=tp == draft.recipe.tp))
        return choices


class PipelineParallelStep(ChoiceStep):
    NAME = "Serving"
    QUESTION = "Into how many stages should the layers be dealt?"
    HEADING = "Size    GPUs in all   Layers in each stage"
    EXPLANATION = (
        "Pipeline parallel (PP): each stage holds a run of whole layers, on GPUs of its own. "
        "Use 1 unless the model is too big for the GPUs of one machine."
    )

    def choices(self) -> list[Choice]:
        draft, choices = self.draft, []
        assert draft.model
        layers = draft.model.architecture.layers
        for pp in _sizes(layers, draft.recipe.pp):
            problems = draft.problems(**UNQUANTIZED, pp=pp)
            label = f"PP {pp:<5}{draft.recipe.tp * pp:<14}{-(-layers // pp)}"
            choices.append(Choice(label, {"pp": pp}, self.EXPLANATION, problems, is_current=pp == draft.recipe.pp))
        return choices
