"""The one plan that the wizard, `weightsmith plan` and the engine all use."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..calibration.data import Data
from ..calibration.given_scales import GivenScales
from ..errors import Problem, Refused
from ..events import Notice
from ..families.eagle import FUSION
from ..files import absolute, json_bytes
from ..recipe import DtypeName, Recipe, RuntimeName
from ..sources.model import Model, with_model_type
from ..sources.repository import Folder
from ..targets import TARGETS
from ..targets.layout import Layout, Request
from ..wording import listed, size
from . import choices
from .calibration_text import settle_calibration
from .capacity import fitted_to_machine
from .card import CARD_FILE, model_card
from .mixing import Mix, best_mix
from .output import default_output, output_problems
from .privacy import without_origins
from .rewrite import Rewrite, inherited, keeps_numbers, settle_rewrite
from .route import choose_route, loaders, only_dtype
from .scales import given_scale_problems, settle_scales
from .serving import serving_command
from .shares import quantized_parameters, share_notes, share_problems
from .side_files import SideFile, side_file_notes, side_files
from .unfinished import other_work_problem, planned_settings
from .workload import estimate_workload

_OVERFLOW_FLOAT16 = ("gemma", "paligemma", "recurrent_gemma", "glm4")  # how their model types start


@dataclass
class Plan:
    recipe: Recipe  # with every choice filled in
    model: Model
    runtime: RuntimeName | None = None
    layout: Layout | None = None  # None where the options admit no layout
    request: Request | None = None  # what that layout was made from
    mix: Mix | None = None  # for `auto`
    scales: GivenScales | None = None
    rewrite: Rewrite | None = None  # where the source's own codes and scales are kept
    data: Data | None = None  # None where nothing is calibrated
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def notices(self) -> list[Notice]:
        return [*map(Notice, self.notes), *(Notice(text, warning=True) for text in self.warnings)]

    @property
    def output(self) -> Path:
        return absolute(self.recipe.output) if self.recipe.output else default_output(self.recipe)

    @property
    def command(self) -> str | None:
        return serving_command(self.runtime, self.recipe, self.model, str(self.output))

    @property
    def weight_bytes(self) -> int:
        return self.layout.weight_bytes if self.layout else 0

    @property
    def is_estimate(self) -> bool:
        """`auto` has yet to measure the layers. The files will be no larger than the budget, but laid out otherwise."""
        return self.mix is not None and not self.recipe.layer_formats

    @property
    def quantized_parameters(self) -> int:
        return quantized_parameters(self.model.architecture, self.layout) if self.layout else 0

    @property
    def quantized_share(self) -> float:
        """The share of the model's weights that are stored as codes, from 0 to 1."""
        return min(self.quantized_parameters / self.model.architecture.parameters, 1)

    @property
    def loads_in(self) -> str | None:
        """The runtimes that load the files, in words, each with whether that was tested."""
        return loaders(self.recipe, self.model, self.runtime) if self.layout else None

    def card(self) -> bytes:
        """The model card, with nothing measured yet."""
        return model_card(self.recipe, self.model, self.runtime, self.quantized_share, self.loads_in)

    @cached_property
    def side_files(self) -> dict[str, SideFile]:
        return side_files(self.model, self.recipe, self.layout) if self.layout else {}

    @cached_property
    def files(self) -> dict[str, int]:
        """The exact size of every file but the recipe and the report."""
        if self.layout is None:
            return {}
        weights = {name: file.size for name, file in self.layout.files.items()}
        documents = {name: len(json_bytes(content)) for name, content in self.layout.documents.items()}
        documents[CARD_FILE] = len(self.card())
        return weights | documents | {name: file.size for name, file in self.side_files.items()}

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "problems": [str(problem) for problem in self.problems],
            "warnings": self.warnings,
            "notes": self.notes,
            "files": self.files,
            "quantized_share": self.quantized_share,
            "loads_in": self.loads_in,
            "estimate": self.is_estimate,
            "runtime": self.runtime,
            "target": self.recipe.target,
            "download_bytes": self.model.download_size,
            "command": self.command if self.ok else None,
            "recipe": self.recipe.model_dump(mode="json"),
        }


