"""Each of today's model types in vLLM's loader, and in SGLang's those that need no further stand-ins."""

import pytest

from support.current_models import AUTO_CLASSES, GENERATORS, settings_for

IN_VLLM = [name for name in (*GENERATORS, *AUTO_CLASSES) if name != "mistral4"]


@pytest.mark.parametrize("format", ["fp8_dynamic", "int4_awq"])
@pytest.mark.parametrize("name", IN_VLLM)
def test_vllm_takes_it_whole(name, format, loads):
    answer = loads("vllm", name, may_be_refused=False, **settings_for(name, format)).answer
    assert answer["speculates"] == ("+mtp" in name)


@pytest.mark.quick
def test_vllm_takes_a_hybrid_with_stacked_experts_and_its_mtp_layer(loads):
    assert loads("vllm", "qwen3.5-moe+stacked+mtp", may_be_refused=False, format="int4_awq").answer["speculates"]


def test_vllm_lacks_mistral_4_as_the_plan_says(loads):
    with pytest.raises(AssertionError, match="No model architectures are specified"):
        loads("vllm", "mistral4", may_be_refused=False, format="full_prec")


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next", "qwen3.5", "nemotron-h", "granite4-h", "lfm2"])
def test_vllm_reads_the_scales_of_a_latent_or_a_hybrids_kv_cache(name, loads):
    loads("vllm", name, may_be_refused=False, format="int8_wo", kv_cache="fp8")


@pytest.mark.parametrize("name", ["deepseek-v3+mtp+fp8", "qwen3.5-moe+stacked+mtp", "granite-moe", "llama4", "gemma3n"])
def test_vllm_takes_it_in_modelopts_layout(name, loads):
    loads("vllm", name, may_be_refused=False, target="modelopt", **settings_for(name, "nvfp4_wo"))


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3.5-moe", "nemotron-h", "gpt-oss"])
@pytest.mark.parametrize("ep", [1, 2])
def test_vllm_splits_it_between_two_gpus(name, ep, loads):
    loads("vllm", name, may_be_refused=False, tp=2, ep=ep, **settings_for(name, "int8_wo"))
