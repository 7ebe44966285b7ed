"""Builds a plan from a recipe and a model's headers. It reads no weights, and imports no torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..dtypes import DtypeName
from ..errors import Problem
from ..files import absolute
from ..hardware import capability_of
from ..models.other_kinds import cannot_be_run
from ..recipe import Recipe
from ..sources.model import Model, with_model_type
from ..sources.repository import Folder
from ..targets import TARGETS
from ..targets.layout import Layout, Request
from ..wording import listed, size
from . import choices, speculative
from .calibration_text import find_calibration
from .capacity import fitted_to_machine
from .estimates.workload import estimate_workload
from .messages import Messages
from .mixing import Mix, best_mix
from .output.folder import output_problems
from .output.privacy import without_origins
from .output.side_files import side_file_notes
from .output.unfinished import other_work_problem, planned_settings
from .patterns import picked_linears
from .plan import Calibrate, OutputSpec, Plan, Resolution, RoundToNearest, SearchMix, Task, UseGivenScales
from .repack import Repack, inherited, keeps_numbers, plan_repack
from .runtimes.route import choose_route, only_dtype
from .runtimes.support import RUNTIMES
from .scales import given_scale_problems, read_given_scales, with_input_floor
from .shares import share_notes, share_problems

_OVERFLOW_FLOAT16 = ("gemma", "paligemma", "recurrent_gemma", "glm4")  # how their model types start


@dataclass(frozen=True)
class _Resolved(Resolution):
    """A resolution, with what it has found out about the task."""

    task: Task = RoundToNearest()  # noqa: RUF009 - it is frozen
    mix: Mix | None = None

    def saying(self, more: Messages) -> "_Resolved":
        return replace(self, messages=self.messages + more)

    def with_recipe(self, recipe: Recipe) -> "_Resolved":
        return replace(self, recipe=recipe, spec=self.spec and replace(self.spec, recipe=recipe))


def resolve(recipe: Recipe, model: Model, *, only_problems: bool = False, is_written: bool = False) -> Resolution:
    """The part of a plan that does not depend on the machine, which is all that reading the files needs.

    `only_problems` skips the layout, which takes a second for a model with thousands of experts.
    `is_written` is for files that exist already: they can be read even if their runtime is now known to fail on them.
    """
    return _resolve(recipe, model, only_problems=only_problems, is_written=is_written)


def make_plan(recipe: Recipe, model: Model, *, overwrite: bool = False) -> Plan:
    """The whole plan: the resolution, the calibration text, and the checks of this machine's memory and disk."""
    found = _resolve(recipe, model)
    is_repacked, architecture = isinstance(found.task, Repack), model.architecture
    if found.spec and not is_repacked:
        problems, notes = (
            share_problems(architecture, found.recipe),
            share_notes(architecture, found.recipe, found.spec.layout),
        )
        found = found.saying(Messages.of(problems, notes=notes))
    if choices.needs_calibration(found.recipe) and not keeps_numbers(recipe, model):
        found = _with_calibration(found)
    if not model.headers:
        text = "There are no weights here, so the plan assumes the tensors that config.json describes."
        found = found.saying(Messages.warning(text))
    if recipe.verify and not (model.has_tokenizer or is_repacked):
        found = found.saying(Messages.warning("The model has no tokenizer, so the result will not be verified."))
    if (obstacle := architecture.runnable.obstacle) and isinstance(found.task, Calibrate):
        found = found.saying(Messages.of([cannot_be_run(obstacle)]))
    elif obstacle and recipe.verify:
        found = found.saying(
            Messages.warning(f"The result will not be verified, since the model cannot be run: {obstacle}.")
        )
    if found.spec:
        fitted, said = fitted_to_machine(found.recipe, model)
        said += Messages.of(notes=side_file_notes(model, found.spec.side_files))
        found = found.with_recipe(fitted).saying(said)
    if recipe.output:
        found = found.saying(_output_messages(found, overwrite=overwrite))
    return Plan(found.recipe, model, found.runtime, found.messages, found.spec, found.task)


def _with_calibration(found: _Resolved) -> _Resolved:
    data, said = find_calibration(found.recipe.calibration, found.model)
    if data is None:
        return found.saying(said)
    task = SearchMix(data, found.mix) if found.mix and not found.recipe.layer_formats else Calibrate(data)
    recipe = found.recipe.model_copy(update={"calibration": data.settings})
    return replace(found, task=task).with_recipe(recipe).saying(said)


