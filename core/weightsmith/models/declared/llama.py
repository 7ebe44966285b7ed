"""Llama, and the families that differ from it only in their defaults and names."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...architecture import Layer, Module
from ..family import Config, Family, runtimes
from .parts import Sizes, layer, norm
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, rotary, sliding_layers, window_warning

GATED_MLP = "gate_proj up_proj down_proj"
SEPARATE_QKV = "q_proj k_proj v_proj o_proj"


def llama_layer(sizes: Sizes, *parts: Iterable[Module], **norm_facts: Any) -> Layer:
    """Llama's two norms around the given attention and MLP."""
    return layer(
        norm("attention_norm", "input_layernorm", sizes.width, **norm_facts),
        norm("mlp_norm", "post_attention_layernorm", sizes.width, **norm_facts),
        *(module for part in parts for module in part),
    )


def head_norms(sizes: Sizes, names: str = "q_norm k_norm", **facts: Any) -> Iterator[Module]:
    query, key = names.split()
    yield norm("query_norm", f"self_attn.{query}", sizes.head_size, **facts)
    yield norm("key_norm", f"self_attn.{key}", sizes.head_size, **facts)


def llama_shell(
    config: Config, sizes: Sizes, stack: Layer | tuple[Layer, ...], ranks: RankForm, final_norm: Module | None = None
) -> DeclaredArchitecture:
    """Llama's embedding, final norm and head around the given layers."""
    final_norm = final_norm or norm("final_norm", "model.norm", sizes.width)
    return sizes.architecture(
        config, (sizes.embedding("model.embed_tokens"),), "model.layers", stack, final_norm, ranks
    )


def llama_terms(config: Config, sizes: Sizes, class_name: str, *, joined: bool = False) -> dict[str, Any]:
    return {
        "architecture": class_name,
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        **activation(config.text("hidden_act", "silu"), joined=joined),
        **rotary(config, sizes),
    }


def describe_llama(config: Config) -> DeclaredArchitecture:
    return _describe(config, Sizes.of(config).even())


def _describe(config: Config, sizes: Sizes) -> DeclaredArchitecture:
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    attention = sizes.attention("self_attn", SEPARATE_QKV, bias=attention_bias)
    terms = llama_terms(config, sizes, "LlamaForCausalLM") | {"attn_bias": attention_bias, "mlp_bias": mlp_bias}
    stack = llama_layer(sizes, attention, sizes.mlp("mlp", GATED_MLP, bias=mlp_bias))
    return llama_shell(config, sizes, stack, RankForm(terms, fp8_by_row=True))


MISTRAL_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def _describe_mistral(config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(**MISTRAL_DEFAULTS, sliding_window=4096)
    sizes = Sizes.of(config)
    llama = _describe(Config({**config.values, "attention_bias": False, "mlp_bias": False}), sizes)
    runnable = llama.runnable
    if config.has("layer_types"):  # transformers' Mistral would slide on every layer, so it loads these as Ministral
        runnable = replace(runnable, config={**runnable.config, "model_type": "ministral", "head_dim": sizes.head_size})
    warnings = window_warning(config, sizes, sliding_layers(config, sizes, range(sizes.layers)))
    return replace(llama, runnable=runnable, ranks=replace(llama.ranks, warnings=warnings))


def as_llama(config: Config) -> Config:
    """Translates the config of a remote-code family that kept Llama's settings into Llama's own."""
    kept = (
        *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "hidden_act"),
        *(
            "num_key_value_heads",
            "rms_norm_eps",
            "rope_theta",
            "rope_scaling",
            "rope_parameters",
            "tie_word_embeddings",
        ),
    )
    positions = config.count("max_position_embeddings model_max_length", 4096)
    settings = {key: config.values[key] for key in kept if config.has(key)}
    return config.translated("llama", "LlamaForCausalLM", max_position_embeddings=positions, **settings)


LLAMA = Family(
    "llama",
    "Llama",
    ("llama",),
    ("LlamaForCausalLM", "LLaMAForCausalLM"),
    describe_llama,
    runtimes("trtllm vllm engine sglang edge transformers"),
)
MISTRAL = Family(
    "mistral",
    "Mistral",
    ("mistral",),
    ("MistralForCausalLM",),
    _describe_mistral,
    runtimes("trtllm vllm engine sglang edge transformers"),
)
XVERSE = Family(
    "xverse",
    "XVERSE",
    ("xverse",),
    ("XverseForCausalLM",),
    lambda config: describe_llama(as_llama(config)),
    runtimes("engine sglang"),
    native=LLAMA,
)
