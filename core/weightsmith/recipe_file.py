"""Reads and writes recipes as YAML files."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from . import limits
from .errors import Refused
from .files import absolute, damaged, read_text, write_atomically
from .local_inputs import checksum_in, path_of
from .recipe import INPUTS, MAY_BE_NONE, Recipe
from .report import REPORT_FILE

RECIPE_FILE = "weightsmith.yaml"
_ALWAYS_WRITTEN = {"version", "model", "tp", "pp"}
_DEEPEST = 2
_SPELT_FREELY = ((), ("calibration",))  # any other mapping has the user's own words for keys


def recipe_to_yaml(recipe: Recipe) -> str:
    everything = recipe.model_dump(mode="json")
    # Left out, the format of a source that has one is kept.
    written = _ALWAYS_WRITTEN | ({"format"} & recipe.model_fields_set)
    values = {key: value for key, value in everything.items() if key in written or recipe.asked(key)}
    values |= {key: "none" for key in MAY_BE_NONE if key in recipe.model_fields_set and key not in values}
    if "calibration" in values:
        values["calibration"] = recipe.calibration.model_dump(exclude_none=True)
    has_odd_spaces = "\\" in repr(values)  # written as they are, they would not be read back the same
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=not has_odd_spaces, width=1000)


def save_recipe(recipe: Recipe, path: str | Path) -> Path:
    """Writes a recipe file. An earlier recipe at that path is replaced; any other file is refused.

    Paths within the file's folder are written relative to it, so that the folder can move as a whole.
    """
    path = absolute(path)
    _require_replaceable(path)
    recipe = recipe.with_inputs(lambda name: _relative(name, path.parent))
    if recipe.output and recipe.version > 1:
        recipe = recipe.changed(output=_relative(str(absolute(recipe.output)), path.parent))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, recipe_to_yaml(recipe).encode())
    except OSError as error:
        raise Refused(f"Cannot save the recipe as {path}: {error.strerror}.", "Choose another path.") from error
    return path


def _relative(name: str, folder: Path) -> str:
    return f"./{Path(name).relative_to(folder)}" if folder in Path(name).parents else name


def _require_replaceable(path: Path) -> None:
    fix = "Give the recipe another file name."
    if _is_in_an_output(path):
        raise Refused(f"{path} is the record of a finished conversion.", fix)
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    try:
        # A training config may hold nothing but `model:`, which is also a recipe. Saved recipes say their version.
        is_recipe = path.is_file() and read_recipe(path).model_fields_set > {"model"}
    except Refused:
        is_recipe = False
    if not is_recipe:
        raise Refused(f"{path} exists and is not a recipe, so it is not overwritten.", fix)


def _is_in_an_output(path: Path) -> bool:
    return path.name == RECIPE_FILE and path.with_name(REPORT_FILE).is_file()


def load_recipe(path: str | Path) -> Recipe:
    """Reads a recipe file, or the recipe in an output folder, whose `output` then becomes that folder."""
    path = absolute(path)
    if path.is_dir():
        path /= RECIPE_FILE
    recipe = read_recipe(path)
    if aliased := {key: checksum for key in INPUTS if (checksum := checksum_in(getattr(recipe, key)))}:
        recipe = recipe.changed(checksums=recipe.checksums | aliased)
    if _is_in_an_output(path):
        recipe = recipe.changed(output=str(path.parent))
    elif recipe.output and recipe.version > 1:  # in version 1 it is relative to the current folder
        recipe = recipe.changed(output=str(absolute(path.parent / os.path.expanduser(recipe.output))))  # noqa: PTH111
    return recipe.with_inputs(lambda name: _beside(path_of(name), path.parent))


def read_recipe(path: Path) -> Recipe:
    """Reads a recipe file as it stands, without resolving its paths."""
    fix = "Write one 'key: value' a line, indented with spaces; put a value with : * or # in single quotes."
    try:
        root = yaml.compose(_respaced(read_text(path, limits.RECIPE_BYTES)), Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}, line {mark.line + 1}" if mark else str(path)
        cause = f"{place}: not valid YAML ({getattr(error, 'problem', 'unreadable characters')})."
        raise damaged(path, cause, fix) from error
    except (ValueError, OverflowError) as error:
        raise Refused(f"{path}: not valid YAML (a \\U that is no character).", fix) from error
    except RecursionError:
        raise Refused(f"{path} is nested too deeply.", "Give its keys plain values.") from None
    if not isinstance(root, yaml.MappingNode):
        raise damaged(path, f"{path} is not a recipe.", "A recipe has 'key: value' lines, starting with 'model:'.")
    reader = _Reader(path)
    return Recipe.of(reader.plain(root, ()), reader.places)


def _respaced(text: str) -> str:
    """Replaces tabs and non-breaking spaces, which editors and web pages bring in and YAML does not take as spaces."""
    return re.sub(r"(?m)^[ \t\xa0]+|(?<=[:-])[\t\xa0]", lambda found: found[0].expandtabs(4).replace("\xa0", " "), text)


class _Reader:
    """Reads YAML, and leaves its scalars as strings for the schema to convert.

    YAML's own rules would make the revision 0123456 a number.
    """

    def __init__(self, path: Path) -> None:
        self.places: dict[tuple[str, ...], str] = {(): str(path)}
        self._path, self._room = path, limits.RECIPE_BYTES

    def plain(self, node: yaml.Node, keys: tuple[str, ...]) -> Any:
        self._room -= 1 + len(node.value)
        if self._room < 0:
            raise Refused(f"{self._path} grows too large once its aliases are written out.", "Use fewer of them.")
        if isinstance(node, yaml.ScalarNode):
            is_quoted = node.style in ("'", '"')
            return None if node.tag.endswith(":null") else node.value if is_quoted else node.value.strip()
        if len(keys) >= _DEEPEST:
            raise Refused(f"{self.places[keys[:1]]}: '{keys[0]}' is nested too deeply.", "Give it plain values.")
        if isinstance(node, yaml.SequenceNode):
            return [self.plain(item, (*keys, "item")) for item in node.value]
        values = {}
        for key_node, value_node in node.value:
            place = f"{self._path}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise Refused(f"{place}: a key is not a word.", "Write one 'key: value' a line.")
            key = self.plain(key_node, keys) or key_node.value
            key = key.strip().lower().replace("-", "_").replace(" ", "_") if keys in _SPELT_FREELY else key
            if key in values:
                raise Refused(f"{place}: '{key}' is given twice.", "Keep one of them.")
            self.places[*keys, key] = place
            values[key] = self.plain(value_node, (*keys, key))
        return {key: value for key, value in values.items() if value is not None}


def _beside(name: str, folder: Path) -> str:
    """Resolves an input's relative path, looking beside the recipe first."""
    if not os.path.exists(path := folder / name):  # noqa: PTH110 (it never raises)
        return name
    # A file keeps its own name: those of a Hub cache are links to blobs, whose names say nothing.
    return str(absolute(path) if path.is_dir() else absolute(path.parent) / path.name)
