"""The Python API. torch is imported only by the calls that touch weights."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import Failed, Refused
from .events import Listener, Progress, ignore
from .files import absolute
from .output_folder import was_just_published
from .planning.capacity import torchrun_place
from .planning.compared_formats import notices_of_all, plans_to_compare
from .planning.messages import Messages
from .planning.output.folder import default_output, default_outputs
from .planning.output.loss_limit import limit_problems
from .planning.output.unfinished import version_of_unfinished_work
from .planning.pairing import Pair, what_to_verify
from .planning.plan import OutputSpec, Plan
from .planning.repack import Repack
from .planning.resolve import make_plan, resolve
from .planning.runtimes.serving import serving_command
from .recipe import Recipe
from .report import REPORT_FILE, Quality, Report, TaskScore
from .sources.hub.access import DEFAULT_ACCESS, HubAccess
from .sources.model import Model
from .sources.opening import open_model

if TYPE_CHECKING:
    from .evaluation.conversation import Conversation


@dataclass(frozen=True)
class Inspection:
    model: str
    revision: str | None
    family: str
    title: str
    variant: str | None
    container: str
    general: bool  # no family is declared for it, so transformers' class was traced
    parameters: int  # tied weights count once
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    intermediate_size: int
    experts: int
    vocabulary: int
    positions: int
    tied: bool
    dtype: str
    weight_bytes: int
    download_bytes: int
    has_weights: bool
    has_tokenizer: bool
    problems: list[str]

    @classmethod
    def of(cls, model: Model) -> "Inspection":
        architecture = model.architecture
        return cls(
            model=model.repository.name,
            revision=model.repository.commit,
            family=model.family.name,
            title=model.family.title,
            variant=model.family.variant,
            container=model.source.container,
            general=model.family.is_traced,
            parameters=architecture.parameters,
            layers=architecture.layers,
            heads=architecture.heads,
            kv_heads=architecture.kv_heads,
            head_size=architecture.head_size,
            hidden_size=architecture.hidden,
            intermediate_size=architecture.intermediate_size,
            experts=architecture.experts,
            vocabulary=architecture.vocabulary,
            positions=architecture.positions,
            tied=architecture.tied,
            dtype=model.dtype,
            weight_bytes=model.size,
            download_bytes=model.download_size,
            has_weights=bool(model.headers),
            has_tokenizer=model.has_tokenizer,
            problems=[str(problem) for problem in model.problems],
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def inspect(
    model: str | Path, *, revision: str | None = None, variant: str | None = None, access: HubAccess = DEFAULT_ACCESS
) -> Inspection:
    """Describes a model from its config and tensor headers. No weights are downloaded."""
    return Inspection.of(open_model(Recipe.of({"model": str(model), "revision": revision, "variant": variant}), access))


def plan(recipe: Recipe, *, overwrite: bool = False, access: HubAccess = DEFAULT_ACCESS) -> Plan:
    """Works out what the recipe would write, and every reason that it would not work.

    It raises `Refused` only if the model itself cannot be opened.
    """
    return _plan(recipe, open_model(recipe, access), overwrite=overwrite)


def _plan(recipe: Recipe, model: Model, *, overwrite: bool) -> Plan:
    planned = make_plan(recipe, model, overwrite=overwrite)
    problems = limit_problems(recipe, model, is_repacked=isinstance(planned.task, Repack))
    return replace(planned, messages=planned.messages + Messages.of(problems))


def convert(
    recipe: Recipe,
    output: str | Path | None = None,
    *,
    overwrite: bool = False,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
    save_recipe: str | Path | None = None,
) -> Report:
    """Converts a model in this process. The same call again resumes an interrupted job.

    It raises `Refused` before the work starts, and `Failed` during it. `save_recipe` names a file that gets the recipe,
    with its local paths and with everything that the job pins.
    """
    started = time.monotonic()
    if (place := torchrun_place()) and place[0]:
        from .conversion.worker import assist_under_torchrun

        return assist_under_torchrun(recipe, access, *place)
    on_event(Progress("prepare", 0, 1, "reading the model's headers"))
    recipe = recipe.changed(output=str(output or recipe.output or default_output(recipe)))
    model = open_model(recipe, access)

    def carry_out(recipe: Recipe, *, only_resumes: bool = False) -> Report:
        planned = _plan(recipe, model, overwrite=overwrite)
        work = planned.require_work()
        for notice in planned.notices:
            on_event(notice)
        on_event(Progress("prepare", 0, 1, "loading libraries and text"))
        from .conversion.convert import Conversion

        return Conversion(planned.messages, access, on_event, started, overwrite, only_resumes, save_recipe).run(work)

    # A job that stopped before an upgrade resumes with the defaults that it began under.
    if (version := version_of_unfinished_work(absolute(str(recipe.output)))) and version < recipe.version:
        with suppress(Refused):
            return carry_out(recipe.changed(version=version), only_resumes=True)
    return carry_out(recipe)


@dataclass(frozen=True)
class ExistingOutput:
    """An earlier output where a recipe would write its own."""

    report: Report
    differences: list[str]  # the settings, inputs and files in which it is out of date


def existing_output(recipe: Recipe, *, access: HubAccess = DEFAULT_ACCESS) -> ExistingOutput | None:
    """The output that is in the recipe's place, if any. It raises `Failed` if that is up to date and above `max_kl`.

    A recipe that names no output folder finds only one that is up to date, among the folders of its default name.
    """
    places = [absolute(recipe.output)] if recipe.output else takewhile(Path.exists, default_outputs(recipe))
    folders = [path for path in places if (path / REPORT_FILE).is_file() and not was_just_published(path)]
    if not folders or not (planned := plan(recipe.changed(output=None), access=access)).ok:
        return None
    from .conversion.up_to_date import differences
    from .evaluation.gate import gate

    for folder in folders:
        command = serving_command(planned.runtime, planned.recipe, planned.model, str(folder))
        private = {"model": planned.recipe.model, "output": str(folder), "command": command}
        found = ExistingOutput(Report.load(folder).model_copy(update=private), differences(planned, folder, access))
        if not found.differences and (problem := gate(recipe, found.report.quality)):
            raise Failed(f"{folder} is up to date, and above the limit. {problem.cause}", problem.fix)
        if recipe.output or not found.differences:
            return found
    return None


@dataclass(frozen=True)
class Compared:
    """One row of a comparison. Converting by its plan's recipe gives files of this quality."""

    plan: Plan
    quality: Quality


