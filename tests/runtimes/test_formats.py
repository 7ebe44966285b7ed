"""Every format that the runtime table offers, in each of its targets, with each option on and off."""

import pytest

from weightsmith.planning.runtimes.support import RUNTIMES

from .check import check
from .process import RUNTIME_NAMES

EXCLUDED = ["layers.0.self_attn.[qkv]_proj", "layers.1.mlp"]
# Each option is on and off at both TP sizes. The whole product would take an hour.
OPTIONS = {
    "plain": {},
    "cache-head-exclude": {"kv_cache": "fp8", "lm_head": "fp8", "exclude": EXCLUDED},
    "cache-tp2": {"kv_cache": "fp8", "tp": 2},
    "head-exclude-tp2": {"lm_head": "fp8", "exclude": EXCLUDED, "tp": 2},
}
OFFERED = [
    (runtime, format, target)
    for runtime in RUNTIME_NAMES
    for format, support in RUNTIMES[runtime].formats.items()
    for target in support.targets
    if target != "gpt-oss"
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("model", ["dense", "experts"])
@pytest.mark.parametrize(("runtime", "format", "target"), OFFERED)
def test_a_format_loads_and_computes_what_the_report_says(runtime, format, target, model, options, loads):
    settings = {key: value for key, value in OPTIONS[options].items() if (key, format) != ("exclude", "full_prec")}
    dtype = "bfloat16" if format == "w4a8_awq" else None
    loads(runtime, model, format=format, target=target, dtype=dtype, **settings)


MIXES = {
    "int4-zero-point": {"format": "int4_awq", "zero_point": True},
    "int8-zero-point": {"format": "int8_wo", "zero_point": True},
    "down_proj-in-int8": {"format": "int4_awq", "layer_format": "re:(mlp|shared_expert).down_proj=int8_wo"},
    "mlp-in-nvfp4": {"format": "fp8", "layer_format": "mlp=nvfp4"},
    "mlp-in-nvfp4-for-modelopt": {"format": "fp8", "layer_format": "mlp=nvfp4", "target": "modelopt"},
    "attention-in-fp8-blocks": {"format": "int4_awq", "layer_format": "self_attn=fp8_block"},
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("model", "tp"), [("dense", 1), ("experts", 2)])
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_zero_points_and_formats_by_pattern_load(runtime, model, tp, mix, loads):
    loads(runtime, model, tp=tp, **MIXES[mix])


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_fp8_blocks_are_split_between_two_gpus(runtime, loads):
    loads(runtime, "experts-mha", may_be_refused=False, format="fp8_block", tp=2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "settings"),
    [("dense", {}), ("experts", {"format": "int4_awq", "kv_cache": "fp8", "lm_head": "fp8", "tp": 2})],
)
def test_the_default_runtime_loads_what_is_converted_without_naming_one(model, settings, loader_of, converted, out):
    loader = loader_of("vllm")
    outcome = check(loader, out, converted(None, model, **settings))
    assert not outcome.faults, str(outcome)


def test_w4a8_of_a_model_that_is_not_in_bfloat16_gets_a_type_that_vllms_kernel_takes(loads):
    loads("vllm", "dense", format="w4a8_awq")
