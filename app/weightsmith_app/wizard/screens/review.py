"""The last step, which lists every answer, checks that this machine can run the job, and starts it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from weightsmith import Plan, Problem, Recipe, Refused, hardware, save_recipe
from weightsmith.frontend import (
    BUILTIN,
    REPORT_FILE,
    RUNTIMES,
    Adviser,
    Check,
    Load,
    Offer,
    Readiness,
    absolute,
    check_machine,
    default_output,
    make_plan,
    recipe_to_yaml,
    require_weights,
    staging_folder,
)
from weightsmith.wording import size

from ...command_line import equivalent_command
from ...drawing import ACCENT, FAINT, GOOD, Words, joined, lines, plain, roughly, short_path, table_rows, verdict
from ...summaries import size_change
from ..messages import Open, RecipeSaved, StepName
from ..state import WizardState, simulation
from ..widgets.choices import Choice
from ..widgets.panels import Keys
from ..widgets.pictures import memory_needed
from .cache import CacheStep, cache_title
from .calibration import CalibrationStep
from .menu import Menu
from .method import MethodStep
from .options import settings_of
from .step import Step

_CHANGE = "Enter changes it, and comes back here."
_QUANTIZED = "The size of the weights before and after, and the share of them that gets fewer bits."
_SAVE = "Save the recipe only"
_IN_OTHER_ROWS = ("--kv-cache", "--zero-point", "--layer-format")


def _check_text(check: Check) -> str:
    place = f"in {short_path(check.folder)}" if check.folder else check.remark
    return f"needs {size(check.needed)}, and {size(check.available)} is free {place}".rstrip()


class ReviewStep(Step):
    NAME = "Review"
    QUESTION = "Ready to convert?"
    TERMS = ("Recipe", "Job", "Fits, tight, too big", "TP", "PP", "Target")
    TAKES_KEYS_AHEAD = False  # a job starts only on a review that was seen
    ROWS_ELSEWHERE = 14
    BINDINGS: ClassVar[list[BindingType]] = [Binding("r", "show_recipe")]

    def __init__(self, state: WizardState) -> None:
        super().__init__(state)
        self._texts = Text()
        self._cursor = "Convert"
        self._saved: Path | None = None

    def more_keys(self) -> Keys:
        return [("r", "Recipe and command")]

    def side(self) -> ComposeResult:
        yield from Menu.side(self)

    def choices(self) -> list[Choice]:
        state = self.state
        asked = state.recipe.changed(output=state.recipe.output or short_path(default_output(state.recipe)))
        plan = make_plan(asked, state.model, overwrite=state.overwrite)
        readiness = check_machine(plan, state.access) if plan.layout else None
        self._texts = self._recipe_and_command(asked, plan)
        rows = [self._convert_row(asked, plan, readiness), self._save_row(plan), *self._answers_of(plan, readiness)]
        is_blocked = self._cursor == "Convert" and bool(plan.layout) and not plan.model.headers
        cursor = _SAVE if is_blocked else self._cursor
        detail = ("Recipe", self._texts)
        return [replace(row, detail=detail, is_default=plain(row.cells[0]).plain == cursor) for row in rows]

    def _recipe_and_command(self, asked: Recipe, plan: Plan) -> Text:
        yaml = plain(recipe_to_yaml(plan.recipe))
        yaml.highlight_regex(r"(?m)^ *\w+:", ACCENT)
        command = equivalent_command(asked, self.state.access, overwrite=self.state.overwrite)
        return lines([yaml, plain("The same, as a command:", "bold"), command])

    def _convert_row(self, asked: Recipe, plan: Plan, readiness: Readiness | None) -> Choice:
        problems: tuple[Problem, ...] = ()
        try:
            if plan.model.headers:
                plan.require_work()
            else:
                require_weights(plan.model)
        except Refused as error:
            problems = error.problems
        summary, explanation = "", list[Words]()
        if readiness:
            summary = f"{roughly(readiness.seconds)} on {readiness.device}"
            summary += f", after a download of {size(plan.model.download_size)}" if plan.model.download_size else ""
            checks = [(check.name, verdict(check.verdict), _check_text(check)) for check in readiness.checks]
            explanation.append(lines(table_rows(checks)))
        if simulation():
            explanation.append("The simulated GPUs are only planned for. The job runs on this machine's real hardware.")
        if staging_folder(plan.output).exists():
            explanation.append("A stopped job left finished layers here. The same recipe resumes from them.")
        if any(" -o" in problem.fix for problem in problems):
            explanation.insert(0, joined(("Next: ", "bold"), "the Output row changes the folder, or replaces it."))
        cautions = list(Adviser(asked, plan.model).cautions() if plan.layout else ())
        if plan.layout and (offer := Offer(plan)).shortfall == 2:
            cautions.insert(0, f"It can be converted, but not served like this: {memory_needed(offer)}")
        explanation += [plain(note, FAINT) for note in plan.notes]
        short = [check for check in readiness.checks if check.verdict == "too big"] if readiness else []
        act = partial(self._confirm, asked, lines(f"{check.name}: {_check_text(check)}" for check in short))
        if not problems:
            fetched = "" if plan.model.download_size else "Nothing has to be downloaded. "
            explanation.append(f"{fetched}The job outlives this terminal, and resumes if it is stopped.")
        else:
            summary = problems[0].cause if plan.model.headers else "the weights are not here"
        cells = (plain("Convert", f"bold {GOOD}"), summary)
        start = act if short else partial(self.start_job, asked)
        return Choice(cells, start, explanation, problems, [*cautions, *plan.warnings])

    def _save_row(self, plan: Plan) -> Choice:
        text = (
            "Writes your answers as a YAML file, and converts nothing. 'weightsmith run FILE' runs it. To run it on "
            "another machine, take along any local files that it names."
        )
        recipe = plan.recipe.model_copy(update={"output": plan.recipe.output if self.state.recipe.output else None})
        cells = (plain(_SAVE, "bold"), plain("to run later, or on another machine", FAINT))
        # A problem with this machine's folders does not stop a recipe from being saved for another machine.
        return Choice(
            cells, partial(self._ask_where, recipe, plan.output), [text], () if plan.layout else plan.problems
        )

    def _answers_of(self, plan: Plan, readiness: Readiness | None) -> Iterator[Choice]:
        recipe, model, offer = plan.recipe, plan.model, Offer(plan)

        def row(label: str, value: Words, change: StepName | Callable[[], Any], *text: Words) -> Choice:
            def act() -> None:
                self._cursor = label
                if isinstance(change, str):
                    self.go(Open(change))
                else:
                    change()

            return Choice((label, value), act, [*text, plain(_CHANGE, FAINT)])

        yield row("Model", short_path(recipe.model), "model", f"{model.family.title}, {size(model.size)}.")
        replaces = ", replacing what is there" if self.state.overwrite and plan.output.exists() else ""
        yield row(
            "Output", short_path(plan.output) + replaces, partial(self._ask_output, plan.output), str(plan.output)
        )
        sizes = f", {size_change(plan)}" if plan.layout else ""
        share = f", {plan.quantized_share:.0%} quantized" if plan.layout else ""
        yield row("Format", offer.title + sizes + share, "format", _QUANTIZED)
        if MethodStep.applies(self.state):
            yield row("Method", recipe.method or "", "method")
        if refinements := [*(["zero points"] if recipe.zero_point else []), *recipe.layer_format]:
            yield row("Refinements", ", ".join(refinements), "refine")
        if CalibrationStep.applies(self.state):
            settings = recipe.calibration
            amount = f", {settings.samples} x {settings.length} tokens" if settings.length else ""
            yield row(
                "Calibration",
                ("the built-in text" if settings.data == BUILTIN else short_path(settings.data)) + amount,
                "calibration",
            )
        native = f", as {model.family.native.title}" if recipe.native and model.family.native else ""
        runtime = RUNTIMES[plan.runtime].title if plan.runtime else "none known"
        yield row("Runtime", f"{runtime}{native}", "runtime", f"The files are laid out as '{recipe.target}'.")
        yield row("GPU", recipe.gpu or "not decided", "gpu")
        yield row("Load", f"{Load.of(recipe, model)} at once", "load")
        if CacheStep.applies(self.state):
            yield row("KV cache", cache_title(recipe.kv_cache), "cache")
        layout, memory = joined(offer.layout), list[Words]()
        if plan.layout:
            total, memory = size(offer.footprint.fullest.total), [f"To serve it, {memory_needed(offer)}"]
            layout = joined(f"{offer.layout}, {total} on each GPU  ", verdict(offer.footprint.verdict))
        yield row("Split", layout, "layout", *memory)
        yield row("Convert on", readiness.device if readiness else recipe.device or "default", self._pick_device)
        shown = (*_IN_OTHER_ROWS, *(["--method"] if MethodStep.applies(self.state) else []))
        others = (setting for setting in settings_of(self.state) if setting.is_set and setting.flag not in shown)
        changed = [f"{s.flag} {'' if s.option.is_flag else s.shown}".strip() for s in others]
        yield row(
            "Options", ", ".join(changed) or plain("the defaults", FAINT), self.action_options, ", ".join(changed)
        )

    def action_show_recipe(self) -> None:
        self.read("Recipe", self._texts)

    def _ask_output(self, output: Path) -> None:
        taken: list[Path] = []

        def accept(text: str) -> None:
            usual = default_output(self.state.recipe)
            chosen = absolute(text or usual)
            if (chosen / REPORT_FILE).exists() or staging_folder(chosen).exists():
                taken.append(chosen)
            self.state.change(output=None if chosen == usual else text)  # the default's name follows the format
            self.state.overwrite = False

        def check() -> None:
            self.reload()
            for chosen in taken:
                text = (
                    f"{chosen} holds an earlier output or unfinished work. An output is replaced only once the new one "
                    "is complete, and files that you added to it stay."
                )
                again = Choice(("Choose another folder",), partial(self._ask_output, chosen))
                self.pick("Replace the folder?", text, [again, Choice(("Replace it",), overwrite)])

        def overwrite() -> None:
            self.state.overwrite = True
            self.reload()

        text = "The checkpoint appears there only when it is complete."
        self.ask("Output folder", text, short_path(output), accept, then=check, is_path=True)

    def _pick_device(self) -> None:
        def use(device: str | None) -> None:
            self.state.change(device=device)
            self.reload()

        def show(gpus: list[hardware.Memory]) -> None:
            devices: dict[str | None, tuple[str, str]] = {None: ("Automatic", "the freest GPU, or else the CPU")}
            for index, gpu in enumerate(gpus):
                devices[f"cuda:{index}"] = (gpu.name, f"{size(gpu.free)} free of {size(gpu.total)}")
            if len(gpus) > 1:
                together = ",".join(name for name in devices if name)
                devices[together] = (f"All {len(gpus)} GPUs", "they share the calibration")
            devices["cpu"] = ("The CPU", "much slower than a GPU")
            current = self.state.recipe.device
            rows = [Choice(cells, partial(use, name), is_default=name == current) for name, cells in devices.items()]
            self.pick("Convert on", "One layer is held at a time, so one GPU is enough for any model.", rows)

        self.later("gpus", hardware.visible_gpus, show)

    def _ask_where(self, recipe: Recipe, output: Path) -> None:
        content = recipe_to_yaml(recipe).encode()

        def is_free(path: Path) -> bool:
            return not path.exists() or (path.is_file() and path.read_bytes() == content)

        def accept(text: str) -> None:
            if not text or not is_free(absolute(text)):
                raise Refused(f"{text} exists already." if text else "The name is empty.", "Give another name.")
            self._saved = save_recipe(recipe, text)
            self.app.post_message(RecipeSaved(self._saved))

        def report() -> None:
            saved = joined(("Saved ", f"bold {GOOD}"), str(self._saved))
            self.explain([saved, "Ctrl+C leaves, and prints the command that runs it."])

        names = (f"{output.name}{f'-{number}' if number > 1 else ''}.yaml" for number in count(1))
        usual = next(filter(is_free, map(absolute, names)))
        self.ask("Save the recipe", "As which file?", short_path(usual), accept, then=report, is_path=True)

    def _confirm(self, recipe: Recipe, shortages: Text) -> None:
        rows = [Choice(("Go back",), lambda: None), Choice(("Start anyway",), partial(self.start_job, recipe))]
        self.pick("This machine looks too small", lines([shortages, "", "These are estimates."]), rows)
