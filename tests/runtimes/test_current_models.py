"""Each of today's model types in vLLM's loader, and in SGLang's some that need no further stand-ins."""

import pytest

from support.current_models import AUTO_CLASSES, GENERATORS, settings_for
from weightsmith.planning.runtimes.support import RUNTIMES
from weightsmith.report import Report

IN_VLLM = [name for name in (*GENERATORS, *AUTO_CLASSES) if name != "mistral4"]


@pytest.mark.parametrize("format", ["fp8_dynamic", "int4_awq"])
@pytest.mark.parametrize("name", IN_VLLM)
def test_vllm_takes_it_whole(name, format, loads, out):
    answer = loads("vllm", name, may_be_refused=False, **settings_for(name, format)).answer
    assert Report.load(out).family in RUNTIMES["vllm"].tested_families
    assert answer["speculates"] == ("+mtp" in name)


@pytest.mark.quick
def test_vllm_takes_a_hybrid_with_stacked_experts_and_its_mtp_layer(loads):
    assert loads("vllm", "qwen3.5-moe+stacked+mtp", may_be_refused=False, format="int4_awq").answer["speculates"]


def test_vllm_lacks_mistral_4_as_the_plan_says(loads):
    with pytest.raises(AssertionError, match="No model architectures are specified"):
        loads("vllm", "mistral4", may_be_refused=False, format="full_prec")


@pytest.mark.parametrize("name", [name for name in IN_VLLM if "+" not in name])
def test_vllm_quantizes_its_kv_cache_as_the_report_does(name, loads):
    is_expected = name in ("deepseek-v3", "qwen3-next", "qwen3.5", "nemotron-h", "granite4-h")
    loads("vllm", name, may_be_refused=not is_expected, format="int8_wo", kv_cache="fp8")


def test_vllm_takes_a_latent_cache_in_modelopts_layout(loads):
    loads("vllm", "deepseek-v3", may_be_refused=False, format="nvfp4_wo", kv_cache="fp8", target="modelopt")


@pytest.mark.parametrize("name", ["deepseek-v3+mtp+fp8", "qwen3.5-moe+stacked+mtp", "granite-moe", "llama4", "gemma3n"])
def test_vllm_takes_it_in_modelopts_layout(name, loads):
    loads("vllm", name, may_be_refused=False, target="modelopt", **settings_for(name, "nvfp4_wo"))


@pytest.mark.parametrize(
    ("name", "format", "ep"),
    [
        ("deepseek-v3", "int8_wo", 1),
        ("qwen3.5-moe", "int8_wo", 2),
        ("granite4-h", "fp8_dynamic", 1),
        ("gpt-oss", "mxfp4", 2),
    ],
)
def test_vllm_splits_it_between_two_gpus(name, format, ep, loads):
    loads("vllm", name, may_be_refused=False, format=format, tp=2, ep=ep)


@pytest.mark.parametrize("name", ["granite-moe", "qwen3-moe+stacked", "qwen3-vl-moe", "mistral3"])
def test_sglang_takes_it_whole(name, loads):
    loads("sglang", name, may_be_refused=False, format="int4_awq")