def _output_messages(found: Resolution, *, overwrite: bool) -> Messages:
    recipe, model, files = found.recipe, found.model, found.spec.files if found.spec else {}
    needed = sum(files.values()) + estimate_workload(recipe, model, on_gpu=False).scratch_bytes
    problems = list(output_problems(found.output, recipe, model, files, needed, overwrite=overwrite))
    if found.ok and found.spec and not (problems or overwrite):
        problems += filter(None, [other_work_problem(found.output, planned_settings(recipe, found.spec.layout))])
    return Messages.of(problems)


def _resolve(asked: Recipe, model: Model, *, only_problems: bool = False, is_written: bool = False) -> _Resolved:
    recipe = inherited(asked, model)
    if recipe.format == "auto":
        found = _resolve_mix(recipe, model, only_problems=only_problems, is_written=is_written)
    else:
        plain = recipe.changed(layer_formats={})
        found = _resolve_format(plain, model, only_problems=only_problems, is_written=is_written)
        if recipe.layer_formats:
            found = found.saying(Messages.warning("layer_formats has no effect unless the format is auto."))
    if recipe.max_size and found.weight_bytes > recipe.max_size:
        cause = f"The weights would take {size(found.weight_bytes)}, more than the {size(recipe.max_size)} allowed."
        search = "remove layer_formats from the recipe" if found.mix else "use --format auto"
        found = found.saying(Messages.problem(cause, f"Raise --max-size, or {search}."))
    files = (found.spec.request, found.spec.layout) if found.spec else None
    recipe, messages, repack = plan_repack(asked, found.recipe, model, files, found.messages)
    return replace(found.with_recipe(recipe), messages=messages, task=repack or found.task)


def _resolve_mix(recipe: Recipe, model: Model, *, only_problems: bool, is_written: bool) -> _Resolved:
    """Resolves `auto` as its lowest format, which sets the groups and the padding, and then with each linear's own."""
    if recipe.layer_format:
        refusal = Messages.problem(
            "--format auto chooses each linear's format itself.", "Drop --layer-format, or name a --format."
        )
        return _Resolved(recipe, model, None, refusal, None)
    if isinstance(best := best_mix(recipe, model, is_written=is_written), Problem):
        return _Resolved(recipe, model, None, Messages.of([*model.problems, best]), None)
    runtime, target, ladder = best
    lowest = recipe.changed(format=ladder[0], runtime=runtime, target=target, layer_formats={})
    found = _resolve_format(lowest, model, only_problems=only_problems, is_written=is_written)
    found = found.with_recipe(found.recipe.changed(format="auto", layer_formats=recipe.layer_formats))
    if not (spec := found.spec):
        return found
    mix = Mix(spec.request.changed(layer_formats=recipe.layer_formats), ladder)
    notes = [] if recipe.runtime else [f"No runtime was named, so this is for --runtime {runtime}."]
    found = replace(found, mix=mix, spec=None).saying(Messages.of(mix.problems(), notes=notes))
    if not found.ok:
        return found
    request = mix.request.changed(layer_formats=recipe.layer_formats or mix.within(recipe.max_size or 0))
    found = replace(found, spec=replace(spec, request=request, layout=TARGETS[target].lay_out(request)))
    estimate = f"The job measures each linear, and gives it {listed(ladder)}. The sizes are an estimate."
    return found if recipe.layer_formats else found.saying(Messages.note(estimate))


