"""The command `weightsmith plan`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import click

import weightsmith
from weightsmith import HubAccess, Notice, Recipe, Refused, frontend
from weightsmith.frontend import absolute
from weightsmith.wording import size

from ... import options
from ...summaries import labelled, machine_rows, plan_rows, serving_rows
from ..launch import save
from ..output import (
    print_error,
    print_json,
    print_notice,
    print_rows,
)
from ..session import is_recipe_file

_NO_ESTIMATES = {"serving": None, "converting": None}


@click.command()
@click.argument("model", metavar="MODEL | RECIPE")
@options.destination
@options.recipe
@options.hub
@options.reporting
def plan(as_json: bool, overwrite: bool, save_recipe: str | None, **given: Any) -> int:
    """Check a conversion and show what it would write."""
    access = options.take_access(given)
    try:
        asked = _asked(given)
        planned = weightsmith.plan(asked, overwrite=overwrite, access=access)
        found = (
            None
            if overwrite or planned.ok or not is_recipe_file(given["model"])
            else weightsmith.existing_output(asked, access=access)
        )
        if found and not found.differences:
            print_notice(Notice(f"{found.report.output} is up to date, so 'run' would keep it."))
            elsewhere = weightsmith.plan(asked.changed(output=None), access=access)
            planned = replace(planned, messages=elsewhere.messages)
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


def _asked(given: dict[str, Any]) -> Recipe:
    """The recipe of the options, or that of a file with the options applied to it."""
    typed = options.recipe_from(given)
    if not is_recipe_file(typed.model):
        return typed
    saved = weightsmith.load_recipe(typed.model)
    changes = typed.model_dump(include={key for key, value in given.items() if value} - {"model"})
    calibration = saved.calibration.model_dump(exclude_unset=True) | typed.calibration.model_dump(exclude_unset=True)
    is_its_own = saved.output and absolute(typed.model) == absolute(saved.output) / frontend.RECIPE_FILE
    changes = ({"output": None} if is_its_own else {}) | changes
    return saved.changed(**changes, calibration=calibration, verify=saved.verify and typed.verify)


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
