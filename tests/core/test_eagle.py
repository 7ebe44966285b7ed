"""EAGLE-3 drafts, against a plain computation from transformers' hidden states."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM

import weightsmith
from support.checkpoints import QUICK, convert, distance, our_logits, plan, read_json, weight_bytes
from support.companions import CONFIG, GUESSES, WIDTH, save_draft
from support.models import VOCABULARY, random_tokens, save_config, save_tokens
from weightsmith import Progress, Refused


@pytest.fixture
def draft(tmp_path):
    return save_draft(tmp_path / "draft")


@torch.no_grad()
def plainly(draft, base, tokens, taps=(2, 3, 3), norms_residual=False):
    """The logits, and the input of the linear that fuses the base's states."""
    weights = {
        name.removesuffix(".weight").removeprefix("midlayer."): t.float()
        for name, t in load_file(draft / "model.safetensors").items()
    }
    model = AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    states = model(tokens, output_hidden_states=True).hidden_states

    def norm(name, values):
        return rms_norm(values, values.shape[-1:], weights[name], 1e-6)

    def heads(name, rotated=True):
        values = (both @ weights[f"self_attn.{name}_proj"].T).unflatten(-1, (-1, 64)).transpose(1, 2)
        angles = torch.arange(values.shape[2])[:, None] / 500 ** (torch.arange(32) / 32)
        turned = torch.complex(*values.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
        return torch.cat((turned.real, turned.imag), dim=-1) if rotated else values

    tapped = [
        norm(f"fc_norm.{n}", states[tap]) if "fc_norm.0" in weights else states[tap] for n, tap in enumerate(taps)
    ]
    joined = torch.cat(tapped, dim=-1)[:, :-1]
    hidden = (norm("input_norm", joined) if "input_norm" in weights else joined) @ weights["fc"].T
    embedded = weights.get("embed_tokens", model.get_input_embeddings().weight)[tokens[:, 1:]]
    both = torch.cat((norm("input_layernorm", embedded), normed := norm("hidden_norm", hidden)), dim=-1)
    mixed = scaled_dot_product_attention(heads("q"), heads("k"), heads("v", False), is_causal=True, enable_gqa=True)
    hidden = (normed if norms_residual else hidden) + mixed.transpose(1, 2).flatten(2) @ weights["self_attn.o_proj"].T
    gate, up = (norm("post_attention_layernorm", hidden) @ weights[f"mlp.{name}_proj"].T for name in ("gate", "up"))
    return norm("norm", hidden + (silu(gate) * up) @ weights["mlp.down_proj"].T) @ weights["lm_head"].T, joined


def logits_of(out, tokens):
    return [logits.view(len(tokens), -1, GUESSES) for logits in our_logits(out, tokens, flat=True)]


def test_a_draft_is_calibrated_on_its_base_models_states(draft, deep_llama, tmp_path, out):
    calibration = save_tokens(tmp_path / "tokens.jsonl", tokens := random_tokens())
    report = convert(
        draft, out, base_model=str(deep_llama), runtime="edge-llm", lm_head="fp8", calibration=calibration, verify=True
    )
    (expected, joined), written = plainly(draft, deep_llama, tokens), load_file(out / "model.safetensors")
    assert float(written["fc.input_scale"]) == pytest.approx(float(joined.abs().max()) / 448, rel=1e-4)
    assert {written[f"{name}.weight"].dtype for name in ("fc", "layers.0.mlp.up_proj", "lm_head")} == {
        torch.float8_e4m3fn
    }
    assert (written["d2t"].tolist(), list(report.dropped)) == (list(range(0, 2 * GUESSES, 2)), ["t2d"])
    source, converted = logits_of(out, tokens)
    assert distance(source, expected) < 1e-5
    assert 0.6 < report.quality.draft_top1 < 1
    assert report.quality.draft_top1 == pytest.approx(
        float((converted.argmax(-1) == expected.argmax(-1)).float().mean()), abs=0.1
    )


@pytest.mark.parametrize(("runtime", "format"), [("edge-llm", "int4_awq"), ("vllm", "int8_sq"), ("sglang", "nvfp4")])
def test_smoothing_folds_half_into_each_norm(runtime, format, draft, deep_llama, out):
    convert(draft, out, base_model=str(deep_llama), runtime=runtime, format=format, calibration=QUICK)
    source, written, tokens = (
        load_file(draft / "model.safetensors"),
        load_file(out / "model.safetensors"),
        random_tokens(),
    )
    for name in ("input_layernorm", "hidden_norm") if runtime == "vllm" else ():
        assert distance(written[f"layers.0.{name}.weight"], source[f"midlayer.{name}.weight"]) > 0.1
    assert distance(logits_of(out, tokens)[1], plainly(draft, deep_llama, tokens)[0]) < (
        0.1 if format == "int8_sq" else 0.5
    )
    is_sglangs = read_json(out / "config.json")["architectures"] == ["LlamaForCausalLMEagle3"]
    assert is_sglangs == ("fc.weight_scale" not in written) == (runtime == "sglang")


def test_the_nested_dialect_and_its_flags(deep_llama, tmp_path, out):
    flags = dict.fromkeys(("norm_before_residual", "norm_before_fc", "fc_norm"), True)
    layer = {key: value for key, value in CONFIG.items() if key != "draft_vocab_size"}
    config = flags | {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": GUESSES,
        "transformer_layer_config": layer,
    }
    config |= {
        "eagle_aux_hidden_state_layer_ids": [4, 0, 1],
        "speculators_config": {"verifier": {"name_or_path": "owner/base"}},
    }
    more = {"embed_tokens": (VOCABULARY, WIDTH), "input_norm": (3 * WIDTH,)} | {
        f"fc_norm.{n}": (WIDTH,) for n in range(3)
    }
    draft, tokens = save_draft(tmp_path / "draft", config, **more), random_tokens()
    assert "--base-model owner/base" in str(plan(draft).problems)
    assert "has no EAGLE-3 draft" in str(plan(draft, base_model=str(deep_llama), runtime="edge-llm").problems)
    convert(draft, out, base_model=str(deep_llama), format="full_prec")
    assert distance(logits_of(out, tokens)[1], plainly(draft, deep_llama, tokens, (4, 0, 1), True)[0]) < 1e-5
    assert read_json(out / "config.json").items() >= (flags | {"hidden_size": WIDTH}).items()


def test_a_draft_is_served_beside_its_base_model(draft, deep_llama):
    planned = plan(draft, base_model=str(deep_llama), runtime="vllm", output="/it's é")
    words = shlex.split(planned.command)
    assert (words[2], json.loads(words[-1])["model"]) == (str(deep_llama), "/it's é")


def test_the_pass_through_the_base_model_resumes(draft, deep_llama, out):
    def interrupt(event):
        if isinstance(event, Progress) and event.detail == "the base's layer 3 of 6":
            raise KeyboardInterrupt

    settings, events = {"base_model": str(deep_llama), "calibration": QUICK}, []
    with pytest.raises(KeyboardInterrupt):
        convert(draft, out, on_event=interrupt, **settings)
    convert(draft, out, on_event=events.append, **settings)
    convert(draft, "whole", **settings)
    assert ("Resuming after the base's layer 2 of 6" in str(events), weight_bytes(out)) == (True, weight_bytes("whole"))


def test_a_draft_needs_the_right_base_and_a_runtime_that_loads_it(draft, llama, deep_llama, tmp_path):
    """TRT#3207."""
    assert weightsmith.inspect(draft).family == "eagle3"
    assert "needs its base model" in str(plan(draft).problems)
    assert "asks for [2, 1, -1]" in str(plan(draft, base_model=str(llama)).problems)
    assert "cannot hold an EAGLE-3" in str(plan(draft, base_model=str(deep_llama), target="trtllm-ranks").problems)
    wide = save_config(tmp_path / "wide", {"model_type": "llama"})
    assert "states of size 256" in str(plan(draft, base_model=str(wide)).problems)

    first = save_config(tmp_path / "first", {"model_type": "llama", "num_hidden_layers": 1})
    save_file(
        {name: torch.ones(2, 2) for name in ("fc.weight", "layers.0.self_attn.q_proj.weight")},
        first / "model.safetensors",
    )
    with pytest.raises(Refused, match="EAGLE 1 or 2"):
        plan(first)