def _resolve_format(recipe: Recipe, model: Model, *, only_problems: bool, is_written: bool) -> _Resolved:
    source, architecture = model.source, model.architecture
    said = Messages(model.problems, source.warnings + architecture.warnings, source.notes + architecture.notes)
    idle = [*choices.idle_format_options(recipe), *choices.idle_model_options(recipe, model)]
    recipe, pinning = _pinned(choices.without(recipe, idle), model)

    route = choose_route(recipe, model)
    target, refusals = TARGETS[route.target], [] if is_written else route.problems
    idle += choices.idle_target_options(recipe, target)
    # A target named alone stays alone, so that the saved recipe is again warned about rather than refused.
    runtime = route.runtime if recipe.runtime or not recipe.target else None
    recipe = choices.without(recipe, idle).model_copy(update={"runtime": runtime, "target": target.name})

    picked = picked_linears(recipe, architecture)
    problems = [*picked.problems, *choices.zero_point_problems(recipe)]
    folder = f"{model.family.subfolder[0]}/" if model.family.subfolder else ""
    config = without_origins(with_model_type(model.family, model.config))
    unrounded = RUNTIMES[route.runtime].weights_only(capability_of(recipe.gpu)) if route.runtime else frozenset()
    asked, adapting = speculative.adapted(
        Request(architecture, config, recipe, model.stores_head, picked.excluded, folder, picked.formats, unrounded)
    )
    request = choices.with_defaults(asked, target)
    # A runtime that cannot load the format has said all there is to say about its groups, and about the target.
    problems += choices.size_problems(asked.changed(runtime=None) if refusals else asked, target)
    problems += (
        refusals
        or [*choices.target_problems(recipe, target)]
        or speculative.target_problems(architecture, target)
        or target.problems(request)
    )
    problems += given_scale_problems(recipe, architecture)
    warnings = [*(warning for _, warning in idle), *route.warnings, *picked.warnings]
    said += pinning + adapting + Messages.of(problems, warnings, route.notes)
    if problems or only_problems:
        return _Resolved(request.recipe, model, route.runtime, said, None)

    layout = target.lay_out(request)
    request, flooring = with_input_floor(request, layout)
    scales, reading = read_given_scales(request, layout)
    said += flooring + reading + Messages((), layout.warnings, layout.notes)
    said += Messages.of((), _padding_warnings(layout, model), _choice_notes(asked.recipe, request.recipe))
    spec = OutputSpec(request.recipe, model, route.runtime, request, layout)
    return _Resolved(
        spec.recipe, model, spec.runtime, said, spec, UseGivenScales(scales) if scales else RoundToNearest()
    )


def _pinned(recipe: Recipe, model: Model) -> tuple[Recipe, Messages]:
    """Names the recipe's inputs so that they mean the same from any folder and on any day."""
    repository, said = model.repository, Messages()
    if recipe.revision and not repository.commit:
        said += Messages.warning("--revision has no effect on a folder.")
    if repository.commit and isinstance(repository, Folder):
        said += Messages.note(f"Using the cached copy of {repository.name}, without asking the Hub.")
    dtype = recipe.dtype or only_dtype(recipe) or _half_precision(model)
    if recipe.dtype is None and dtype != model.dtype:
        why = "; --dtype float32 keeps them"
        if only_dtype(recipe):
            why = ", the only type that this runtime takes with this format"
        said += Messages.note(f"The {model.dtype} weights are cast to {dtype}{why}.")
    pins = {
        "model": repository.name,
        "revision": repository.commit,
        "tokenizer": recipe.tokenizer and model.tokenizer_repository.name,
        "output": recipe.output and str(absolute(recipe.output)),
        "dtype": dtype,
        "variant": model.family.variant,
        "format": recipe.format,
        "scales": recipe.scales and str(absolute(recipe.scales)),
    }
    return recipe.model_copy(update=pins | speculative.pins(recipe, model)), said


def _half_precision(model: Model) -> DtypeName:
    """The source's own 16-bit type. A float32 source gets float16, unless its activations are known to overflow it."""
    if model.dtype != "float32":
        return model.dtype
    return "bfloat16" if str(model.config.get("model_type")).startswith(_OVERFLOW_FLOAT16) else "float16"


def _choice_notes(asked: Recipe, chosen: Recipe) -> Iterator[str]:
    if asked.group_size != chosen.group_size:
        yield f"Using groups of {chosen.group_size}, the largest that fit this model and runtime."


def _padding_warnings(layout: Layout, model: Model) -> Iterator[str]:
    own = model.architecture.intermediate_size
    layers = dict.fromkeys(layout.block.contents for layout in layout.blocks if layout.block.kind == "layer")
    spans = {span for layer in layers for module in layer.modules for span in module.rows}
    for padded in (span.size for span in spans if span.kind == "intermediate" and span.size != own):
        yield f"The intermediate size is padded with zeros from {own} to {padded}, so that GPUs and groups divide it."
