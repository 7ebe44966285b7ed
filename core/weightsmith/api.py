"""The Python API. torch is imported only by the calls that touch weights."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import Refused
from .events import Listener, Progress, ignore
from .files import absolute
from .planning.capacity import torchrun_place
from .planning.compared_formats import notices_of_all, plans_to_compare
from .planning.output.folder import default_output
from .planning.output.unfinished import version_of_unfinished_work
from .planning.pairing import Pair, what_to_verify
from .planning.plan import OutputSpec, Plan
from .planning.resolve import make_plan, resolve
from .planning.runtimes.serving import serving_command
from .recipe import Recipe
from .report import Quality, Report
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
    return make_plan(recipe, open_model(recipe, access), overwrite=overwrite)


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
        planned = make_plan(recipe, model, overwrite=overwrite)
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
    access: HubAccess = DEFAULT_ACCESS,
    on_event: Listener = ignore,
) -> Report:
    """Measures a checkpoint against its source, and raises `Failed` if it is broken.

    If weightsmith wrote the checkpoint, the result is saved in it. Any other checkpoint needs `source`, which can be a
    recipe that also names the original's revision, variant and tokenizer.
    """
    on_event(Progress("prepare", 0, 1, "loading libraries and text"))
    found, text_path = what_to_verify(folder, source, access), absolute(text) if text else None
    from .evaluation.foreign import is_recorded_source, verify_pair
    from .evaluation.recording import record_quality
    from .evaluation.verify import broken, is_broken, verify_folder

    if isinstance(found, Recipe):
        recipe = found.changed(device=device)
        planned = resolve(recipe, open_model(recipe, access), is_written=True).require_spec()
        path = absolute(folder)
        command = serving_command(planned.runtime, recipe, planned.model, str(path))
        report = Report.load(path).model_copy(update={"model": recipe.model, "output": str(path), "command": command})
        report, is_its_source = report.with_quality(verify_folder(planned, path, text_path, access, on_event)), True
    else:
        report, is_its_source = verify_pair(found, text_path, device, access, on_event), is_recorded_source(found)
    assert report.quality
    if is_its_source:
        record_quality(absolute(folder), report.quality, on_event)
    if is_broken(report.quality):
        raise broken(report.quality, "Convert it again, or check that --source is the model that it was made from.")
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


def _with_its_source(folder: str | Path, source: str | Path | Recipe | None, access: HubAccess) -> Pair | OutputSpec:
    if isinstance(found := what_to_verify(folder, source, access), Pair):
        return found
    recipe = found.changed(output=str(absolute(folder)))
    return resolve(recipe, open_model(recipe, access), is_written=True).require_spec()


def _checked_device(name: str | None) -> str | None:
    return Recipe.of({"model": ".", "device": name}).device
