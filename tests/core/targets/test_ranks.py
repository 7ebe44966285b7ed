import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import QUICK, convert, distance, our_logits, plan, read_json, transformers_logits
from support.models import edit_config, random_tokens, save_tiny

RANKS = {"target": "trtllm-ranks"}


@settings(max_examples=12)
@given(
    kv_heads=st.sampled_from([1, 2, 4]),
    tp=st.sampled_from([1, 2, 4]),
    pp=st.integers(1, 3),
    vocabulary=st.integers(50, 60),
    tied=st.booleans(),
    bias=st.booleans(),
    dimension=st.sampled_from([None, 0, 1]),
)
def test_ranks_rejoin_to_the_model_that_transformers_computes(kv_heads, tp, pp, vocabulary, tied, bias, dimension):
    with tempfile.TemporaryDirectory() as scratch:
        shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_key_value_heads": kv_heads}
        options = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "attention_bias": bias, "mlp_bias": bias}
        source, out = save_tiny(Path(scratch, "model"), tokenizer=False, **shape, **options), Path(scratch, "out")
        split = {"parallel_embedding": dimension is not None, "embedding_sharding_dim": dimension or 0}
        report = convert(source, out, format="full_prec", tp=tp, pp=pp, **split, **RANKS)

        tokens = random_tokens(2, 16, vocabulary)
        assert distance(our_logits(out, tokens)[1], transformers_logits(source, tokens)) < 1e-5
        assert report.files == {name: (out / name).stat().st_size for name in report.files}


@pytest.mark.parametrize("form", ["per_tensor", "per_channel", "per_tensor_per_token", "per_channel_per_token"])
def test_plugin_tensors_compute_the_source_mlp_by_the_kernels_formula(form, llama, out):
    convert(llama, out, format="int8_sq", smoothquant_form=form, calibration=QUICK, **RANKS)
    ours = {
        name.removeprefix("transformer.layers.0."): t.float()
        for name, t in load_file(out / "rank0.safetensors").items()
    }
    source = {
        name.removeprefix("model.layers.0."): t.float() for name, t in load_file(llama / "model.safetensors").items()
    }
    normed = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 2

    def kernel(name, x, to_int):
        if "per_token" in form:
            step = x.abs().amax(-1, keepdim=True) / 127
            codes = (x / step).round()
        else:
            codes, step = (x * ours[to_int]).round().clamp(-128, 127), ours[f"{name}.act_scale"]
        return codes @ ours[f"{name}.weight"].T * step * ours[f"{name}.per_channel_scale"]

    x = normed * ours["post_layernorm.weight"]
    activated, linear = (kernel(name, x, "post_layernorm.scale_to_int") for name in ("mlp.fc", "mlp.gate"))
    inner = torch.nn.functional.silu(activated) * linear / ours["mlp.proj.smoother"]
    x = normed * source["post_attention_layernorm.weight"]
    expected = torch.nn.functional.silu(x @ source["mlp.gate_proj.weight"].T) * (x @ source["mlp.up_proj.weight"].T)
    found = kernel("mlp.proj", inner, "mlp.quantization_scaling_factor")
    assert distance(found, expected @ source["mlp.down_proj.weight"].T) < 0.15


@pytest.mark.parametrize(
    ("asked", "order"),
    [({}, "portable"), ({"gpu": "A10G"}, "ampere"), ({"gpu": "sm89"}, "ampere"), ({"gpu": "H100"}, "portable")],
)
def test_weights_are_packed_only_where_the_byte_order_is_certain(asked, order, llama):
    planned = plan(llama, format="int4_wo", **asked, **RANKS)
    assert planned.recipe.weight_order == order
    assert any(order in note for note in planned.notes)


def test_a_shared_embedding_is_stored_once(deep_llama, out):
    options = {"tp": 2, "parallel_embedding": True, "share_embedding": True, "logits_dtype": "float16"}
    report = convert(deep_llama, out, format="full_prec", verify=True, **options, **RANKS)
    config = read_json(out / "config.json")
    assert "lm_head.weight" not in load_file(out / "rank1.safetensors")
    assert (config["share_embedding_table"], config["logits_dtype"], report.quality.top1) == (True, "float16", 1)


def test_exclusions_repeat_the_loaders_defaults_and_count_layers_within_a_file(deep_llama, out):
    convert(deep_llama, out, format="int8_wo", gpu="A100", pp=2, exclude=["layers.1.mlp", "layers.4.mlp"], **RANKS)
    excluded = read_json(out / "config.json")["quantization"]["exclude_modules"]
    assert {"*lm_head", "*vocab_embedding", "transformer.layers.1.mlp.proj"} <= set(excluded)
    assert load_file(out / "rank1.safetensors")["transformer.layers.1.mlp.fc.weight"].dtype == torch.float16


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}},
        {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4.0}},
    ],
)
def test_rope_settings_carry_over_in_old_and_new_spelling(spelling, own_llama):
    config = plan(edit_config(own_llama, **spelling), format="full_prec", **RANKS).layout.documents["config.json"]
    assert (config["rotary_base"], config["rotary_scaling"]) == (
        5e5,
        {"type": "linear", "rope_type": "linear", "factor": 4},
    )


def test_verification_notices_a_copy_that_differs_between_ranks(llama, out):
    convert(llama, out, format="full_prec", tp=2, **RANKS)
    tensors = load_file(out / "rank1.safetensors", backend="pread")
    tensors["transformer.ln_f.weight"] += 1
    save_file(tensors, out / "rank1.safetensors")
    with pytest.raises(weightsmith.Failed, match=r"ln_f.weight in rank1.safetensors differs"):
        weightsmith.verify(out)
