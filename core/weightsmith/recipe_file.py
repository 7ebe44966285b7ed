"""Recipes as YAML files."""

from pathlib import Path
from typing import Any

import yaml

from .errors import Refused
from .files import absolute, read_text, write_atomically
from .recipe import Recipe

RECIPE_FILE = "weightsmith.yaml"
_ALWAYS_WRITTEN = {"version", "model", "format", "tp", "pp"}
_DEEPEST = 2


def recipe_to_yaml(recipe: Recipe) -> str:
    everything = recipe.model_dump(mode="json")
    values = {key: value for key, value in everything.items() if key in _ALWAYS_WRITTEN or recipe.asked(key)}
    if "calibration" in values:
        values["calibration"] = recipe.calibration.model_dump(exclude_none=True)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=1000)


def save_recipe(recipe: Recipe, path: str | Path) -> Path:
    path = absolute(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, recipe_to_yaml(recipe).encode())
    except OSError as error:
        raise Refused(f"Cannot save the recipe as {path}: {error.strerror}.", "Choose another path.") from error
    return path


def load_recipe(path: str | Path) -> Recipe:
    """Read a recipe file, or the one in an output folder."""
    path = absolute(path)
    if path.is_dir():
        path /= RECIPE_FILE
    try:
        root = yaml.compose(read_text(path), Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = f"{place}: not valid YAML ({getattr(error, 'problem', 'unreadable characters')})."
        raise Refused(cause, "Write one 'key: value' a line, indented with spaces.") from error
    if not isinstance(root, yaml.MappingNode):
        raise Refused(f"{path} is not a recipe.", "A recipe has 'key: value' lines, starting with 'model:'.")
    places: dict[tuple[str, ...], str] = {(): str(path)}
    recipe = Recipe.of(_plain(root, (), places), places)
    return _anchored(recipe, path.parent)


def _plain(node: yaml.Node, keys: tuple[str, ...], places: dict[tuple[str, ...], str]) -> Any:
    """Scalars stay strings for the schema to convert: YAML's own rules would make the revision 0123456 a number."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value.strip()
    if len(keys) >= _DEEPEST:
        raise Refused(f"{places[keys[:1]]}: '{keys[0]}' is nested too deeply.", "Give it plain values.")
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*keys, "item"), places) for item in node.value]
    values = {}
    for key_node, value_node in node.value:
        key = str(key_node.value).strip().lower().replace("-", "_")
        place = f"{places[()]}, line {key_node.start_mark.line + 1}"
        if key in values:
            raise Refused(f"{place}: '{key}' is given twice.", "Keep one of them.")
        places[*keys, key] = place
        values[key] = _plain(value_node, (*keys, key), places)
    return {key: value for key, value in values.items() if value is not None}


def _anchored(recipe: Recipe, folder: Path) -> Recipe:
    """An input named by a relative path is looked for beside the recipe first."""

    def beside(name: str | None) -> str | None:
        return str(absolute(folder / name)) if name and name != "builtin" and (folder / name).exists() else name

    calibration = recipe.calibration.model_dump() | {"data": beside(recipe.calibration.data)}
    return recipe.changed(model=beside(recipe.model), tokenizer=beside(recipe.tokenizer), calibration=calibration)