def make_plan(recipe: Recipe, model: Model, *, overwrite: bool = False) -> Plan:
    plan = plan_files(recipe, model)
    if plan.layout and not plan.rewrite:
        plan.problems += share_problems(model.architecture, plan.recipe)
        plan.notes += share_notes(model.architecture, plan.recipe, plan.layout)
    if choices.needs_calibration(plan.recipe) and not keeps_numbers(recipe, model):
        plan.problems += settle_calibration(plan)
    if not model.headers:
        plan.warnings.append("There are no weights here, so the plan assumes the tensors that config.json describes.")
    if recipe.verify and not (model.has_tokenizer or plan.rewrite):
        plan.warnings.append("The model has no tokenizer, so the result will not be verified.")
    if plan.layout:
        plan.recipe, problems, warnings = fitted_to_machine(plan.recipe, model)
        plan.problems += problems
        plan.warnings += warnings
        plan.notes += side_file_notes(model, plan.side_files)
    if recipe.output:
        needed = sum(plan.files.values()) + estimate_workload(plan.recipe, model, on_gpu=False).scratch_bytes
        plan.problems += output_problems(plan.output, plan.recipe, model, plan.files, needed, overwrite=overwrite)
        if plan.ok and plan.layout and not overwrite:
            plan.problems += filter(None, [other_work_problem(plan.output, planned_settings(plan.recipe, plan.layout))])
    return plan


def require_workable(plan: Plan) -> Plan:
    """A plan can be made from a config alone; carrying it out takes the weights too."""
    if plan.problems:
        raise Refused.because(plan.problems)
    for repository in (source.repository for source in plan.model.sources if not source.headers):
        fix = "If you are offline, go online for one run." if repository.commit else "Give the whole model's folder."
        raise Refused(f"{repository.name} has a config.json, but no weights are at hand.", fix)
    return plan


def plan_files(recipe: Recipe, model: Model, *, only_problems: bool = False, is_written: bool = False) -> Plan:
    """The part of the plan that holds on any machine and at any time, which is all that reading the files needs.

    `only_problems` skips the layout, which takes a second for a model with thousands of experts.
    `is_written` is for files that exist already: they can be read even if their runtime is now known to fail on them.
    """
    asked, recipe = recipe, inherited(recipe, model)
    if recipe.format == "auto":
        plan = _plan_mix(recipe, model, only_problems=only_problems, is_written=is_written)
    else:
        plan = _plan_format(recipe.changed(layer_formats={}), model, only_problems=only_problems, is_written=is_written)
        plan.warnings += ["layer_formats has no effect unless the format is auto."] * bool(recipe.layer_formats)
    if recipe.max_size and plan.weight_bytes > recipe.max_size:
        cause = f"The weights would take {size(plan.weight_bytes)}, more than the {size(recipe.max_size)} allowed."
        search = "remove layer_formats from the recipe" if plan.mix else "use --format auto"
        plan.problems.append(Problem(cause, f"Raise --max-size, or {search}."))
    plan.rewrite = settle_rewrite(asked, plan)
    return plan


def _plan_mix(recipe: Recipe, model: Model, *, only_problems: bool, is_written: bool) -> Plan:
    """Planned as its lowest format, since that sets the groups and the padding; then with each linear's own."""
    if isinstance(found := best_mix(recipe, model, is_written=is_written), Problem):
        return Plan(recipe, model, problems=[*model.problems, found])
    runtime, target, ladder = found
    lowest = recipe.changed(format=ladder[0], runtime=runtime, target=target, layer_formats={})
    plan = _plan_format(lowest, model, only_problems=only_problems, is_written=is_written)
    plan.recipe = plan.recipe.changed(format="auto", layer_formats=recipe.layer_formats)
    if not (plan.layout and plan.request):
        return plan
    plan.mix = mix = Mix(plan.request.changed(layer_formats=recipe.layer_formats), ladder)
    plan.problems += mix.problems()
    plan.notes += [] if recipe.runtime else [f"No runtime was named, so this is for --runtime {runtime}."]
    plan.layout = None
    if plan.ok:
        plan.request = mix.request.changed(layer_formats=recipe.layer_formats or mix.within(recipe.max_size or 0))
        plan.layout = TARGETS[target].lay_out(plan.request)
    if plan.ok and plan.is_estimate:
        plan.notes.append(f"The job measures each linear, and gives it {listed(ladder)}. The sizes are an estimate.")
    return plan


