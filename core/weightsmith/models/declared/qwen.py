"""Qwen 1, 2, 2.5 and 3, with and without experts."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...architecture import Module, Span
from ..config_checks import bad_value
from ..family import Config, Family, RawTokenizer, runtimes
from .llama import GATED_MLP, SEPARATE_QKV, head_norms, llama_layer, llama_shell, llama_terms
from .parts import Sizes, linear, stored_as
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import cannot_say, routing, sliding_layers, window_warning

_DEFAULTS = {"vocab_size": 151936, "max_position_embeddings": 32768, "use_sliding_window": False}
_DENSE_DEFAULTS = _DEFAULTS | {"intermediate_size": 22016, "num_key_value_heads": 32}
_MOE_DEFAULTS = {
    2: {"intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts_per_tok": 4},
    3: {"intermediate_size": 6144, "num_key_value_heads": 4, "num_experts_per_tok": 8},
}
_CLASSES = {
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
TIKTOKEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _has_bias(config: Config) -> bool:
    """Whether Q, K and V have biases. Of Qwen2's classes, only the one with experts can do without them."""
    return config.values.get("model_type") != "qwen2_moe" or config.flag("qkv_bias", True)


def _window_warning(config: Config, sizes: Sizes, kind: str) -> tuple[str, ...]:
    slides, first, layers = (
        config.flag("use_sliding_window", False),
        config.values.get("max_window_layers", 28),
        sizes.layers,
    )
    if type(first) is not int or first < 0:
        raise bad_value("max_window_layers", first, "a whole number")
    usual = {"qwen2_moe": range(0, min(first, layers), 2), "qwen3_moe": range(layers)}.get(kind, range(first, layers))
    window = config.with_defaults(sliding_window=4096) if slides else Config({**config.values, "sliding_window": None})
    return window_warning(window, sizes, sliding_layers(window, sizes, usual))


def _attention(config: Config, sizes: Sizes, generation: int) -> list[Module]:
    if generation == 2:
        return [*sizes.attention("self_attn", SEPARATE_QKV, bias=_has_bias(config), out_bias=False)]
    return [*sizes.attention("self_attn", SEPARATE_QKV, bias=config.flag("attention_bias", False)), *head_norms(sizes)]


def _ranks(config: Config, sizes: Sizes, kind: str, **more: Any) -> RankForm:
    has_head_norms = kind.startswith("qwen3")
    terms = llama_terms(config, sizes, _CLASSES[kind], joined=kind.endswith("moe")) | {
        "qwen_type": kind,
        "seq_length": 8192,  # required, and read only by Qwen 1
        "attn_bias": not has_head_norms and _has_bias(config),
        **cannot_say("Qwen3's attention_bias", has_head_norms and config.flag("attention_bias", False)),
        **more,
    }
    by_head = has_head_norms and sizes.heads == sizes.kv_heads
    return RankForm(
        terms, has_plain_layers=not has_head_norms, qkv_by_head=by_head, warnings=_window_warning(config, sizes, kind)
    )


