"""The patterns of --exclude and --layer-format, and the names that formats go by."""

import pytest

import weightsmith
from support.checkpoints import plan
from support.families import EXPERTS, LLAMA
from support.models import edit_config, save_config
from weightsmith import Recipe, Refused
from weightsmith.planning.patterns import picked_linears

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


@pytest.fixture
def dense(tmp_path):
    return save_config(tmp_path / "dense", LLAMA | {"model_type": "llama", "num_hidden_layers": 12})


@pytest.fixture
def experts(tmp_path):
    sizes = {"model_type": "qwen3_moe", "moe_intermediate_size": 128, "head_dim": 32}
    return save_config(tmp_path / "experts", EXPERTS | sizes)


def linears(layers, names):
    return {f"model.layers.{layer}.{name}" for layer in layers for name in names}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("down_proj", linears(range(12), MLP[2:])),
        ("model.layers.1.mlp.down_proj", linears([1], MLP[2:])),
        ("layers.1", linears([1], ATTENTION + MLP)),  # and not layers 10 and 11
        ("*.down_proj", linears(range(12), MLP[2:])),
        ("layers.1?.self_attn", linears([10, 11], ATTENTION)),
        ("re:.*down_proj$", linears(range(12), MLP[2:])),
        (r"re:layers\.(0|11)\.mlp", linears([0, 11], MLP)),
        ("0-2", linears(range(3), ATTENTION + MLP)),
        ("layers.9-10.mlp", linears([9, 10], MLP)),
    ],
)
def test_a_pattern_picks_the_same_linears_in_both_options(pattern, expected, dense):
    excluding, mixing = (plan(dense, exclude=pattern), plan(dense, format="int4_wo", layer_format=f"{pattern}=int8_wo"))
    assert excluding.ok
    assert picked_linears(excluding.recipe, excluding.model.architecture).excluded == expected
    assert picked_linears(mixing.recipe, mixing.model.architecture).formats == dict.fromkeys(expected, "int8_wo")


def test_a_range_counts_layers_and_not_experts(experts):
    planned = plan(experts, exclude="1-3")
    assert {path.split(".")[2] for path in picked_linears(planned.recipe, planned.model.architecture).excluded} == {"1"}


def test_a_later_rule_wins_and_an_exclusion_wins_over_all(dense):
    rules = ["mlp=int8_wo", "layers.0=int4_wo", "layers.1.mlp=none"]
    planned = plan(dense, format="int4_wo", layer_format=rules, exclude="layers.2-11")
    picked = picked_linears(planned.recipe, planned.model.architecture)
    assert (picked.formats, picked.excluded) == ({}, linears([1], MLP) | linears(range(2, 12), ATTENTION + MLP))


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("dwn_proj", "matches no linear. They have names like model.layers."),
        ("proj", "matches no linear"),
        ("12-20", "matches no linear"),
        ("3-1", "matches no linear"),
        ("re:(mlp", "no valid regular expression"),
        ("q_proj", "which the runtimes fuse. Pick them together, as 're:(q_proj|k_proj|v_proj)$' does."),
        ("layers.3.mlp.up_proj", "would part model.layers.3.mlp.up_proj from model.layers.3.mlp.gate_proj"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused_by_both_options(pattern, words, dense):
    for option, settings in (
        ("--exclude", {"exclude": pattern}),
        ("--layer-format", {"layer_format": f"{pattern}=fp8"}),
    ):
        (problem,) = plan(dense, format="int8_wo", **settings).problems
        assert str(problem).startswith(f"{option} '{pattern}")
        assert words in str(problem)


def test_the_experts_of_a_layer_are_picked_together(experts):
    assert "as 'experts' does" in str(plan(experts, format="int4_wo", layer_format="down_proj=int8_wo").problems)
    assert plan(experts, format="fp8", layer_format="experts=nvfp4").ok


def test_a_recipe_of_version_1_still_widens_an_exclusion(dense):
    planned = plan(dense, version=1, exclude="layers.0.self_attn.q_proj")
    assert picked_linears(planned.recipe, planned.model.architecture).excluded == linears([0], ATTENTION[:3])
    assert any("Also left unquantized" in warning for warning in planned.warnings)


@pytest.mark.parametrize(
    ("spelling", "format", "zero_point"),
    [
        ("W4A16", "int4_awq", False),
        ("W4A16_ASYM", "int4_awq", True),
        ("W8A16", "int8_wo", False),
        ("W8A8", "int8_sq", False),
        ("FP8_BLOCK", "fp8_block", False),
        ("FP8_DYNAMIC", "fp8_dynamic", False),
        ("NVFP4A16", "nvfp4_wo", False),
    ],
)
def test_a_scheme_of_llm_compressor_gives_the_numbers_that_it_gives_there(spelling, format, zero_point, dense):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    planned = plan(edit_config(dense, hidden_size=256, intermediate_size=256), format=spelling)
    assert (planned.recipe.format, planned.recipe.zero_point) == (format, zero_point)
    group = planned.layout.documents["config.json"]["quantization_config"]["config_groups"]["group_0"]
    ours, theirs = QuantizationScheme(**group), preset_name_to_scheme(spelling, ["Linear"])
    for part in ("weights", "input_activations"):
        keys = ("num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "dynamic")
        found, expected = ([getattr(getattr(one, part), key, None) for key in keys] for one in (ours, theirs))
        assert found == expected or (spelling, found[3:5]) == ("W8A16", ["channel", None])  # theirs now has groups


@pytest.mark.parametrize(
    "text",
    [
        "layer_format:\n  - down_proj=W8A16\n  - re:layers\\.(?=0)=fp8\n",
        "layer_format:\n  down_proj: int8-wo\n  re:layers\\.(?=0): FP8\n",
    ],
)
def test_a_recipe_lists_the_rules_or_maps_them_and_is_saved_with_them(text, tmp_path):
    (file := tmp_path / "recipe.yaml").write_text(f"version: 2\nmodel: org/model\n{text}")
    recipe = weightsmith.load_recipe(file)
    assert recipe.format_rules == [("down_proj", "int8_wo"), (r"re:layers\.(?=0)", "fp8")]
    weightsmith.save_recipe(recipe, file)
    assert weightsmith.load_recipe(file).layer_format == recipe.layer_format


@pytest.mark.parametrize(
    ("rule", "words"),
    [("down_proj", "PATTERN=FORMAT"), ("mlp=fp9", "Did you mean fp8?"), ("mlp=W4A16_ASYM", "add --zero-point")],
)
def test_a_rule_that_cannot_be_read_is_refused(rule, words):
    with pytest.raises(Refused) as refusal:
        Recipe.of({"model": "org/model", "layer_format": [rule]})
    assert words in str(refusal.value)
