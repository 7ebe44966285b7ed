"""The Fisher method, held against autograd on transformers' own model and against the algebra of its steps."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

import weightsmith
from support.checkpoints import QUICK, convert, distance, our_logits, plan, recipe_for, weight_bytes
from support.families import VOCABULARY, build_case
from support.models import random_tokens, save_tokens
from weightsmith import Progress
from weightsmith.algorithms import output_hessian, sensitivity, streams
from weightsmith.algorithms.fisher import Fisher
from weightsmith.algorithms.hessian import DampedHessian
from weightsmith.compute.process_group import SINGLE_PROCESS
from weightsmith.formats.catalogue import FORMATS
from weightsmith.formats.quantize import dequantize
from weightsmith.models.runner import LoadedBlock
from weightsmith.output_folder import staging_folder
from weightsmith.pipeline import gradients

UNPACKED = {"quantization_config": CompressedTensorsConfig(dequantize=True)}
INT4 = FORMATS["int4_awq"].with_group(32)


def kl(folder, source, tokens):
    models = (AutoModelForCausalLM.from_pretrained(one, **more) for one, more in ((source, {}), (folder, UNPACKED)))
    with torch.no_grad():
        expected, found = (model.float()(tokens).logits.log_softmax(-1) for model in models)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def damped(scheme, inputs):
    """The Hessians of inputs [experts, tokens, in]."""
    tokens = torch.full((len(inputs), 1), float(inputs.shape[1]))
    return DampedHessian.of_experts(scheme, inputs.mT @ inputs / inputs.shape[1], tokens, SINGLE_PROCESS)


def mixed(*shape, rank=None):
    generator = torch.Generator().manual_seed(sum(shape))
    rank = rank or shape[-1]
    return torch.randn(*shape[:-1], rank, generator=generator) @ torch.randn(rank, shape[-1], generator=generator)


@pytest.mark.parametrize("settings", [{"format": "int4_awq"}, {"format": "W4A16_ASYM"}, {"format": "nvfp4_wo"}])
def test_it_is_the_default_and_loses_less_than_gptq_as_transformers_computes_it(settings, llama, tmp_path):
    calibration, unseen = save_tokens(tmp_path / "tokens.jsonl", random_tokens(64)), random_tokens(16, seed=1)
    assert convert(llama, "default", calibration=calibration, **settings).method == "fisher"
    convert(llama, "gptq", calibration=calibration, method="gptq", **settings)
    assert kl("default", llama, unseen) < 0.9 * kl("gptq", llama, unseen)


def test_the_probes_covariance_is_the_fisher_information_of_the_softmax():
    logits = torch.tensor([2.0, 0.5, 0, -1, 1])
    head = LoadedBlock(lambda hidden, _: hidden.flatten(0, 1), torch.device("cpu"), {})
    probes = sensitivity.fisher_probe(head, logits.expand(40, 500, 5), 0, gives_logits=True).flatten(0, 1)
    odds = logits.softmax(0)
    torch.testing.assert_close(probes.T @ probes / len(probes), odds.diag() - odds.outer(odds), atol=0.006, rtol=0)


def test_the_backward_pass_finds_the_gradients_of_the_whole_model(llama, tmp_path, monkeypatch):
    tokens, at_last, found = random_tokens(6, 16), torch.randn(6, 16, 256), {}
    parts = iter(at_last.split(4))
    monkeypatch.setattr(gradients, "TOKENS_IN_A_SWEEP", 4 * 16)
    monkeypatch.setattr(gradients, "fisher_probe", lambda *_, **__: next(parts))
    monkeypatch.setattr(
        "weightsmith.data.samples._choose",
        lambda windows, *_: type("S", (), {"windows": windows, "tokens": 96, "sha256": "x"}),
    )
    measure = gradients.Gradients.sensitivity
    monkeypatch.setattr(
        gradients.Gradients, "sensitivity", lambda self, step: found.setdefault(step, measure(self, step))
    )
    convert(llama, "out", format="int4_awq", calibration=save_tokens(tmp_path / "tokens.jsonl", tokens))

    model, seen = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32).model, {}
    model.layers[0].mlp.down_proj.register_forward_hook(lambda _, given, output: seen.update(x=given[0], y=output))
    model.layers[-1].register_forward_hook(lambda _, given, output: seen.update(last=output))
    with torch.enable_grad():
        model(tokens)
        gradient = torch.autograd.grad(seen["last"], seen["y"], at_last)[0].flatten(0, 1)
    loudness, first = gradient.square().sum(-1), gradient[: 4 * 16]
    close = {"rtol": 2e-3, "atol": 2e-3}
    torch.testing.assert_close(found[1].token_weights(["down_proj"]), loudness / loudness.mean() + 1e-3, **close)
    torch.testing.assert_close(found[1].energy(["down_proj"]), loudness @ seen["x"].flatten(0, 1).square(), **close)
    torch.testing.assert_close(found[1].output_blocks("down_proj")[0], first.T @ first, rtol=2e-3, atol=0.05)


def test_row_chunks_cut_the_error_that_the_gradients_weigh():
    inputs, at_output, weight = mixed(1, 400, 64), mixed(300, 96, rank=6), mixed(1, 96, 64)
    hessian, gram, amax = damped(INT4, inputs), at_output.T @ at_output, [torch.ones(1, 1, 1)]

    def cost(blocks):
        (result,) = output_hessian.quantize_in_chunks(hessian, [weight.clone()], amax, [blocks])
        return (at_output @ (dequantize(INT4, result) - weight) @ inputs.mT).square().sum()

    halves = [gram[:48, :48], gram[48:, 48:]]
    assert cost([gram]) < cost(halves) < 0.75 * cost([])


@pytest.mark.parametrize("scheme", [INT4, FORMATS["int4_awq"].with_group(32, zero_point=True), FORMATS["nvfp4"].scheme])
def test_a_batch_of_experts_gets_the_codes_that_each_would_get_alone(scheme):
    inputs, weights = (
        mixed(3, 200, 64) * torch.rand(3, 1, 64),
        mixed(3, 40, 64) * torch.tensor([1, 5, 0.1])[:, None, None],
    )
    (together,) = damped(scheme, inputs).quantize([weights], [weights.abs().amax((1, 2), keepdim=True)])
    for expert, (rows, weight) in enumerate(zip(inputs, weights, strict=True)):
        full = rows.T @ rows / 200
        alone = DampedHessian(scheme, full.diagonal(), 200, lambda perm, full=full: full[perm][:, perm], SINGLE_PROCESS)
        (expected,) = alone.quantize([weight], [weight.abs().amax()])
        assert (together["weight"][expert] == expected["weight"]).float().mean() > 0.99
        torch.testing.assert_close(together["scale"][expert], expected["scale"])


def test_solving_inverts_the_damped_hessian():
    inputs, rows = mixed(2, 500, 32), mixed(2, 5, 32)
    hessians = inputs.mT @ inputs / 500
    diagonal = hessians.diagonal(0, 1, 2)
    hessians = hessians + torch.diag_embed(0.2 * diagonal + 3 * 32 / 500 * diagonal.median(1, True).values)
    torch.testing.assert_close(damped(INT4, inputs).solve(rows) @ hessians, rows, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("family", "writers"), [("llama3", 2), ("mixtral", 2), ("gemma2", 0)])
def test_it_finds_which_linears_add_to_the_residual_stream(family, writers, tmp_path, monkeypatch):
    """Gemma 2 has a norm after each branch."""
    gains, probe = [], streams.TwoStreams._probe
    monkeypatch.setattr(streams.TwoStreams, "_probe", lambda self: gains.append(probe(self)) or gains[-1])
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(4, 16, VOCABULARY))
    convert(build_case(family, tmp_path / "model").folder, "out", format="int4_awq", calibration=calibration)
    assert [round(float(gain), 2) for gain in gains[0][1].values() if gain] == [1] * writers


def test_the_quantized_stream_is_what_transformers_computes_from_the_files(llama, tmp_path, monkeypatch):
    tokens, outputs, quantize = random_tokens(4, 16), [], Fisher.quantize

    def keeping(self, tensors, stats):
        result = quantize(self, tensors, stats)
        outputs.extend([stats.streams.outputs.whole()] if stats.streams else [])
        return result

    monkeypatch.setattr(Fisher, "quantize", keeping)
    convert(llama, "out", format="int4_awq", dtype="float32", calibration=save_tokens(tmp_path / "t.jsonl", tokens))
    with torch.no_grad():
        written, source = (AutoModelForCausalLM.from_pretrained(one, dtype=torch.float32) for one in ("out", llama))
        expected, floats = (model(tokens, output_hidden_states=True).hidden_states[1] for model in (written, source))
    nearest = torch.cdist(outputs[0].flatten(1), expected.flatten(1), compute_mode="donot_use_mm_for_euclid_dist").amin(
        1
    )
    assert nearest.max() < 0.01 * (expected - floats).flatten(1).norm(dim=1).min()


@pytest.mark.parametrize(("stage", "events"), [("gradients", 3), ("gradients", 8), ("convert", 4)])
def test_a_job_that_is_stopped_anywhere_goes_on_to_the_same_bytes(stage, events, deep_llama, tmp_path):
    settings, seen, again = {"format": "int4_awq", "calibration": QUICK}, [], []

    def stop(event):
        seen.extend([event] if isinstance(event, Progress) and event.stage == stage else [])
        if len(seen) == events:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(deep_llama, "stopped", on_event=stop, **settings)
    convert(deep_llama, "stopped", on_event=again.append, **settings)
    convert(deep_llama, "whole", **settings)
    assert next(event for event in again if getattr(event, "stage", "") == stage).done == seen[-1].done
    assert weight_bytes("stopped") == weight_bytes("whole")
    assert not list(tmp_path.rglob(".snapshots"))


def test_a_stored_recipe_keeps_gptq(llama):
    assert weightsmith.plan(recipe_for(llama, format="int4_awq", version=1)).recipe.method == "gptq"


def test_it_is_refused_for_a_head_alone(llama):
    assert plan(llama, format="fp8", lm_head="nvfp4").recipe.method == "gptq"
    assert "Use --method gptq" in str(plan(llama, format="fp8", lm_head="nvfp4", method="fisher").problems[0])


def test_round_to_nearest_needs_no_text_for_weights_alone(llama):
    assert convert(llama, "out", format="nvfp4_wo", method="rtn").calibration_tokens == 0


def test_a_layer_that_torch_cannot_differentiate_gets_a_warning_and_a_sound_result(llama, monkeypatch):
    sound = convert(llama, "gptq", format="int4_awq", method="gptq", calibration=QUICK, verify=True).quality.kl

    def forward(self, inputs):
        gate = self.gate_proj(inputs)
        return self.down_proj(torch.sigmoid(gate).mul_(gate) * self.up_proj(inputs))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    report = convert(llama, "out", format="int4_awq", calibration=QUICK, verify=True)
    assert sum("cannot differentiate" in warning for warning in report.warnings) == 1
    assert report.quality.kl < 1.2 * sound


def test_batches_shrink_when_its_own_passes_run_out_of_memory_and_the_recipe_repeats_that(llama, monkeypatch):
    until = streams.TwoStreams._until

    def tight(self, layer, batch, *rest):
        if len(batch) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return until(self, layer, batch, *rest)

    monkeypatch.setattr(streams.TwoStreams, "_until", tight)
    convert(llama, "out", format="int4_awq", calibration=QUICK)
    assert weightsmith.load_recipe("out").smaller_batches == {1: 2}
    weightsmith.convert(weightsmith.load_recipe("out"), "again")
    assert weight_bytes("again") == weight_bytes("out")


def test_two_processes_reach_the_quality_of_one_and_resume_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsmith.compute.throttle._REST", 0)
    case = build_case("qwen2-moe", tmp_path / "model")
    tokens = save_tokens(tmp_path / "tokens.jsonl", random_tokens(9, 32, VOCABULARY))
    settings = {"format": "int4_awq", "zero_point": True, "calibration": tokens}

    def stop(event):
        if isinstance(event, Progress) and (event.stage, event.done) == ("convert", 2):
            raise KeyboardInterrupt

    def first_step(name, **more):
        events = []
        convert(case.folder, name, on_event=events.append, **settings, **more)
        return next(event.done for event in events if getattr(event, "stage", "") == "convert")

    with pytest.raises(KeyboardInterrupt):
        convert(case.folder, "stopped", device="cpu,cpu", on_event=stop, **settings)
    shutil.copytree(staging_folder(Path("stopped")), damaged := staging_folder(Path("damaged")))
    for states in damaged.rglob("rank-1-of-2/states-*"):
        states.write_bytes(states.read_bytes()[:-4])
    assert [first_step(name, device="cpu,cpu") for name in ("stopped", "damaged", "two")] == [2, 0, 0]
    assert weight_bytes("stopped") == weight_bytes("damaged") == weight_bytes("two")
    convert(case.folder, "one", **settings)
    one, two = (distance(*reversed(our_logits(name, case.tokens))) for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.25)
