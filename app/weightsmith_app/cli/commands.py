"""The commands of `weightsmith`. Each returns its exit code, and its docstring is its help."""

from __future__ import annotations

import time
from typing import Any

import click

import weightsmith
from weightsmith import HubAccess, Notice, Recipe, Refused, frontend, jobs
from weightsmith.frontend import REPORT_FILE, Ended, absolute, nearest
from weightsmith.wording import size

from .. import options
from ..command_line import equivalent_command
from ..summaries import labelled, machine_rows, model_rows, plan_rows, serving_rows
from .compat import compat
from .launch import save, start
from .output import (
    print_comparison,
    print_error,
    print_json,
    print_notice,
    print_outcome,
    print_report,
    print_rows,
    print_text,
    progress_display,
)
from .session import has_terminal, open_wizard, run_wizard

_NO_ESTIMATES = {"serving": None, "converting": None}
_scoring_text = click.option("--text", metavar="FILE", help="Score on the start of this text, not the built-in one.")


class _WizardByDefault(click.Group):
    """A group of commands that passes any other first word to the wizard, as a model or a recipe."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] in (*self.commands, "-h", "--help", "--version"):
            return super().parse_args(ctx, args)
        is_name = args and "/" not in args[0] and not absolute(args[0]).exists()
        if is_name and (close := nearest(args[0], self.commands, cutoff=0.75)):
            raise Refused(f"There is no command '{args[0]}'.", f"Did you mean '{close}'?")
        return super().parse_args(ctx, ["wizard", *args])


@click.group(cls=_WizardByDefault, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="weightsmith")
def cli() -> None:
    """Turn a language model into a checkpoint ready to serve on NVIDIA GPUs.

    Without a command, opens the wizard: weightsmith [MODEL | RECIPE]
    """


cli.add_command(compat)


@cli.command()
@click.argument("subject", metavar="[MODEL | RECIPE]", required=False)
@options.hub
def wizard(subject: str | None, **given: Any) -> int:
    """Choose step by step, and watch the job. The default."""
    return open_wizard(subject, options.take_access(given))


@cli.command()
@click.argument("model")
@options.revision
@options.variant
@options.hub
@options.reporting
def inspect(model: str, revision: str | None, variant: str | None, as_json: bool, **given: Any) -> int:
    """Show what a model is, without downloading its weights."""
    found = weightsmith.inspect(model, revision=revision, variant=variant, access=options.take_access(given))
    if as_json:
        print_json(found.as_json())
    else:
        print_rows(model_rows(found))
    for problem in found.problems:
        print_notice(Notice(problem, warning=True))
    return 0


@cli.command()
@click.argument("model")
@options.destination
@options.recipe
@options.hub
@options.reporting
def plan(as_json: bool, overwrite: bool, save_recipe: str | None, **given: Any) -> int:
    """Check a conversion and show what it would write."""
    access = options.take_access(given)
    try:
        asked = options.recipe_from(given)
        planned = weightsmith.plan(asked, overwrite=overwrite, access=access)
    except Refused as error:
        if as_json:
            problems = list(map(str, error.problems))
            print_json({"ok": False, "problems": problems, "warnings": [], "files": {}} | _NO_ESTIMATES)
        raise
    cautions = _print_plan(asked, planned, access, as_json=as_json)
    for notice in (*planned.notices, *(Notice(text, warning=True) for text in cautions)):
        print_notice(notice)
    print_error("\n".join(map(str, planned.problems)))
    if save_recipe and planned.ok:
        save(planned.recipe, save_recipe)
    return 0 if planned.ok else 2


def _print_plan(asked: Recipe, planned: weightsmith.Plan, access: HubAccess, *, as_json: bool) -> list[str]:
    """Print a plan with its estimates and advice, and return the warnings that the advice raises."""

    if not planned.ok:
        if as_json:
            print_json(planned.as_json() | _NO_ESTIMATES)
        return []
    gpu, owned = frontend.served_here(asked.gpu)
    adviser = frontend.Adviser(asked.changed(runtime=planned.recipe.runtime, gpu=gpu), planned.model)
    if problems := adviser.offer().problems:  # this machine's GPU, which the user did not name, cannot serve it
        adviser, owned = frontend.Adviser(adviser.recipe.changed(gpu=None), planned.model), None
    readiness = frontend.check_machine(planned, access)
    if as_json:
        print_json(planned.as_json() | {"serving": adviser.as_json(owned), "converting": readiness.as_json()})
    else:
        files = labelled("Files", [f"{size(count):>9}  {name}" for name, count in planned.files.items()])
        print_rows([*plan_rows(planned), *files, *serving_rows(adviser, owned), *machine_rows(readiness)])
    return [*(f"This machine's GPU could not serve it: {problem.cause}" for problem in problems), *adviser.cautions()]


@cli.command()
@click.argument("model")
@options.destination
@options.recipe
@options.detach
@options.hub
@options.reporting
def convert(as_json: bool, overwrite: bool, detach: bool, save_recipe: str | None, **given: Any) -> int:
    """Convert a model. The same command again resumes.

    weightsmith does GPTQ and AWQ: by default, int4_awq, w4a8_awq and nvfp4 get AWQ-style scaling and then GPTQ, and
    int8_sq gets SmoothQuant and then GPTQ. See --method.
    """
    access, recipe = options.take_access(given), options.recipe_from(given)
    return start(recipe, access, overwrite=overwrite, detach=detach, as_json=as_json, save_recipe=save_recipe)


@cli.command()
@click.argument("recipe")
@options.destination
@options.moved_inputs
@options.device
@options.detach
@options.hub
@options.reporting
def run(
    recipe: str, output: str | None, device: str | None, as_json: bool, overwrite: bool, detach: bool, **given: Any
) -> int:
    """Convert as a recipe file says."""
    access, saved = options.take_access(given), weightsmith.load_recipe(recipe)
    data, moved = given.pop("calib"), {key: path for key, path in given.items() if path}
    if data:
        moved["calibration"] = saved.calibration.model_dump() | {"data": data}
    # An output's own recipe makes the files again in a new folder, unless the user asks to replace that output.
    is_its_own = saved.output and absolute(saved.output) in (absolute(recipe), absolute(recipe).parent)
    is_its_own = is_its_own and (absolute(str(saved.output)) / REPORT_FILE).exists()
    output = output or (None if is_its_own and not overwrite else saved.output)
    changed = saved.changed(output=output, device=device or saved.device, **moved)
    return start(changed, access, overwrite=overwrite, detach=detach, as_json=as_json)


@cli.command()
@click.argument("folder", metavar="DIR")
@_scoring_text
@click.option(
    "--source", metavar="MODEL", help="The model that it was made from. Needed for another tool's checkpoint."
)
@options.revision
@options.variant
@click.option("--tokenizer", metavar="MODEL", help="The source's tokenizer, if it has none of its own.")
@options.device
@options.hub
@options.reporting
def verify(folder: str, text: str | None, source: str | None, device: str | None, as_json: bool, **given: Any) -> int:
    """Measure a checkpoint against its source."""
    access = options.take_access(given)
    if any(given.values()) and not source:
        raise Refused("--revision, --variant and --tokenizer describe the source.", "Add --source.")
    original = Recipe.of({"model": source} | given) if source else None
    with progress_display() as show:
        report = weightsmith.verify(folder, text, source=original, device=device, access=access, on_event=show)
    print_report(report, as_json=as_json)
    return 0


@cli.command()
@click.argument("model")
@click.option("--formats", metavar="A,B,...", required=True, help="The formats to measure, such as fp8,int4_awq.")
@_scoring_text
@options.recipe
@options.hub
@options.reporting
def compare(formats: str, text: str | None, as_json: bool, save_recipe: str | None, **given: Any) -> int:
    """Measure several formats in one pass, writing no weights. --save-recipe saves a recipe for each."""

    if given["format"]:
        raise Refused("compare takes --formats, and no --format.", f"Add {given['format']} to --formats.")
    access, recipe = options.take_access(given), options.recipe_from(given)
    with progress_display() as show:
        found = weightsmith.compare(recipe, formats.replace(",", " ").split(), text, access=access, on_event=show)
    rows = [frontend.Measured.of(row.plan, row.quality) for row in found]
    print_comparison(rows, as_json=as_json)
    if not as_json:
        command = equivalent_command(recipe, access)
        print_text(f"\nTo convert to one of them:\n  {command} --format NAME")
    for row in rows if save_recipe else ():
        path = absolute(save_recipe or "")
        save(row.recipe, str(path.with_name(f"{path.stem}-{row.format}{path.suffix or '.yaml'}")))
    return 0


@cli.command("jobs")
@options.reporting
def list_jobs(as_json: bool) -> int:
    """List running and past jobs."""
    found = [job.as_json() for job in jobs.list_jobs()]
    if as_json:
        print_json({"jobs": found})
        return 0
    for job in found:
        started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["started"]))
        print_text(f"{job['id']}  {job['state']:11}  {started}  {job['output'] or 'compares ' + job['format']}")
    if not found:
        print("No jobs yet.")
    return 0


@cli.command()
@click.argument("job_id", metavar="[ID]", required=False)
@options.reporting
def attach(job_id: str | None, as_json: bool) -> int:
    """Follow a job; by default the newest running one. Ctrl+C leaves it running."""
    job = jobs.find_job(job_id)
    if has_terminal() and not as_json:
        return run_wizard(job, HubAccess())
    with progress_display() as show:
        for event in job.follow():
            show(event)
    assert isinstance(event, Ended)
    return print_outcome(job, event, as_json=as_json)


@cli.command()
@click.argument("job_id", metavar="ID")
@options.reporting
def cancel(job_id: str, as_json: bool) -> int:
    """Stop a job. Its finished layers are kept for a rerun."""
    job = jobs.find_job(job_id)
    job.cancel()
    if as_json:
        print_json(job.as_json())
    else:
        print(f"Job {job.id} is {job.state}.")
    return 0
