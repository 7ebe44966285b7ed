import re

import pytest
import yaml

from doc_tables import DOCS, refreshed
from weightsmith import Calibration, Recipe
from weightsmith_app.cli.commands import cli


@pytest.mark.parametrize("page", ["models.md", "formats.md"])
def test_the_generated_tables_are_current(page):
    text = (DOCS / page).read_text()
    assert "<!-- table:" in text
    assert refreshed(text) == text, "run `make docs`"


def test_every_option_and_recipe_key_is_documented():
    flags = {max(option.opts, key=len) for command in cli.commands.values() for option in command.params}
    documented = set(re.findall(r"--[\w-]+", (DOCS / "commands.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--")} <= documented
    recipes = (DOCS / "recipes.md").read_text()
    assert {*Recipe.model_fields, *Calibration.model_fields} <= set(re.findall(r"\w+", recipes))
    assert Recipe.of(yaml.safe_load(re.search(r"```yaml\n(.*?)```", recipes, re.S)[1])).tp == 2