def describe_dense(generation: int, config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(**_DENSE_DEFAULTS, **({"head_dim": 128} if generation == 3 else {}))
    sizes = Sizes.of(config)
    stack = llama_layer(sizes, _attention(config, sizes, generation), sizes.mlp("mlp", GATED_MLP))
    return llama_shell(config, sizes, stack, _ranks(config, sizes, f"qwen{generation}"))


def _describe_moe(generation: int, config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(**_DEFAULTS, **_MOE_DEFAULTS[generation], hidden_size=2048, num_hidden_layers=24)
    dense = Span("fixed_intermediate", config.count("intermediate_size", 0))
    sizes = replace(
        Sizes.of(config), intermediate_size=config.count("moe_intermediate_size", {2: 1408, 3: 768}[generation])
    )
    count = config.count("num_experts num_local_experts", {2: 60, 3: 128}[generation])
    shared = Span("fixed_intermediate", config.count("shared_expert_intermediate_size", 5632) if generation == 2 else 0)
    experts = [*sizes.experts("mlp", GATED_MLP, count)]
    if shared.size:
        experts.append(linear("shared_gate", "mlp.shared_expert_gate", sizes.hidden, Span("whole", 1)))
        experts += sizes.mlp("mlp.shared_expert", GATED_MLP, intermediate=shared, expert="shared")
    attention = _attention(config, sizes, generation)
    routed = llama_layer(sizes, attention, experts)
    plain = llama_layer(sizes, attention, sizes.mlp("mlp", GATED_MLP, intermediate=dense))
    step, exceptions = config.count("decoder_sparse_step", 1), config.items("mlp_only_layers")
    if not all(type(index) is int for index in exceptions):
        raise bad_value("mlp_only_layers", exceptions, "a list of layers' numbers")
    stack = tuple(plain if index in exceptions or (index + 1) % step else routed for index in range(sizes.layers))

    terms = routing(count, config.count("num_experts_per_tok", 1), renormalises=config.flag("norm_topk_prob", False))
    terms |= {"intermediate_size": dense.size, "moe_shared_expert_intermediate_size": shared.size}
    ranks = _ranks(
        config, sizes, f"qwen{generation}_moe", **terms, **cannot_say("layers without experts", plain in stack)
    )
    model = llama_shell(config, sizes, stack, replace(ranks, intermediate_key="moe_intermediate_size"))
    return replace(model, experts=count, intermediate_key=("moe_intermediate_size",))


def _describe_first(config: Config) -> DeclaredArchitecture:
    """Declares Qwen 1, which computes what Qwen2 does up to `seq_length` tokens.

    Past that length, Qwen 1 rescales its RoPE and its queries.
    """
    config.require("Qwen 1", no_bias=True, rotary_pct=1.0, scale_attn_weights=True)
    heads, length = config.count("num_attention_heads", 32), config.count("seq_length", 8192)
    native = config.translated(
        "qwen2",
        "Qwen2ForCausalLM",
        hidden_size=config.count("hidden_size", 4096),
        intermediate_size=config.count("intermediate_size", 22016) // 2,
        num_hidden_layers=config.count("num_hidden_layers", 32),
        num_attention_heads=heads,
        num_key_value_heads=heads,
        vocab_size=config.count("vocab_size", 151936),
        max_position_embeddings=length,
        rms_norm_eps=config.number("layer_norm_epsilon", 1e-6),
        rope_theta=config.number("rotary_emb_base", 10000),
        tie_word_embeddings=config.flag("tie_word_embeddings", False),
    )
    model = describe_dense(2, native)
    terms = {"architecture": "QWenForCausalLM", "qwen_type": "qwen", "seq_length": length}
    return stored_as(
        model,
        "transformer.h",
        {
            "embedding": "transformer.wte",
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "attention_out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "gate_proj": "mlp.w2",
            "up_proj": "mlp.w1",
            "down_proj": "mlp.c_proj",
            "final_norm": "transformer.ln_f",
        },
        ranks=replace(model.ranks, config={**model.ranks.config, **terms}),
        intermediate_factor=2,
        notes=(f"Rank files and --native keep Qwen 1's context at {length} tokens, without its extension past that.",),
    )


def _family(kind: str, title: str, generation: int, served_by: str) -> Family:
    describe = partial(_describe_moe if kind.endswith("moe") else describe_dense, generation)
    has_reference = not kind.endswith("moe")
    return Family(
        kind, title, (kind,), (_CLASSES[kind],), describe, runtimes(served_by), has_rank_reference=has_reference
    )


QWEN2 = _family("qwen2", "Qwen2", 2, "trtllm vllm engine sglang edge transformers")
QWEN3 = _family("qwen3", "Qwen3", 3, "trtllm vllm engine sglang edge transformers")
QWEN2_MOE = _family("qwen2_moe", "Qwen2-MoE", 2, "trtllm vllm engine sglang transformers")
QWEN3_MOE = _family("qwen3_moe", "Qwen3-MoE", 3, "trtllm vllm engine sglang edge transformers")
QWEN = Family(
    "qwen",
    "Qwen 1",
    ("qwen",),
    ("QWenLMHeadModel",),
    _describe_first,
    runtimes("engine sglang"),
    recognises=lambda config: not config.has("visual"),
    native=QWEN2,
    tokenizer=RawTokenizer("qwen.tiktoken", TIKTOKEN_PATTERN.replace("DIGITS", r"\p{N}"), end=0),
    has_rank_reference=False,
)
