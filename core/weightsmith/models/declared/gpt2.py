"""GPT-2, and the families that kept its names: SantaCoder, StarCoder, Jais and GPT-J."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...architecture import Layer, Module
from ..config_checks import bad_value
from ..family import NOT_PACKED_IN_TRANSFORMERS, Config, Family, runtimes
from .parts import Sizes, layer, norm, run_by_own_decoder, table
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say

layer_norm = partial(norm, bias=True)
_CONV1D: dict[str, Any] = {"bias": True, "transposed": True}
_MASKS = dict.fromkeys((".attn.bias", ".attn.masked_bias"), "a causal mask, which every runtime rebuilds")


def _sizes(config: Config, *, one_kv_head: bool = False) -> Sizes:
    # transformers takes the common name of each size as well as GPT-2's own.
    width, heads = config.count("hidden_size n_embd", 768), config.count("num_attention_heads n_head", 12)
    config.require("GPT-2", add_cross_attention=False)
    return Sizes(
        width,
        config.count("num_hidden_layers n_layer", 12),
        heads,
        1 if one_kv_head else heads,
        width // heads,
        config.count("n_inner", 4 * width),
        config.count("vocab_size", 50257),
        config.count("max_position_embeddings n_positions", 1024),
        config.flag("tie_word_embeddings", True),
    ).even()


def _layer(sizes: Sizes, *modules: Module) -> Layer:
    return layer(
        layer_norm("attention_norm", "ln_1", sizes.width), layer_norm("mlp_norm", "ln_2", sizes.width), *modules
    )


def _shell(
    config: Config, sizes: Sizes, stack: Layer, ranks: RankForm, head: Module | None = None
) -> DeclaredArchitecture:
    tables = [sizes.embedding("transformer.wte")]
    if ranks.config["position_embedding_type"] == "learned_absolute":
        tables.append(table("position_embedding", "transformer.wpe", sizes.positions, sizes.width))
    final_norm = layer_norm("final_norm", "transformer.ln_f", sizes.width)
    return sizes.architecture(
        config, tuple(tables), "transformer.h", stack, final_norm, ranks, head, intermediate_key=("n_inner",)
    )


def gpt_terms(variant: str, epsilon: float, *, bias: bool = True) -> dict[str, Any]:
    return {"architecture": "GPTForCausalLM", "gpt_variant": variant, "norm_epsilon": epsilon, "bias": bias}


def _ranks(config: Config, sizes: Sizes, variant: str) -> RankForm:
    return RankForm(
        gpt_terms(variant, config.number("layer_norm_epsilon", 1e-5))
        | {"position_embedding_type": "learned_absolute"}
        | activation(config.text("activation_function", "gelu_new"))
        | ({} if config.flag("scale_attn_weights", True) else {"q_scaling": sizes.head_size**-0.5})
        | cannot_say("scale_attn_by_inverse_layer_idx", config.flag("scale_attn_by_inverse_layer_idx", False))
    )


def _describe_gpt2(config: Config) -> DeclaredArchitecture:
    sizes = _sizes(config)
    stack = _layer(
        sizes, *sizes.attention("attn", "c_attn c_proj", **_CONV1D), *sizes.mlp("mlp", "c_fc c_proj", **_CONV1D)
    )
    return _shell(config, sizes, stack, _ranks(config, sizes, "gpt2"))


def _describe_starcoder(config: Config) -> DeclaredArchitecture:
    sizes = _sizes(config, one_kv_head=config.flag("multi_query", True))
    attention = sizes.attention("attn", "c_attn c_proj", bias=True, groups=sizes.kv_heads)
    stack = _layer(sizes, *attention, *sizes.mlp("mlp", "c_fc c_proj", bias=True))
    return _shell(config, sizes, stack, _ranks(config, sizes, "starcoder"))


def _describe_santacoder(config: Config) -> DeclaredArchitecture:
    config.require("SantaCoder", attention_head_type="multiquery", scale_attn_by_inverse_layer_idx=False)
    sizes = _sizes(config, one_kv_head=True)
    *inputs, output = sizes.attention("attn", "q_attn kv_attn c_proj", **_CONV1D)
    joined = (replace(module, runs_as=("attn.c_attn",)) for module in inputs)
    stack = _layer(sizes, *joined, output, *sizes.mlp("mlp", "c_fc c_proj", **_CONV1D))
    native = config.translated(
        "gpt_bigcode",
        "GPTBigCodeForCausalLM",
        multi_query=True,
        n_embd=sizes.width,
        n_head=sizes.heads,
        n_layer=sizes.layers,
        n_inner=sizes.intermediate_size,
        n_positions=sizes.positions,
        vocab_size=sizes.vocabulary,
        tie_word_embeddings=sizes.tied,
        activation_function=config.text("activation_function", "gelu_new"),
        layer_norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        scale_attn_weights=config.flag("scale_attn_weights", True),
    )
    return _shell(native, sizes, stack, _ranks(config, sizes, "santacoder"))


def _describe_jais(config: Config) -> DeclaredArchitecture:
    config.require("Jais", position_embedding_type="alibi", activation_function="swiglu", alibi_scaling=None)
    config.require("Jais", scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    sizes = _sizes(config)
    attention = sizes.attention("attn", "c_attn c_proj", **_CONV1D)
    stack = _layer(sizes, *attention, *sizes.mlp("mlp", "c_fc2 c_fc c_proj", **_CONV1D))
    epsilon, embedding_scale = (
        config.number("layer_norm_epsilon", 1e-5),
        config.number("embeddings_scale mup_embeddings_scale", 1),
    )
    logit_scale = config.number(
        "width_scale", config.number("mup_output_alpha", 1) * config.number("mup_width_scale", 1)
    )
    extra_divisor = sizes.head_size**0.5 if config.flag("scale_qk_dot_by_d mup_scale_qk_dot_by_d", False) else 1
    terms = gpt_terms("jais", epsilon) | {
        "position_embedding_type": "alibi",
        "hidden_act": "swiglu",
        "q_scaling": extra_divisor,
        "embedding_scale": embedding_scale,
    }
    return run_by_own_decoder(
        _shell(
            config, sizes, stack, RankForm(terms, has_plain_layers=False, always_pads=True, head_factor=logit_scale)
        ),
        epsilon=epsilon,
        positions="alibi",
        score_scale=sizes.head_size**-0.5 / extra_divisor,
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
    )


def _describe_gptj(config: Config) -> DeclaredArchitecture:
    defaults = {"n_embd": 4096, "n_layer": 28, "n_head": 16, "n_positions": 2048, "vocab_size": 50400}
    sizes = _sizes(config.with_defaults(**defaults, tie_word_embeddings=False))
    stack = layer(
        layer_norm("attention_norm", "ln_1", sizes.width),
        *sizes.attention("attn", "q_proj k_proj v_proj out_proj", bias=False),
        *sizes.mlp("mlp", "fc_in fc_out", bias=True),
    )
    if (rotated := config.count("rotary_dim", 64)) % 2 or rotated > sizes.head_size:
        raise bad_value("rotary_dim", rotated, f"even, and at most the head size of {sizes.head_size}")
    terms = {
        "architecture": "GPTJForCausalLM",
        "position_embedding_type": "rope_gptj",
        "rotary_dim": rotated,
        "norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
        **activation(config.text("activation_function", "gelu_new")),
    }
    ranks = RankForm(terms, pipelines=False, adds_bias_on_every_rank=True)
    return _shell(config, sizes, stack, ranks, sizes.head(bias=True))


GPT2 = Family(
    "gpt2",
    "GPT-2",
    ("gpt2",),
    ("GPT2LMHeadModel",),
    _describe_gpt2,
    runtimes("vllm sglang engine transformers"),
    recognises=lambda config: not config.has("attention_head_type"),
    dropped=_MASKS,
)
STARCODER = Family(
    "gpt_bigcode",
    "StarCoder",
    ("gpt_bigcode",),
    ("GPTBigCodeForCausalLM",),
    _describe_starcoder,
    runtimes("vllm sglang engine transformers"),
    unloadable=NOT_PACKED_IN_TRANSFORMERS,
    dropped=_MASKS,
)
SANTACODER = Family(
    "santacoder",
    "SantaCoder",
    ("gpt2",),
    ("GPT2LMHeadCustomModel",),
    _describe_santacoder,
    runtimes("engine"),
    native=STARCODER,
    dropped=_MASKS,
    reference="TensorRT-LLM",
)
JAIS = Family(
    "jais",
    "Jais",
    ("jais",),
    ("JAISLMHeadModel",),
    _describe_jais,
    runtimes("engine"),
    dropped=_MASKS | {"relative_pe.slopes": "ALiBi's slopes, which every runtime rebuilds"},
    reference="TensorRT-LLM",
)
GPTJ = Family(
    "gptj",
    "GPT-J",
    ("gptj",),
    ("GPTJForCausalLM",),
    _describe_gptj,
    runtimes("vllm sglang engine transformers"),
    dropped=_MASKS,
)
