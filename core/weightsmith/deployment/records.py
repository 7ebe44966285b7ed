"""Reads what an output says about itself. Neither its source nor its weights are opened."""

from pathlib import Path

from ..errors import Refused
from ..output_folder import damaged_files
from ..recipe import Recipe
from ..recipe_file import RECIPE_FILE, load_recipe
from ..report import REPORT_FILE, Report
from ..wording import listed


def read_output(folder: Path) -> tuple[Recipe, Report]:
    """The recipe and the report of a finished output, whose files are all there."""
    if not folder.is_dir():
        raise Refused(f"{folder} is not a folder.", "Give the output folder of a conversion.")
    if not all((folder / name).is_file() for name in (RECIPE_FILE, REPORT_FILE)):
        cause = f"{folder} is not an output of weightsmith: it lacks {RECIPE_FILE} or {REPORT_FILE}."
        raise Refused(cause, "Make one with 'weightsmith convert'.")
    recipe, report = load_recipe(folder), Report.load(folder)
    if damaged := damaged_files(folder, report):
        cause = f"{folder} lacks, or has only a part of, {listed(damaged, 'and', most=3)}."
        raise Refused(cause, "Copy the folder or convert the model again.")
    return recipe, report
