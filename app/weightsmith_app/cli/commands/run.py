"""The command `weightsmith run`."""

from __future__ import annotations

from typing import Any, NamedTuple

import click

import weightsmith
from weightsmith import HubAccess, Notice, Recipe, Refused, WeightsmithError
from weightsmith.frontend import REPORT_FILE, Ended, absolute
from weightsmith.wording import listed

from ... import options
from ..launch import convert_here, start
from ..output import print_ending, print_error, print_json, print_notice, print_rows, print_text

_INTERRUPTED = 130


class _Outcome(NamedTuple):
    state: str
    ended: Ended


@click.command()
@click.argument("recipes", metavar="RECIPE...", nargs=-1, required=True)
@options.destination
@click.option("--update", is_flag=True, help="Replace an earlier output only if it is out of date.")
@options.moved_inputs
@options.device
@options.limit_on_loss
@options.detach
@options.hub
@options.reporting
def run(recipes: tuple[str, ...], as_json: bool, overwrite: bool, update: bool, detach: bool, **given: Any) -> int:
    """Convert as recipe files say. An output that is up to date is kept."""
    access = options.take_access(given)
    if len(recipes) > 1 and (detach or given["output"]):
        raise Refused("-o and --detach are for one recipe.", "Run the recipes one by one, or give each an 'output'.")
    if len(recipes) == 1:
        recipe, kept = _to_do(recipes[0], given, access, overwrite, update)
        if kept:
            return print_ending(kept, as_json=as_json)
        return start(recipe, access, overwrite=overwrite or update, detach=detach, as_json=as_json)

    outcomes = [_Outcome("not run", Ended("cancelled", _INTERRUPTED))] * len(recipes)
    for index, path in enumerate(recipes):
        print_notice(Notice(f"Recipe {index + 1} of {len(recipes)}: {path}"))
        try:
            recipe, kept = _to_do(path, given, access, overwrite, update)
            if kept:
                outcomes[index] = _Outcome("up to date", kept)
            else:
                outcomes[index] = _outcome_of(convert_here(recipe, access, overwrite=overwrite or update))
        except WeightsmithError as error:
            outcomes[index] = _outcome_of(Ended("failed", 2 if isinstance(error, Refused) else 1, str(error)))
        if (ended := outcomes[index].ended).exit_code:
            print_error(ended.message)
        if ended.exit_code == _INTERRUPTED:
            break
    _print_summary(recipes, outcomes, as_json=as_json)
    codes = {outcome.ended.exit_code for outcome in outcomes}
    return next((code for code in (_INTERRUPTED, 1, 2) if code in codes), 0)


def _recipe_in(path: str, given: dict[str, Any], *, replaces: bool) -> tuple[Recipe, bool]:
    """The file's recipe with the options applied, and whether it is an output's own that is to make a new folder."""
    saved, changes = weightsmith.load_recipe(path), {key: value for key, value in given.items() if value}
    if data := changes.pop("calib", None):
        changes["calibration"] = saved.calibration.model_dump() | {"data": data}
    is_its_own = saved.output and absolute(saved.output) in (absolute(path), absolute(path).parent)
    is_its_own = is_its_own and (absolute(str(saved.output)) / REPORT_FILE).exists()
    repeats = bool(is_its_own) and not replaces and "output" not in changes
    return saved.changed(**changes, **({"output": None} if repeats else {})), repeats


def _to_do(
    path: str, given: dict[str, Any], access: HubAccess, overwrite: bool, update: bool
) -> tuple[Recipe, Ended | None]:
    """The file's recipe, and its outcome already if its output is up to date."""
    recipe, repeats = _recipe_in(path, given, replaces=overwrite or update)
    found = None if repeats or overwrite else weightsmith.existing_output(recipe, access=access)
    if found and not found.differences:
        print_notice(Notice(f"{found.report.output} is up to date."))
        return recipe, Ended("done", 0, report=found.report.model_dump())
    if found and not update:
        cause = (
            f"The output {found.report.output} already exists, and differs in {listed(found.differences, 'and', 5)}."
        )
        raise Refused(cause, "Add --update or --overwrite to replace it, or choose another folder with -o.")
    return recipe, None


def _outcome_of(ended: Ended) -> _Outcome:
    return _Outcome("refused" if ended.exit_code == 2 else ended.state, ended)


def _print_summary(paths: tuple[str, ...], outcomes: list[_Outcome], *, as_json: bool) -> None:
    runs = [
        {"recipe": path, "state": state, "exit_code": ended.exit_code, "message": ended.message, "report": ended.report}
        for path, (state, ended) in zip(paths, outcomes, strict=True)
    ]
    if as_json:
        print_json({"runs": runs})
        return
    print_rows(
        [(path, f"{state:11}  {_detail(ended)}".rstrip()) for path, (state, ended) in zip(paths, outcomes, strict=True)]
    )
    print_text(f"\n{sum(not run['exit_code'] for run in runs)} of {len(runs)} recipes have their output.")


def _detail(ended: Ended) -> str:
    if not ended.report:
        return ended.message.partition("\n")[0]
    report = weightsmith.Report.model_validate(ended.report)
    return report.output + (f", KL {report.quality.kl_text}" if report.quality else "")
