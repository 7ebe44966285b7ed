"""Mixtral, and Arctic, which puts a small dense MLP beside Mixtral's experts."""

from dataclasses import replace
from typing import Any

from ...architecture import Span
from ..family import Config, Family, runtimes
from .llama import MISTRAL_DEFAULTS, SEPARATE_QKV, llama_layer, llama_shell, llama_terms
from .parts import Sizes, norm, run_by_own_decoder
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import cannot_say, routing, window_warning
from .rope import UNSCALED, rope_settings

_MLP = "w1 w3 w2"
_RESIDUAL_NAMES = {
    "mlp_norm.shared": "residual_layernorm",
    "gate_proj.shared": "residual_mlp.fc",
    "up_proj.shared": "residual_mlp.gate",
    "down_proj.shared": "residual_mlp.proj",
}


def _terms(config: Config, sizes: Sizes, count: int, chosen: int, *, renormalises: bool) -> dict[str, Any]:
    terms = llama_terms(config, sizes, "MixtralForCausalLM", joined=True) | {"attn_bias": False, "mlp_bias": False}
    return terms | routing(count, chosen, renormalises=renormalises)


def _describe_mixtral(config: Config) -> DeclaredArchitecture:
    filled = config.with_defaults(**MISTRAL_DEFAULTS, rope_theta=1e6, rms_norm_eps=1e-5)
    sizes, count = Sizes.of(filled), config.count("num_local_experts num_experts", 8)
    stack = llama_layer(
        sizes, sizes.attention("self_attn", SEPARATE_QKV, bias=False), sizes.experts("block_sparse_moe", _MLP, count)
    )
    terms = _terms(filled, sizes, count, config.count("num_experts_per_tok", 2), renormalises=True)
    return replace(
        llama_shell(config, sizes, stack, RankForm(terms, warnings=window_warning(filled, sizes))), experts=count
    )


def _describe_arctic(config: Config) -> DeclaredArchitecture:
    config.require("Arctic", hidden_act="silu", sliding_window=None)
    rope_settings(config).require("Arctic", **UNSCALED)
    config = config.with_defaults(
        intermediate_size=14336, max_position_embeddings=4096, rope_theta=1e6, rms_norm_eps=1e-5
    )
    sizes, count, chosen = (
        Sizes.of(config),
        config.count("num_local_experts", 8),
        config.count("num_experts_per_tok", 1),
    )
    attention = [*sizes.attention("self_attn", SEPARATE_QKV, bias=False)]
    experts = [*sizes.experts("block_sparse_moe", _MLP, count)]
    if has_residual := config.flag("parallel_attn_mlp_res use_residual", False):
        experts.append(norm("mlp_norm", "residual_layernorm", sizes.width, expert="shared"))
        experts += sizes.mlp(
            "residual_mlp", _MLP, intermediate=Span("fixed_intermediate", sizes.width), expert="shared"
        )
    routed, plain = (
        llama_layer(sizes, attention, experts),
        llama_layer(sizes, attention, sizes.mlp("block_sparse_moe.mlp", _MLP)),
    )
    every = config.count("moe_layer_frequency", 2)
    stack = tuple(plain if (index + 1) % every else routed for index in range(sizes.layers))
    terms = _terms(config, sizes, count, chosen, renormalises=chosen > 1) | {"residual_mlp": has_residual}
    ranks = RankForm(terms | cannot_say("layers without experts", every > 1), _RESIDUAL_NAMES)
    return run_by_own_decoder(
        replace(llama_shell(config, sizes, stack, ranks), experts=count),
        norm="rms",
        epsilon=config.number("rms_norm_eps", 1e-5),
        positions="rotary",
        rope_base=rope_settings(config).number("rope_theta", 1e6),
        experts_per_token=chosen,
    )


MIXTRAL = Family(
    "mixtral",
    "Mixtral",
    ("mixtral",),
    ("MixtralForCausalLM",),
    _describe_mixtral,
    runtimes("trtllm vllm engine sglang transformers"),
)
ARCTIC = Family(
    "arctic",
    "Arctic",
    ("arctic",),
    ("ArcticForCausalLM",),
    _describe_arctic,
    runtimes("engine"),
    reference=None,
    has_rank_reference=False,
)
