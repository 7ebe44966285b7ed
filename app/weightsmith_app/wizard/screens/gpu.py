"""The step that asks which kind of GPU will serve the model, and shows the formats that have kernels on it."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from rich.text import Text

from weightsmith import Refused, hardware
from weightsmith.frontend import FORMATS, RUNTIMES, generation_of
from weightsmith.hardware import Card, card_named, known_cards
from weightsmith.wording import size

from ...drawing import FAINT, GOOD, WARY, Words, lines, plain, table_rows
from ..state import simulation
from ..widgets.choices import Choice
from .runtime import judged_alone
from .step import Step

_KERNEL_STYLES = {"yes": GOOD, "no": FAINT, "weights only": WARY, "unknown": WARY}


class GpuStep(Step):
    NAME, PLACE = "Serving", "2/5"
    QUESTION = "Which kind of GPU will serve it?"
    TERMS = ("Kernel", "Capability", "FP8, FP4, INT8, INT4")
    RIGHT = (1,)

    def heading(self) -> Sequence[str]:
        return ("GPU", "Memory", "Generation", "")

    def choices(self) -> list[Choice]:
        here, current = Counter(memory.kind for memory in hardware.visible_gpus()), self.state.recipe.gpu
        if simulated := simulation():
            here = Counter({simulated.kind: simulated.number})
        names = dict.fromkeys([*here, *([current] if current and current not in known_cards() else [])])
        undecided = Choice(
            ("Not decided yet",),
            partial(self.answer, gpu=None),
            [
                ("" if here else "This machine has no NVIDIA GPU, and converting needs none. ")
                + "If you know which GPU will serve the model, choose it below: the next steps then say what fits "
                "and what runs fast on it."
            ],
            is_default=current is None and ("gpu" in self.state.answered or not here),
        )
        other = Choice(
            ("Another GPU ...",), self._ask, ["Name a GPU that is not listed, with its capability and memory."]
        )
        return [
            *(self._choice(name, here[name]) for name in names),
            undecided,
            *(self._choice(name, 0) for name in known_cards() if name not in names),
            other,
        ]

    def _choice(self, name: str, count: int) -> Choice:
        recipe, card = self.state.recipe, card_named(name)
        plain_plan, generation = judged_alone(self.state, gpu=name), generation_of(card.capability)
        cells = (
            name,
            size(card.memory) if card.memory else "?",
            f"{(generation or 'other').split()[0]} (sm{card.capability})" if card.capability else "unknown",
            plain(f"{count} {'simulated' if simulation() else 'in this machine'}", GOOD) if count else "",
        )
        warnings = [warning for warning in plain_plan.warnings if name in warning]
        if card.shared:
            warnings.append("It shares this memory with the host, so less is free than the estimates assume.")
        support, table = self._support(card)
        return Choice(
            cells,
            partial(self.answer, gpu=name),
            support,
            plain_plan.problems,
            warnings,
            ("Formats on this GPU", table) if table else None,
            is_default=name == recipe.gpu,
        )

    def _support(self, card: Card) -> tuple[list[Words], Text | None]:
        if not (self.state.recipe.runtime and card.capability):
            return [], None
        runtime = RUNTIMES[self.state.recipe.runtime]
        kernels = {FORMATS[name].title: cell.on(card.capability) for name, cell in runtime.formats.items()}
        fast = "; ".join(title for title, kernel in kernels.items() if kernel == "yes")
        rows = [(title, plain(kernel, _KERNEL_STYLES[kernel])) for title, kernel in kernels.items()]
        text = (
            f"On it, {runtime.title} runs {fast}." if fast else f"No format is known to run on it in {runtime.title}."
        )
        more = f"sm{card.capability} is NVIDIA's number for the generation. A later step asks how many GPUs."
        return [text, plain(more, FAINT)], lines(table_rows(rows))

    def _ask(self) -> None:
        def accept(name: str) -> None:
            if not name:
                raise Refused("The name is empty.", "Type one, or press Esc.")
            self.state.change(gpu=name)

        text = "Give its name, or its compute capability and its memory, such as: sm89 24GB"
        self.ask("Another GPU", text, self.state.recipe.gpu, accept)
