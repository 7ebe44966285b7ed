"""Today's model types. tests/runtimes has each of them in transformers and in vLLM's loader."""

import re
import shlex
from functools import cache

import pytest
import torch
from compressed_tensors.utils import is_match
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import weightsmith
from support.checkpoints import convert, digest, plan, read_json, weight_bytes
from support.command import weightsmith as command
from support.current_models import POOLING_FILES, mtp_prefixes, save_current
from support.in_transformers import (
    CALIBRATION,
    assert_transformers_agrees,
    load,
    tensor_headers,
    verification_tokens,
)
from support.interrupting import first_step, interrupted
from weightsmith.models.runner import Runner
from weightsmith.sources.tensors import SourceWeights


@pytest.fixture(scope="module")
def source_of(tmp_path_factory):
    return cache(lambda name: save_current(name, tmp_path_factory.mktemp("current")))


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3.5-moe+stacked+mtp", "int4_awq"),
        ("llama4", "int4_awq"),
        ("granite4-h", "int4_awq"),
        ("gpt-oss", "mxfp4"),
        ("gemma4-e", "fp8_dynamic"),
        ("deepseek-v4", "int4_awq"),
        ("kimi-linear", "fp8_dynamic"),
    ],
)
def test_it_converts_whole_and_transformers_finds_the_reports_kl(name, format, source_of, out):
    assert_transformers_agrees(name, source_of(name), out, format)


def test_experts_give_the_same_files_however_they_were_stored(source_of, tmp_path):
    for name in ("qwen3-moe", "qwen3-moe+stacked"):
        convert(source_of(name), tmp_path / name, format="fp8_dynamic")
    apart, stacked = (load_file(tmp_path / name / "model.safetensors") for name in ("qwen3-moe", "qwen3-moe+stacked"))
    assert {name: digest(t) for name, t in apart.items()} == {name: digest(t) for name, t in stacked.items()}


@pytest.mark.parametrize("name", ["qwen3.5-moe+stacked+mtp", "glm-4.5+mtp"])
@pytest.mark.parametrize("target", ["compressed-tensors", "modelopt"])
def test_mtp_layers_are_copied_and_served(name, target, source_of, out):
    source = source_of(name)
    report = convert(source, out, format="nvfp4_wo", runtime="vllm", target=target, calibration=CALIBRATION)
    before, after = (
        {
            key: digest(t)
            for key, t in load_file(folder / "model.safetensors").items()
            if key.startswith(mtp_prefixes(source))
        }
        for folder in (source, out)
    )
    assert before == after != {}
    assert '{"method":"mtp","num_speculative_tokens":1}' in shlex.split(report.command)
    assert "--speculative-config" not in plan(source, runtime="vllm", pp=2).command


@pytest.mark.parametrize("name", ["qwen3.5-moe+stacked+mtp", "deepseek-v3+mtp+fp8"])
def test_the_config_ignores_every_linear_of_an_mtp_layer_and_none_that_is_quantized(name, source_of, out):
    convert(source_of(name), out, format="fp8_dynamic", dequantize="fp8" in name)
    ignored, headers = read_json(out / "config.json")["quantization_config"]["ignore"], tensor_headers(out)
    for key, (dtype, _) in headers.items():
        is_ignored = is_match(key.removesuffix(".weight"), torch.nn.Identity(), ignored)
        assert (dtype, is_ignored) == ("BF16", True) or not key.startswith(mtp_prefixes(out)), key
        assert not (dtype == "F8_E4M3" and is_ignored), key


def test_an_mtp_layer_in_fp8_blocks_becomes_the_floats_that_it_stood_for(source_of, out):
    source, name = source_of("deepseek-v3+mtp+fp8"), "model.layers.2.mlp.experts.3.up_proj.weight"
    convert(source, out, format="int8_wo", dequantize=True)
    stored = load_file(source / "model.safetensors")
    expected = (stored[name].float() * stored[f"{name}_scale_inv"]).bfloat16()
    assert torch.equal(load_file(out / "model.safetensors")[name], expected)


@torch.no_grad()
def test_an_embedding_model_keeps_its_pooling_and_reports_the_cosine_that_transformers_finds(source_of, out):
    source = source_of("embedder")
    report = convert(source, out, format="int4_wo", verify=True)
    assert {file: read_json(out / file) for file in POOLING_FILES} == POOLING_FILES
    assert not any("head" in name for name in tensor_headers(out))
    before, after = (load(folder)(verification_tokens(out)).last_hidden_state[:, 1::2] for folder in (source, out))
    assert 1 - report.quality.cosine == pytest.approx(1 - torch.cosine_similarity(before, after, -1).mean(), rel=0.01)
    assert (report.quality.perplexity, "--runner pooling" in report.command) == (None, True)


