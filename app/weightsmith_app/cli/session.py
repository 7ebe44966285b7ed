"""Runs the wizard, and then prints its outcome so that this stays in the terminal's scrollback."""

from __future__ import annotations

import os
import shlex
import sys

import weightsmith
from weightsmith import HubAccess, Refused, jobs
from weightsmith.frontend import absolute, is_checkpoint_file


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def is_plainly_for_the_wizard(words: list[str]) -> bool:
    """Tell whether the arguments are empty, or one path or Hub id. Those skip click, to start sooner."""
    return not words or (len(words) == 1 and "/" in words[0] and not words[0].startswith("-"))


def open_wizard(subject: str | None = None, access: HubAccess | None = None) -> int:
    if not has_terminal():
        fix = "Without one, use 'weightsmith convert MODEL -o DIR' or 'weightsmith run RECIPE'."
        raise Refused("The wizard needs a terminal.", fix)
    opened = weightsmith.load_recipe(subject) if subject and is_recipe_file(subject) else subject or None
    return run_wizard(opened, access or HubAccess())


def is_recipe_file(name: str) -> bool:
    """Tell whether an argument that may be a model or a recipe is the latter."""
    path = absolute(name)
    return (path.is_file() or path.suffix.lower() in (".yaml", ".yml")) and not is_checkpoint_file(path)


def run_wizard(subject: weightsmith.Recipe | str | jobs.Job | None, access: HubAccess) -> int:
    from ..wizard.app import Wizard

    app = Wizard(subject, access)
    app.run()
    from .output import print_outcome, print_text  # only now, so as not to delay the first frame

    if app.saved:
        print_text(f"Saved the recipe. Run it with:\n  weightsmith run {shlex.quote(str(app.saved))}")
    ended = app.job.ending if app.job else None
    if app.job and not ended:
        print(f"Job {app.job.id} goes on. Follow it with: weightsmith attach {app.job.id}")
    if app.crash:
        raise app.crash
    return print_outcome(app.job, ended) if app.job and ended else app.return_code or 0
