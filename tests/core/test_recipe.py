import tempfile
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightsmith import Calibration, Recipe, Refused, load_recipe, save_recipe
from weightsmith.files import absolute

CLEAN = "version: 1\nmodel: owner/name\nformat: int4_awq\ntp: 2\ncalibration:\n  samples: 8\n"


def load(tmp_path, content):
    (tmp_path / "r.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_recipe(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("format: int4_awq", "Format: INT4-AWQ  # as typed").replace("samples", "SAMPLES"),
        CLEAN.replace("2", "'2'") + "kv_cache: none\nruntime:\n",
    ],
)
def test_a_recipe_as_people_save_it_equals_the_clean_one(content, tmp_path):
    expected = Recipe(version=1, model="owner/name", format="int4_awq", tp=2, calibration={"samples": 8})
    assert load(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("format", "fromat"), "line 3: unknown key 'fromat'. Did you mean 'format'?"),
        (
            CLEAN.replace("samples", "sampels"),
            "line 6: unknown key 'calibration.sampels'. Did you mean 'calibration.samples'",
        ),
        (CLEAN + "seed: 1\n", "line 7: unknown key 'seed'. Did you mean 'calibration.seed'"),
        (CLEAN.replace("int4_awq", "int4_awk"), "line 3: format cannot be 'int4_awk'. Did you mean int4_awq?"),
        (CLEAN.replace("tp: 2", "tp: 0"), "line 4: tp cannot be '0'"),
        (CLEAN + "tp: 4\n", "line 7: 'tp' is given twice"),
        (CLEAN.replace("version: 1", "version: 99"), "upgrade it"),
        ("format: fp8\n", "'model' is missing"),
        ("model: [unclosed\n", "not valid YAML"),
        ("just words\n", "is not a recipe"),
        ("model: a\ncalibration: &loop\n  data: *loop\n", "nested too deeply"),
        ("model: " + "[ a: " * 500, "nested too deeply"),
        (f"model: &a {'x' * 2000}\nexclude: [{'*a, ' * 600}]\n", "once its aliases are written out"),
        (CLEAN + "#" * 2**20, "larger than 1.0 MiB"),
        (CLEAN + "exclude: *.mlp.*\n", "in single quotes"),
        (CLEAN + "? [a]\n: b\n", "line 7: a key is not a word"),
        ("model: !!python/object/apply:os.mkdir [made]\n", "model cannot be ['made']"),
        ('model: "\\UFFFFFFFF"\n', "not valid YAML"),
        ("", "is empty"),
        (b"model: caf\xe9\n", "Save it as UTF-8"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_mistake_gets_its_line_and_its_fix(content, message, tmp_path):
    with pytest.raises(Refused) as refusal:
        load(tmp_path, content)
    assert message in str(refusal.value)


def test_yaml_does_not_reinterpret_names(tmp_path):
    recipe = load(tmp_path, "model: off\nrevision: 0123456\ngpu: 8.90\n")
    assert (recipe.model, recipe.revision, recipe.gpu) == ("off", "0123456", "8.90")


def test_relative_inputs_are_found_beside_the_recipe(tmp_path):
    (tmp_path / "job/weights").mkdir(parents=True)
    assert load(tmp_path / "job", "model: weights\n").model == str(tmp_path / "job/weights")


awkward = st.sampled_from(
    ["null", "~", "no", "1e3", "a: b", "# c", " x ", "x\xa0", "a\x85b", "two\nlines", "A-b", "<<"]
)
names = awkward | st.text(min_size=1, max_size=12).filter(lambda name: name[0] not in "./")  # no path that exists


def values_of(kind):
    """By the schema's own types, so that a new key is covered too."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return st.one_of(*map(values_of, arguments))
    if origin in (Annotated, tuple):
        return values_of(arguments[0]) if origin is Annotated else st.lists(values_of(arguments[0]), max_size=3)
    if origin is dict:
        return st.dictionaries(*map(values_of, arguments), max_size=3)
    if kind in (Recipe, Calibration):
        fields = {name: values_of(field.annotation) for name, field in kind.model_fields.items()}
        return st.fixed_dictionaries({}, optional=fields)
    plain = {str: names, int: st.integers(1, 2**40), float: st.floats(0, 1), bool: st.booleans(), NoneType: st.none()}
    return st.sampled_from(arguments) if origin is Literal else plain.get(kind, st.nothing())


@given(values_of(Recipe))
def test_any_recipe_survives_saving_and_loading(values):
    recipe = Recipe(model="owner/name")
    for key, value in values.items():
        with suppress(Refused):  # its type allows more than the schema does
            absolute(value if key == "output" and value else ".")  # not every text can be a path
            recipe = recipe.changed(**{key: value})
    with tempfile.TemporaryDirectory() as scratch:
        loaded = load_recipe(save_recipe(recipe, Path(scratch, "r.yaml")))
    # The output is the same folder, though its path may now be absolute.
    assert loaded.changed(output=recipe.output) == recipe
    assert absolute(loaded.output or ".") == absolute(recipe.output or ".")
