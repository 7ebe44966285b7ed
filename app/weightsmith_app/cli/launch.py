"""Starts a conversion from the command line, in this process or as a detached job."""

import sys

import weightsmith
from weightsmith import HubAccess, Notice, Recipe, Refused, jobs
from weightsmith.frontend import Ended, absolute
from weightsmith.wording import printable

from .output import print_ending, print_json, print_notice, progress_display


def save(recipe: Recipe, path: str) -> None:
    print_notice(Notice(f"Saved the recipe as {weightsmith.save_recipe(recipe, path)}."))


def start(
    recipe: Recipe, access: HubAccess, *, overwrite: bool, detach: bool, as_json: bool, save_recipe: str | None = None
) -> int:
    """Run a recipe as `convert` does, and return the exit code."""
    save_recipe = save_recipe and str(absolute(save_recipe))
    if detach or save_recipe:
        planned = weightsmith.plan(recipe, overwrite=overwrite, access=access)
        planned.require_work()
    if save_recipe:
        if absolute(save_recipe).is_relative_to(planned.output):
            raise Refused(f"{save_recipe} is inside the output, which gets its own recipe.", "Save it somewhere else.")
        save(planned.recipe, save_recipe)
    if detach:
        for notice in planned.notices:
            print_notice(notice)
        job = jobs.start_detached(recipe, overwrite=overwrite, access=access, save_recipe=save_recipe)
        if as_json:
            print_json(job.as_json())
        else:
            print(f"Started job {job.id}. Follow it with: weightsmith attach {job.id}")
        return 0
    return print_ending(convert_here(recipe, access, overwrite=overwrite, save_recipe=save_recipe), as_json=as_json)


def convert_here(recipe: Recipe, access: HubAccess, *, overwrite: bool, save_recipe: str | None = None) -> Ended:
    """Run a recipe in this process, showing its progress."""
    with progress_display() as show:
        job, ended = jobs.run_here(recipe, overwrite=overwrite, access=access, on_event=show, save_recipe=save_recipe)
    if ended.state == "failed" and "--traceback" in sys.argv:
        print(printable(job.log_path.read_text(errors="replace")), file=sys.stderr)
    return ended