@torch.no_grad()
def test_a_reranker_reports_the_error_of_the_scores_that_transformers_finds(source_of, out):
    source = source_of("reranker")
    report = convert(source, out, format="int4_wo", verify=True)
    models, tokens = (load(source), load(out)), verification_tokens(out)
    before, after = (model.score(model(tokens, output_hidden_states=True).hidden_states[-1]) for model in models)
    assert report.quality.score_error == pytest.approx((after - before).square().mean().sqrt() / before.std(), rel=0.01)
    assert "no head to quantize" in str(plan(source, lm_head="fp8").problems)


@pytest.mark.parametrize(
    ("name", "attention"),
    [
        ("deepseek-v3", ["model.layers.0.self_attn", "model.layers.1.self_attn"]),
        ("qwen3-next", ["model.layers.1.self_attn"]),
        ("nemotron-h", ["backbone.layers.2.mixer"]),
    ],
)
def test_only_layers_with_attention_get_scales_for_the_kv_cache(name, attention, source_of, out):
    report = convert(source_of(name), out, format="int8_wo", kv_cache="fp8", verify=True, calibration=CALIBRATION)
    assert sorted(key.removesuffix(".k_scale") for key in tensor_headers(out) if "k_scale" in key) == attention
    assert report.quality.kl_without_cache < report.quality.kl < 0.01


def test_a_kv_cache_that_layers_share_is_refused(source_of):
    assert "KV cache" in str(plan(source_of("gemma4-e"), kv_cache="fp8").problems)


@pytest.mark.parametrize("format", ["fp8", "fp8_dynamic", "int4_awq", "nvfp4", "int8_wo"])
@pytest.mark.parametrize("runtime", [None, "vllm", "sglang"])
def test_gpt_oss_is_refused_in_formats_that_no_server_loads(runtime, format, source_of):
    assert "mxfp4" in plan(source_of("gpt-oss"), format=format, runtime=runtime).problems[0].fix


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {"format": "mxfp4"}),
        ("granite-moe", {"format": "int4_wo"}),
        ("granite-moe", {"format": "int8_wo", "exclude": "experts"}),
        ("qwen3.5-moe+stacked+mtp", {"format": "fp8_dynamic"}),
    ],
)
def test_an_output_of_stacked_experts_is_verified_and_laid_out_again(name, settings, source_of, tmp_path, out):
    source = source_of(name)
    report = convert(source, out, verify=True, calibration=CALIBRATION, **settings)
    for verified in (weightsmith.verify(out), weightsmith.verify(out, source=str(source))):
        assert verified.quality.kl == pytest.approx(report.quality.kl, rel=1e-3)
    again = convert(out, tmp_path / "again", runtime="sglang", verify=True)
    assert (weight_bytes(tmp_path / "again"), again.quality) == (weight_bytes(out), report.quality)


@pytest.mark.parametrize("name", ["granite-moe", "qwen3-moe", "llama4"])
def test_without_calibration_one_expert_is_read_at_a_time_and_nothing_is_run(name, source_of, out, monkeypatch):
    read, held = SourceWeights.read, []

    def watched(self, block, *others, **named):
        held.append({module.expert for module in block.modules if module.is_routed})
        return read(self, block, *others, **named)

    monkeypatch.setattr(SourceWeights, "read", watched)
    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("The model was built to be run."))
    convert(source_of(name), out, format="fp8_dynamic")
    assert [experts for experts in held if experts] == [{0}, {1}, {2}, {3}] * 2


@pytest.mark.parametrize("name", ["gemma4-e", "deepseek-v4"])
def test_a_model_whose_layers_share_state_resumes_to_the_same_bytes(name, source_of, tmp_path, out):
    settings, at = {"format": "int4_awq", "calibration": CALIBRATION}, {"gemma4-e": 4, "deepseek-v4": 2}[name]
    interrupted(source_of(name), out, at=at, **settings)
    assert first_step(source_of(name), out, **settings) == at
    convert(source_of(name), tmp_path / "whole", **settings)
    assert weight_bytes(out) == weight_bytes(tmp_path / "whole")


def test_transformers_prints_nothing_while_mamba_layers_run(source_of, out):
    words = ("convert", source_of("nemotron-h"), "-o", out, "--format", "fp8", "--calib-samples", 2)
    assert not re.search(r"\[transformers\]|[Ff]all(s|ing)? ?back|Warning", command(*words).stderr)


@pytest.mark.parametrize(("name", "sizes"), [("kimi-linear", {}), ("granite4-h", {"mamba_chunk_size": 256})])
def test_tracing_a_recurrent_layer_in_short_chunks_finds_the_same_with_far_less_arithmetic(
    name, sizes, tmp_path, monkeypatch
):
    def traced():
        with FlopCounterMode(display=False) as counter:
            return repr(plan(tmp_path / "model").model.architecture.stack), counter.get_total_flops()

    save_current(name, tmp_path / "model", **sizes)
    layers, operations = traced()
    monkeypatch.setattr("weightsmith.models.trace.model.shorten_chunks", lambda model: None)
    padded_layers, padded_operations = traced()
    assert (layers, 3 * operations < padded_operations) == (padded_layers, True)
