"""Each declared family in the runtimes that the plan offers it to, and mixes of formats."""

import pytest

from support.checkpoints import plan

from .models import FAMILIES
from .process import RUNTIME_NAMES

# What goes wrong in the runtime itself, whatever the format, by the name of the limit that refuses it.
GAPS = {
    "vllm-gptj": ("vllm", "gptj", {}),
    "sglang-gptj": ("sglang", "gptj", {}),
    "sglang-baichuan-1": ("sglang", "baichuan-7b", {}),
    "sglang-llama4-text": ("sglang", "llama4-text", {"format": "int8_wo", "exclude": ["*feed_forward*"]}),
}


@pytest.mark.parametrize("limit", GAPS)
def test_a_family_that_is_refused_does_fail_in_its_runtime(limit, loads, tmp_path, monkeypatch):
    (tables := tmp_path / "tables.toml").write_text(f"[limits]\n{limit}.lifted = true\n")
    monkeypatch.setenv("WEIGHTSMITH_TABLES", str(tables))
    runtime, model, settings = GAPS[limit]
    with pytest.raises(AssertionError):
        loads(runtime, model, **settings)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_a_family_loads_in_the_default_format(runtime, family, loads):
    loads(runtime, family)


@pytest.mark.parametrize("model", ["dense", "experts", "mixtral", "qwen3-vl"])
@pytest.mark.parametrize(
    ("target", "gpu"), [("compressed-tensors", "H100"), ("compressed-tensors", "B200"), ("modelopt", "B200")]
)
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_a_mix_of_formats_loads(runtime, target, gpu, model, loads, loader_of, source_of):
    loader_of(runtime)
    settings = {"format": "auto", "target": target, "gpu": gpu}
    planned = plan(source_of(model), runtime=runtime, max_size="1GB", **settings)
    if planned.problems:
        pytest.skip(f"the plan refuses it: {planned.problems[0].cause}")
    chosen = {}
    for number, group in enumerate(planned.task.mix.groups):
        rungs = planned.task.mix.rungs(group)
        chosen |= dict.fromkeys(group.names, rungs[(group.layer if group.has_experts else number) % len(rungs)])
    assert len(set(chosen.values())) > 1
    loads(runtime, model, layer_formats=chosen, **settings)


@pytest.mark.parametrize("model", ["qwen3-vl", "mixtral"])
@pytest.mark.parametrize("target", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_an_exclusion_is_found_in_a_model_whose_layers_the_runtime_renames(runtime, target, model, loads):
    mlp = "layers.1.block_sparse_moe.experts" if model == "mixtral" else "layers.1.mlp.down_proj"
    loads(runtime, model, target=target, exclude=["layers.0.self_attn.[qkv]_proj", mlp])


@pytest.mark.parametrize(("model", "experts"), [("granite-moe", "*moe*"), ("llama4-text", "*feed_forward*")])
@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_stacked_experts_that_stay_in_floats_load(runtime, model, experts, loads):
    loads(runtime, model, format="int8_wo", exclude=[experts])


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_two_pipeline_stages_take_every_tensor_between_them(runtime, loads):
    loads(runtime, "dense", pp=2)


@pytest.mark.parametrize("runtime", RUNTIME_NAMES)
def test_the_server_gets_the_load_that_the_plan_was_made_for(runtime, loads):
    answer = loads(runtime, "dense", format="int8_wo", context_length=48, concurrency=3).answer
    assert (answer["context_length"], answer["concurrency"]) == (48, 3)
