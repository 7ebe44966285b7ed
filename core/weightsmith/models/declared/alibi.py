"""Bloom and MPT, which have ALiBi for positions and an MLP of four times the hidden size."""

from dataclasses import replace
from typing import Any

from ..family import Config, Family, runtimes
from .gpt2 import layer_norm
from .parts import Sizes, layer, norm
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import cannot_say, epsilon_warning


def _sizes(config: Config, width: int, layers: int, heads: int, vocabulary: int, positions: int) -> Sizes:
    tied = config.flag("tie_word_embeddings", True)
    return Sizes(
        width, layers, heads, heads, width // heads, 4 * width, config.count("vocab_size", vocabulary), positions, tied
    ).even()


def _ranks(config: Config, class_name: str, terms: dict[str, Any]) -> RankForm:
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    common = {"architecture": class_name, "position_embedding_type": "alibi", "hidden_act": "gelu"}
    return RankForm(common | {"norm_epsilon": epsilon} | terms, pipelines=False, warnings=epsilon_warning(epsilon))


def _describe_bloom(config: Config) -> DeclaredArchitecture:
    width, heads = config.count("n_embed hidden_size", 64), config.count("num_attention_heads n_head", 8)
    sizes = _sizes(
        config, width, config.count("num_hidden_layers n_layer", 2), heads, 250880, config.count("seq_length", 2048)
    )
    norms_are_residuals = config.flag("apply_residual_connection_post_layernorm", False)
    stack = layer(
        layer_norm("attention_norm", "input_layernorm", width),
        layer_norm("mlp_norm", "post_attention_layernorm", width),
        *sizes.attention("self_attention", "query_key_value dense", bias=True, groups=heads),
        *sizes.mlp("mlp", "dense_h_to_4h dense_4h_to_h", bias=True),
        unfoldable=("attention_norm", "mlp_norm") if norms_are_residuals else (),
    )
    terms = cannot_say("apply_residual_connection_post_layernorm", norms_are_residuals)
    embeddings = (
        sizes.embedding("transformer.word_embeddings"),
        layer_norm("embedding_norm", "transformer.word_embeddings_layernorm", width),
    )
    final_norm = layer_norm("final_norm", "transformer.ln_f", width)
    whole = Config({**config.values, "slow_but_exact": False})  # the same sums, without bypassing the linears
    ranks = _ranks(config, "BloomForCausalLM", terms)
    return sizes.architecture(whole, embeddings, "transformer.h", stack, final_norm, ranks, intermediate_key=None)


def _describe_mpt(config: Config) -> DeclaredArchitecture:
    attention = Config(config.section("attn_config"))
    config.require("MPT", no_bias=True, expansion_ratio=4, logit_scale=None)
    attention.require(
        "MPT", alibi=True, alibi_bias_max=8, qk_ln=False, prefix_lm=False, attn_type="multihead_attention"
    )
    attention.require("MPT", rope=False, qk_gn=False, sliding_window_size=-1)
    if "layernorm" not in config.text("norm_type", "layernorm"):
        config.require("MPT", norm_type="layernorm")
    width, heads = config.count("hidden_size d_model", 2048), config.count("num_attention_heads n_heads", 16)
    sizes = _sizes(
        config, width, config.count("num_hidden_layers n_layers", 24), heads, 50368, config.count("max_seq_len", 2048)
    )
    clip, scale = attention.number("clip_qkv", 0) or None, attention.has("softmax_scale")
    stack = layer(
        norm("attention_norm", "norm_1", width),
        norm("mlp_norm", "norm_2", width),
        *sizes.attention("attn", "Wqkv out_proj", bias=False),
        *sizes.mlp("ffn", "up_proj down_proj"),
        unfoldable=("qkv",) if clip else (),
    )
    terms = {"bias": False, "clip_qkv": clip, "alibi_bias_max": 8} | cannot_say("softmax_scale", scale)
    ranks = replace(_ranks(config, "MPTForCausalLM", terms), has_plain_layers=not clip)
    embedding, final_norm = sizes.embedding("transformer.wte"), norm("final_norm", "transformer.norm_f", width)
    return sizes.architecture(
        config, (embedding,), "transformer.blocks", stack, final_norm, ranks, intermediate_key=None
    )


BLOOM = Family(
    "bloom",
    "Bloom",
    ("bloom",),
    ("BloomForCausalLM", "BloomModel"),
    _describe_bloom,
    runtimes("vllm engine transformers"),
    # Its loader regroups every tensor of the QKV matrix by head, which fails on single scales and on stored shapes.
    unloadable={"vllm": ("fp8", "nvfp4", "int8_wo", "int4_wo", "int4_awq", "w4a8_awq")},
)
MPT = Family(
    "mpt", "MPT", ("mpt",), ("MPTForCausalLM", "MptForCausalLM"), _describe_mpt, runtimes("engine transformers")
)
