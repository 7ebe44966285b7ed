"""Families with Llama's names and rotation, but GPT's layer norms and ungated MLP."""

from dataclasses import replace

from ..family import Config, Family, runtimes
from .gpt2 import gpt_terms, layer_norm
from .llama import SEPARATE_QKV, head_norms, llama_layer, llama_shell
from .parts import Sizes
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say, rotary, window_warning


def _describe_starcoder2(config: Config) -> DeclaredArchitecture:
    filled = config.with_defaults(
        hidden_size=3072,
        intermediate_size=12288,
        num_hidden_layers=30,
        num_attention_heads=24,
        num_key_value_heads=2,
        vocab_size=49152,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
    )
    sizes, bias = Sizes.of(filled), config.flag("use_bias", True)
    attention, mlp = sizes.attention("self_attn", SEPARATE_QKV, bias=bias), sizes.mlp("mlp", "c_fc c_proj", bias=bias)
    terms = gpt_terms("starcoder2", config.number("norm_epsilon", 1e-5), bias=bias) | rotary(config, sizes)
    ranks = RankForm(terms | activation(config.text("hidden_act", "gelu")), warnings=window_warning(filled, sizes))
    stack = llama_layer(sizes, attention, mlp, bias=True)
    return llama_shell(config, sizes, stack, ranks, layer_norm("final_norm", "model.norm", sizes.width))


def _describe_nemotron(config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(
        hidden_size=6144,
        intermediate_size=24576,
        num_attention_heads=48,
        vocab_size=256000,
        max_position_embeddings=4096,
        partial_rotary_factor=0.5,
    )
    sizes, bias, mlp_bias = Sizes.of(config), config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config = Config({**config.values, "num_key_value_heads": sizes.kv_heads})
    attention = sizes.attention("self_attn", SEPARATE_QKV, bias=bias)
    mlp = sizes.mlp("mlp", "up_proj down_proj", bias=mlp_bias)
    terms = gpt_terms("nemotron", config.number("norm_eps", 1e-5), bias=bias) | rotary(config, sizes, is_partial=True)
    terms |= activation(config.text("hidden_act", "relu2"))
    terms |= cannot_say("biases on only some linears", bias != mlp_bias)
    stack = llama_layer(sizes, attention, mlp, bias=True, offset=1)
    final_norm = layer_norm("final_norm", "model.norm", sizes.width, offset=1)
    model = llama_shell(config, sizes, stack, RankForm(terms, casts_before_offset=True), final_norm)
    return replace(model, activation=model.activation or "relu2")


def describe_persimmon(config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(
        intermediate_size=16384,
        num_hidden_layers=36,
        num_attention_heads=64,
        vocab_size=262144,
        max_position_embeddings=16384,
        partial_rotary_factor=0.5,
    )
    sizes, has_head_norms = Sizes.of(config), config.flag("qk_layernorm", True)
    sizes = replace(sizes, kv_heads=sizes.heads).even()
    stack = llama_layer(
        sizes,
        sizes.attention("self_attn", "query_key_value dense", bias=True, groups=sizes.heads),
        head_norms(sizes, "q_layernorm k_layernorm", bias=True) if has_head_norms else (),
        sizes.mlp("mlp", "dense_h_to_4h dense_4h_to_h", bias=True),
        bias=True,
    )
    terms = gpt_terms("persimmon", config.number("layer_norm_eps", 1e-5)) | rotary(config, sizes, is_partial=True)
    terms |= activation(config.text("hidden_act", "relu2")) | {"qk_layernorm": has_head_norms}
    ranks = RankForm(terms, has_plain_layers=not has_head_norms, qkv_by_head=has_head_norms)
    model = llama_shell(config, sizes, stack, ranks, layer_norm("final_norm", "model.final_layernorm", sizes.width))
    return replace(model, activation=model.activation or "relu2")


STARCODER2 = Family(
    "starcoder2",
    "StarCoder2",
    ("starcoder2",),
    ("Starcoder2ForCausalLM",),
    _describe_starcoder2,
    runtimes("trtllm vllm engine sglang transformers"),
)
NEMOTRON = Family(
    "nemotron",
    "Nemotron",
    ("nemotron",),
    ("NemotronForCausalLM",),
    _describe_nemotron,
    runtimes("trtllm vllm engine transformers"),
)
PERSIMMON = Family(
    "persimmon",
    "Persimmon",
    ("persimmon",),
    ("PersimmonForCausalLM",),
    describe_persimmon,
    runtimes("engine sglang transformers"),
)
