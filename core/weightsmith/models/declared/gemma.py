"""Gemma 1, 2 and 3. Their norms store the gain minus 1."""

from dataclasses import replace
from functools import partial
from typing import Any

from ..config_checks import bad_value
from ..family import Config, Family, runtimes
from .llama import GATED_MLP, SEPARATE_QKV, head_norms, llama_shell
from .parts import Sizes, layer, norm
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say, rotary, sliding_layers, window_warning
from .rope import checked_rope, rope_type

_SMALL = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8}
_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"num_key_value_heads": 16},
    2: _SMALL | {"sliding_window": 4096, "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
    3: _SMALL | {"sliding_window": 4096, "vocab_size": 262208, "max_position_embeddings": 131072},
}
_COMMON = {"vocab_size": 256000, "head_dim": 256, "num_key_value_heads": 4, "max_position_embeddings": 8192}
_RANK_NAMES = {
    "attention_out_norm": "post_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


def describe_gemma(generation: int, config: Config) -> DeclaredArchitecture:
    config.require("Gemma", use_bidirectional_attention=False)
    filled = config.with_defaults(**_COMMON | _DEFAULTS[generation], tie_word_embeddings=True)
    sizes = Sizes.of(filled).even() if generation > 1 else Sizes.of(filled)
    every = {1: 1, 2: 2, 3: config.count("sliding_window_pattern", 6)}[generation]
    sliding = sliding_layers(filled, sizes, (index for index in range(sizes.layers) if (index + 1) % every))
    if sliding and not filled.has("sliding_window"):
        raise bad_value("sliding_window", None, "a whole number above zero")
    gemma_norm = partial(norm, size=sizes.width, offset=1)
    modules = [
        gemma_norm("attention_norm", "input_layernorm"),
        *sizes.attention("self_attn", SEPARATE_QKV, bias=config.flag("attention_bias", False)),
        *(head_norms(sizes, offset=1) if generation == 3 else ()),
        gemma_norm("mlp_norm" if generation == 1 else "attention_out_norm", "post_attention_layernorm"),
        *sizes.mlp("mlp", GATED_MLP),
    ]
    if generation > 1:
        modules += [gemma_norm(role, _RANK_NAMES[role]) for role in ("mlp_norm", "mlp_out_norm")]
    ranks = RankForm(
        _rank_terms(generation, filled, sizes),
        _RANK_NAMES if generation > 1 else {},
        has_plain_layers=generation == 1,
        fp8_by_row=generation == 1,
        qkv_by_head=generation == 3 and sizes.heads == sizes.kv_heads,
        splits_embedding=True,
        warnings=window_warning(filled, sizes, sliding),
    )
    return llama_shell(config, sizes, layer(*modules), ranks, gemma_norm("final_norm", "model.norm"))


def _rank_terms(generation: int, config: Config, sizes: Sizes) -> dict[str, Any]:
    terms = {
        "architecture": f"Gemma{generation if generation > 1 else ''}ForCausalLM",
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        "attn_bias": config.flag("attention_bias", False),
        **activation(config.text("hidden_act" if generation == 1 else "hidden_activation", "gelu")),
    }
    if generation > 1:
        terms["query_pre_attn_scalar"] = config.count("query_pre_attn_scalar", 256)
        terms |= {key: config.number(key, 0) or None for key in ("final_logit_softcapping", "attn_logit_softcapping")}
    if generation < 3:
        return terms | rotary(config, sizes)
    kinds, by_kind = config.items("layer_types"), Config(config.section("rope_parameters"))
    every = kinds.index("full_attention") + 1 if "full_attention" in kinds else sizes.layers + 1
    every = every if kinds else config.count("sliding_window_pattern", 6)
    is_regular = all((kind == "full_attention") == (number % every == 0) for number, kind in enumerate(kinds, start=1))
    full = (
        {"rope_theta": config.number("rope_theta", 1e6)}
        | by_kind.section("full_attention")
        | config.section("rope_scaling")
    )
    local = checked_rope(Config({"rope_parameters": by_kind.section("sliding_attention")}), sizes.head_size)
    return terms | {
        **rotary(Config({"rope_parameters": full, "max_position_embeddings": sizes.positions}), sizes),
        "rope_local_base_freq": local.number("rope_theta", config.number("rope_local_base_freq", 10000)),
        "sliding_window": config.count("sliding_window", 4096),
        **dict.fromkeys(("sliding_window_pattern", "_sliding_window_pattern"), every),  # older and newer releases
        **cannot_say("this order of layer_types", not is_regular),
        **cannot_say("rope scaling on the sliding layers", rope_type(local) != "default"),
    }


GEMMA = Family(
    "gemma",
    "Gemma",
    ("gemma",),
    ("GemmaForCausalLM",),
    partial(describe_gemma, 1),
    runtimes("vllm engine sglang transformers"),
    plain_head=True,
)
GEMMA2 = replace(
    GEMMA,
    name="gemma2",
    title="Gemma 2",
    model_types=("gemma2",),
    classes=("Gemma2ForCausalLM",),
    describe=partial(describe_gemma, 2),
)
GEMMA3 = Family(
    "gemma3",
    "Gemma 3",
    ("gemma3_text",),
    ("Gemma3ForCausalLM",),
    partial(describe_gemma, 3),
    runtimes("trtllm vllm engine sglang transformers"),
    plain_head=True,
    has_rank_reference=False,
)