def compare(
    recipe: Recipe,
    formats: Iterable[str],
    text: str | Path | None = None,
    *,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> list[Compared]:
    """Measures the recipe in each of these formats, in one pass over the weights and without writing any."""
    on_event(Progress("prepare", 0, 1, "reading the model's headers"))
    plans = plans_to_compare(recipe, formats, open_model(recipe, access))
    for notice in notices_of_all(plans):
        on_event(notice)
    on_event(Progress("prepare", 0, 1, "loading libraries and text"))
    from .evaluation.compare import compare_formats

    works = [planned.require_work() for planned in plans]
    return list(map(Compared, plans, compare_formats(works, absolute(text) if text else None, access, on_event)))


def verify(
    folder: str | Path,
    text: str | Path | None = None,
    *,
    source: str | Path | Recipe | None = None,
    device: str | None = None,
    verify_tokens: int | None = None,
    max_kl: float | None = None,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> Report:
    """Measures a checkpoint against its source, and raises `Failed` if it is broken or its KL is above `max_kl`.

    If weightsmith wrote the checkpoint, the result is saved in it. Any other checkpoint needs `source`, which can be a
    recipe that also names the original's revision, variant and tokenizer.
    """
    on_event(Progress("prepare", 0, 1, "loading libraries and text"))
    asked = Recipe.of({"model": str(folder), "device": device, "verify_tokens": verify_tokens, "max_kl": max_kl})
    found, text_path = what_to_verify(folder, source, access), absolute(text) if text else None
    from .evaluation.foreign import is_recorded_source, verify_pair
    from .evaluation.gate import gate
    from .evaluation.recording import record_quality
    from .evaluation.verify import broken, is_broken, verify_folder

    if isinstance(found, Recipe):
        recipe = found.changed(device=device, verify_tokens=asked.verify_tokens or found.verify_tokens)
        planned = resolve(recipe, open_model(recipe, access), is_written=True).require_spec()
        path = absolute(folder)
        command = serving_command(planned.runtime, recipe, planned.model, str(path))
        report = Report.load(path).model_copy(update={"model": recipe.model, "output": str(path), "command": command})
        report, is_its_source = report.with_quality(verify_folder(planned, path, text_path, access, on_event)), True
    else:
        report, is_its_source = verify_pair(found, text_path, asked, access, on_event), is_recorded_source(found)
    assert report.quality
    if is_its_source:
        record_quality(absolute(folder), report.quality, on_event)
    if is_broken(report.quality):
        raise broken(report.quality, "Convert it again, or check that --source is the model that it was made from.")
    if problem := gate(asked.model_copy(update={"format": report.format}), report.quality):
        raise Failed(problem.cause, problem.fix)
    return report


def chat(
    folder: str | Path,
    *,
    source: str | Path | Recipe | None = None,
    device: str | None = None,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> "Conversation":
    """Loads a checkpoint and its source, so that both can answer prompts. The source is found as for `verify`."""
    on_event(Progress("prepare", 0, 1, "loading libraries"))
    found, device = _with_its_source(folder, source, access), _checked_device(device)
    from .evaluation.conversation import open_conversation

    return open_conversation(found, absolute(folder), device, access, on_event)


def evaluate(
    folder: str | Path,
    tasks: str | Iterable[str],
    *,
    include_path: str | Path | None = None,
    limit: int | None = None,
    source: str | Path | Recipe | None = None,
    device: str | None = None,
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> dict[str, TaskScore]:
    """Scores a checkpoint and its source on tasks of lm-evaluation-harness, and returns the scores by task.

    If weightsmith wrote the checkpoint, they are saved in its report and its card.
    """
    names = list(dict.fromkeys(tasks.replace(",", " ").split() if isinstance(tasks, str) else tasks))
    include = absolute(include_path) if include_path else None
    if not find_spec("lm_eval"):
        raise Refused("Scoring tasks needs lm-evaluation-harness.", "Install it with: pip install 'weightsmith[eval]'")
    if not names:
        raise Refused("No task is named.", "Give some with --tasks, such as arc_easy,hellaswag.")
    if limit is not None and limit < 1:
        raise Refused(f"A task cannot be limited to {limit} questions.", "Give --limit 1 or more.")
    if include and not include.is_dir():
        raise Refused(f"{include} is not a folder.", "Give --include-path the folder that holds your task files.")
    on_event(Progress("prepare", 0, 1, "loading libraries and tasks"))
    found, device = _with_its_source(folder, source, access), _checked_device(device)
    from .evaluation.foreign import is_recorded_source
    from .evaluation.recording import record_tasks
    from .evaluation.tasks.harness import score_tasks

    scores = score_tasks(found, absolute(folder), names, include, limit, device, access, on_event)
    if not isinstance(found, Pair) or is_recorded_source(found):
        record_tasks(absolute(folder), scores, on_event)
    return scores


def _with_its_source(folder: str | Path, source: str | Path | Recipe | None, access: HubAccess) -> Pair | OutputSpec:
    if isinstance(found := what_to_verify(folder, source, access), Pair):
        return found
    recipe = found.changed(output=str(absolute(folder)))
    return resolve(recipe, open_model(recipe, access), is_written=True).require_spec()


def _checked_device(name: str | None) -> str | None:
    return Recipe.of({"model": ".", "device": name}).device
