"""Phi-3 and Phi-4, which store Llama's matrices fused; and Phi-3-small, which is another model altogether."""

from dataclasses import replace
from typing import Any

from ..family import Config, Family, RawTokenizer, runtimes
from .gpt2 import layer_norm
from .llama import llama_layer, llama_shell
from .parts import Sizes, layer, run_by_own_decoder
from .qwen import TIKTOKEN_PATTERN
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say, isclose_to, rotary, rotary_share, window_warning
from .rope import ORIGINAL, UNSCALED, checked_rope, rope_settings, rope_type

_LONG_ROPE_NAMES = ("longrope", "su", "yarn")  # Phi-3's configs have called it all three


def _rope_terms(config: Config, sizes: Sizes, *, is_partial: bool) -> dict[str, Any]:
    rope = rope_settings(config)
    if rope_type(rope) not in _LONG_ROPE_NAMES:
        rope.require("Phi-3", **UNSCALED)
        return rotary(config, sizes, is_partial=is_partial)
    renamed = {**rope.values, "rope_type": "longrope"}
    settings = {**config.values, "rope_scaling": renamed}
    rope = checked_rope(Config(settings).with_defaults(**{ORIGINAL: 4096}), sizes.head_size, is_partial=is_partial)
    has_own = rope.has("attention_factor") or not isclose_to(rope, "factor", sizes.positions / rope.count(ORIGINAL, 1))
    return {
        "position_embedding_type": "long_rope",
        "rotary_base": rope.number("rope_theta", 10000),
        ORIGINAL: rope.count(ORIGINAL, 1),
        **{f"longrope_scaling_{reach}_factors": rope.items(f"{reach}_factor") for reach in ("short", "long")},
        **rotary_share(config),
        **cannot_say("LongRoPE with a factor or attention_factor of its own", has_own),
    }


def _describe_phi3(config: Config) -> DeclaredArchitecture:
    filled = config.with_defaults(
        hidden_size=3072, intermediate_size=8192, vocab_size=32064, max_position_embeddings=4096
    )
    sizes = Sizes.of(filled)
    attention = sizes.attention("self_attn", "qkv_proj o_proj", bias=False)
    terms = {"architecture": "Phi3ForCausalLM", "norm_epsilon": config.number("rms_norm_eps", 1e-5)}
    terms |= activation(config.text("hidden_act", "silu"), joined=True) | _rope_terms(config, sizes, is_partial=True)
    ranks = RankForm(terms, pipelines=False, fp8_by_row=True, warnings=window_warning(filled, sizes))
    return llama_shell(
        config, sizes, llama_layer(sizes, attention, sizes.mlp("mlp", "gate_up_proj down_proj", joined=True)), ranks
    )


def _describe_small(config: Config) -> DeclaredArchitecture:
    config.require("Phi-3-small", hidden_act="gegelu", mup_use_scaling=True, rope_position_scale=1)
    sizes = Sizes.of(config.with_defaults(vocab_size=100352, max_position_embeddings=8192, tie_word_embeddings=True))
    sizes = replace(sizes, intermediate_size=config.count("ff_intermediate_size intermediate_size", 14336))
    stack = layer(
        layer_norm("attention_norm", "input_layernorm", sizes.width),
        layer_norm("mlp_norm", "post_attention_layernorm", sizes.width),
        *sizes.attention("self_attn", "query_key_value dense", bias=True, groups=sizes.kv_heads),
        *sizes.mlp("mlp", "up_proj down_proj", joined=True, bias=True, groups=sizes.intermediate_size),
        unfoldable=("gate_up_proj",),
    )
    rope = Config(config.section("rope_scaling rope_parameters"))
    shared = {  # TensorRT-LLM's names for these are the source's
        "gegelu_limit": config.number("gegelu_limit", 20),
        "mup_attn_multiplier": config.number("mup_attn_multiplier", 1),
        "mup_embedding_multiplier": config.number("mup_embedding_multiplier", 10),
        "mup_width_multiplier": config.number("mup_width_multiplier", 8),
        "mup_use_scaling": True,
        "blocksparse_block_size": config.count("blocksparse_block_size", 64),
        "blocksparse_num_local_blocks": config.count("blocksparse_num_local_blocks", 16),
        "blocksparse_homo_head_pattern": config.flag("blocksparse_homo_head_pattern", False),
        "dense_attention_every_n_layers": config.count("dense_attention_every_n_layers", 2),
    }
    base, stride = config.number("rope_embedding_base", 1e6), config.count("blocksparse_vert_stride", 8)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    terms = {
        "architecture": "Phi3SmallForCausalLM",
        "hidden_act": "gegelu",
        "norm_epsilon": epsilon,
        "rotary_pct": 1.0,
        "blocksparse_vertical_stride": stride,
        **shared,
        **_rope_terms(Config({**config.values, "rope_theta": base}), sizes, is_partial=False),
        **{f"longrope_{key}": rope.number(key, 1) for key in ("short_mscale", "long_mscale") if rope.values},
        **cannot_say("a mup_attn_multiplier other than 1", shared["mup_attn_multiplier"] != 1),
    }
    ranks = RankForm(terms, pipelines=False, has_plain_layers=False)
    model = llama_shell(config, sizes, stack, ranks, layer_norm("final_norm", "model.final_layernorm", sizes.width))
    return run_by_own_decoder(
        replace(model, intermediate_key=None),
        epsilon=epsilon,
        positions="rotary",
        rope_base=base,
        rope_factors=rope.items("short_factor"),  # the long ones start past any usual sample length
        rope_gain=rope.number("short_mscale", 1),
        score_scale=shared["mup_attn_multiplier"] / sizes.head_size,
        embedding_scale=shared["mup_embedding_multiplier"],
        logit_scale=1 / shared["mup_width_multiplier"],
        activation="gegelu",
        activation_limit=shared["gegelu_limit"],
        sparse_block=shared["blocksparse_block_size"],
        sparse_reach=shared["blocksparse_num_local_blocks"],
        sparse_stride=stride,
        sparse_by_head=not shared["blocksparse_homo_head_pattern"],
        dense_every=shared["dense_attention_every_n_layers"],
    )


PHI3 = Family(
    "phi3",
    "Phi-3",
    ("phi3",),
    ("Phi3ForCausalLM",),
    _describe_phi3,
    runtimes("trtllm vllm engine sglang transformers"),
)
PHI3_SMALL = Family(
    "phi3small",
    "Phi-3-small",
    ("phi3small",),
    ("Phi3SmallForCausalLM",),
    _describe_small,
    runtimes("engine sglang"),
    tokenizer=RawTokenizer("cl100k_base.tiktoken", TIKTOKEN_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), end=1),
    plain_head=True,
    reference=None,
    has_rank_reference=False,
)
