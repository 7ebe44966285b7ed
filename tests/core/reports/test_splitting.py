"""Public reports about shapes that do not divide among GPUs."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import (
    GENERAL_TARGETS,
    QUICK,
    convert,
    distance,
    our_logits,
    plan,
    read_json,
    transformers_logits,
)
from support.families import LLAMA, TOKENS, save_whole
from support.models import random_tokens, save_config, save_tiny, save_tokens

RANKS = {"target": "trtllm-ranks"}
SHAPE = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 512}
SHAPE |= {"num_hidden_layers": 2, "vocab_size": 256}
TOKEN_IDS = random_tokens(2, 16, 256)


def ranks_of(folder):
    return [load_file(path) for path in sorted(folder.glob("rank*.safetensors"))]


@pytest.mark.parametrize("target", GENERAL_TARGETS)
def test_heads_that_do_not_divide_are_refused_from_the_config_with_the_sizes_that_do(target, tmp_path):
    """TRT#2198"""
    heads = {"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14, "num_key_value_heads": 2}
    planned = plan(save_config(tmp_path, SHAPE | heads), format="full_prec", tp=4, target=target)
    assert str(*planned.problems).endswith("14 attention heads do not divide among 4 GPUs. TP sizes that work: 1, 2.")


def test_fewer_kv_heads_than_ranks_are_copied_with_their_biases_and_scales(tmp_path, out):
    """TRT#2310"""
    case = save_whole(tmp_path / "m", "qwen2", LLAMA | {"hidden_size": 384, "num_attention_heads": 12})
    convert(case.folder, out, format="fp8_dynamic", dtype="float32", tp=4, **RANKS)
    source = load_file(case.folder / "model.safetensors")
    for rank, tensors in enumerate(ranks_of(out)):
        weight, scale, bias = (
            tensors[f"transformer.layers.0.attention.qkv.{name}"][96:].float()
            for name in ("weight", "per_channel_scale", "bias")
        )
        weights, biases = (
            torch.cat([source[f"model.layers.0.self_attn.{kv}_proj.{name}"].chunk(2)[rank // 2] for kv in "kv"])
            for name in ("weight", "bias")
        )
        assert torch.equal(bias, biases)
        assert distance(weight * scale[:, None], weights) < 0.04
    assert distance(our_logits(out, TOKENS)[1], case.expected) < 0.25


@pytest.mark.parametrize("target", GENERAL_TARGETS)
def test_groups_that_would_straddle_two_ranks_are_padded_or_refused_by_the_plan(target, tmp_path):
    """TRT#2445, vllm#21695"""
    settings = {"format": "int4_awq", "group_size": 128, "tp": 2, "target": target}
    planned = plan(save_config(tmp_path, SHAPE | {"intermediate_size": 384}), **settings)
    assert planned.ok
    assert "padded with zeros from 384 to 512" in " ".join(planned.warnings)
    # The attention cannot be padded.
    (problem,) = plan(save_config(tmp_path, SHAPE | {"hidden_size": 384}), **settings).problems
    assert problem.fix.startswith("TP sizes that work: 1. Group sizes that work: 64")


def test_an_odd_vocabulary_is_padded_in_the_head_and_not_in_the_config(tmp_path, out):
    """TRT#98. The runtime samples among the first `vocab_size` tokens only."""
    source = save_tiny(tmp_path / "m", tokenizer=False, vocab_size=257)
    convert(source, out, format="full_prec", tp=2, **RANKS)
    head = torch.cat([tensors["lm_head.weight"] for tensors in ranks_of(out)])
    assert read_json(out / "config.json")["vocab_size"] == 257
    assert torch.equal(head, torch.cat([load_file(source / "model.safetensors")["lm_head.weight"], head[:1] * 0]))


@pytest.mark.parametrize(
    ("settings", "embedding", "head_rows"),
    [
        (RANKS, "transformer.vocab_embedding", 272),
        (RANKS | {"lm_head": "int4_awq"}, "transformer.vocab_embedding", 384 // 2),  # whole tiles, two rows to a byte
        ({"target": "modelopt"}, "model.embed_tokens", 272),
        ({"target": "compressed-tensors"}, "model.embed_tokens", 272),
    ],
)
def test_awq_leaves_the_vocabulary_as_it_is(settings, embedding, head_rows, tmp_path):
    """TRT#955"""
    layout = plan(save_config(tmp_path, SHAPE | {"vocab_size": 272}), format="int4_awq", **settings).layout
    (file,) = layout.files.values()
    rows = [file.tensors[f"{name}.weight"].shape[0] for name in (embedding, "lm_head")]
    assert (layout.documents["config.json"]["vocab_size"], *rows) == (272, 272, head_rows)


def test_awq_puts_every_layer_in_one_stage_and_more_stages_than_layers_are_refused(tmp_path, out):
    """TRT#1476"""
    source = save_tiny(tmp_path / "m", tokenizer=False, num_hidden_layers=3, hidden_size=128, intermediate_size=128)
    settings = {"format": "int4_awq", "calibration": save_tokens(tmp_path / "t.jsonl", random_tokens()), **RANKS}
    assert "more stages than the model's 3 layers" in str(*plan(source, pp=4, **settings).problems)
    convert(source, out, pp=2, **settings)
    convert(source, tmp_path / "whole", **settings)
    (first, last), (whole,) = ranks_of(out), ranks_of(tmp_path / "whole")
    joined = first | {name.replace("layers.0.", "layers.2."): tensor for name, tensor in last.items()}
    assert len(first) + len(last) == len(whole)
    assert all(torch.equal(joined[name], tensor) for name, tensor in whole.items())


@pytest.mark.parametrize("pp", [1, 2])
def test_a_tied_head_is_a_copy_of_the_untouched_embedding(pp, tmp_path, out):
    """TRT#2677"""
    source = save_tiny(tmp_path / "m", tie_word_embeddings=True)
    stored = load_file(source / "model.safetensors")
    assert "lm_head.weight" not in stored
    convert(source, out, format="int8_sq", smoothquant_form="per_channel_per_token", pp=pp, calibration=QUICK, **RANKS)
    ranks = ranks_of(out)
    for table in (ranks[0]["transformer.vocab_embedding.weight"], ranks[-1]["lm_head.weight"]):
        assert torch.equal(table, stored["model.embed_tokens.weight"])
    assert distance(our_logits(out, TOKEN_IDS)[1], transformers_logits(source, TOKEN_IDS)) < 0.1