def _plan_format(recipe: Recipe, model: Model, *, only_problems: bool, is_written: bool) -> Plan:
    plan = Plan(recipe, model, problems=list(model.problems))
    plan.warnings += (*model.source.warnings, *model.architecture.warnings)
    plan.notes += (*model.source.notes, *model.architecture.notes)
    idle = [*choices.idle_format_options(recipe), *choices.idle_model_options(recipe, model)]
    recipe = _pinned(choices.without(recipe, idle), plan)

    route = choose_route(recipe, model)
    if is_written:
        route = replace(route, problems=[])
    target, plan.runtime = TARGETS[route.target], route.runtime
    idle += choices.idle_target_options(recipe, target)
    # A target named alone stays alone, so that the saved recipe is again warned about rather than refused.
    runtime = route.runtime if recipe.runtime or not recipe.target else None
    recipe = choices.without(recipe, idle).model_copy(update={"runtime": runtime, "target": target.name})

    excluded, problems, warnings = choices.excluded_linears(recipe.exclude, model.architecture)
    folder = f"{model.family.subfolder[0]}/" if model.family.subfolder else ""
    if model.architecture.draft and runtime == "sglang" and recipe.format != "full_prec":
        excluded |= {FUSION}
        plan.notes.append(f"The draft's {FUSION} stays in floats, since SGLang loads it no other way.")
    asked = Request(
        model.architecture,
        without_origins(with_model_type(model.family, model.config)),
        recipe,
        model.stores_head,
        excluded,
        folder,
    )
    request = choices.with_defaults(asked, target)
    plan.recipe = request.recipe
    plan.notes += route.notes
    plan.warnings += [*(warning for _, warning in idle), *route.warnings, *warnings]
    # A runtime that cannot load the format has said all there is to say about its groups, and about the target.
    problems += choices.size_problems(asked.changed(runtime=None) if route.problems else asked, target)
    problems += route.problems or target.problems(request)
    problems += given_scale_problems(recipe, model.architecture)
    plan.problems += problems
    if not (problems or only_problems):
        plan.request, plan.layout = request, target.lay_out(request)
        settle_scales(plan, plan.layout)
        plan.notes += [*plan.layout.notes, *_choice_notes(asked.recipe, plan.recipe)]
        plan.warnings += [*plan.layout.warnings, *_padding_warnings(plan.layout, model)]
    return plan


def _pinned(recipe: Recipe, plan: Plan) -> Recipe:
    """Name the inputs so that they mean the same from any folder and on any day."""
    model = plan.model
    repository = model.repository
    if recipe.revision and not repository.commit:
        plan.warnings.append("--revision has no effect on a folder.")
    if repository.commit and isinstance(repository, Folder):
        plan.notes.append(f"Using the cached copy of {repository.name}, without asking the Hub.")
    dtype = recipe.dtype or only_dtype(recipe) or _half_precision(model)
    if recipe.dtype is None and dtype != model.dtype:
        why = (
            ", the only type that this runtime takes with this format"
            if only_dtype(recipe)
            else "; --dtype float32 keeps them"
        )
        plan.notes.append(f"The {model.dtype} weights are cast to {dtype}{why}.")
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
    if model.base:
        pins |= {"base_model": model.base.repository.name, "base_revision": model.base.repository.commit}
    if model.medusa and recipe.medusa:
        heads = model.medusa.source.repository
        pins |= {"medusa": heads.name, "medusa_revision": heads.commit}
    return recipe.model_copy(update=pins)


def _half_precision(model: Model) -> DtypeName:
    """The source's own 16-bit type.

    A float32 source gets float16, unless its activations are known to overflow that.
    """
    if model.dtype != "float32":
        return model.dtype
    return "bfloat16" if str(model.config.get("model_type")).startswith(_OVERFLOW_FLOAT16) else "float16"


def _choice_notes(asked: Recipe, chosen: Recipe) -> Iterator[str]:
    if asked.group_size != chosen.group_size:
        yield f"Using groups of {chosen.group_size}, the largest that fit this model and runtime."


def _padding_warnings(layout: Layout, model: Model) -> Iterator[str]:
    inner = model.architecture.inner
    layers = dict.fromkeys(layout.block.contents for layout in layout.blocks if layout.block.kind == "layer")
    spans = {span for layer in layers for module in layer.modules for span in module.rows if span.kind == "inner"}
    for padded in (span.size for span in spans if span.size != inner):
        yield f"The intermediate size is padded with zeros from {inner} to {padded}, so that GPUs and groups divide it."
