from functools import partial

from ..architecture import Architecture, Feed, Span, linear, norm, table
from .family import Config, Family
from .rank_terms import RankTerms

_conv1d = partial(linear, bias=True, transposed=True)
_layer_norm = partial(norm, bias=True)


def _describe(config: Config) -> Architecture:
    # transformers takes the common name of each size as well as GPT-2's own.
    width = config.count("hidden_size", config.count("n_embd", 768))
    heads = config.count("num_attention_heads", config.count("n_head", 12))
    positions = config.count("max_position_embeddings", config.count("n_positions", 1024))
    vocabulary = config.count("vocab_size", 50257)
    hidden, queries, keys = Span("whole", width), Span("heads", width), Span("kv_heads", width)
    inner = Span("inner", config.count("n_inner", 4 * width))

    ranks = RankTerms(
        architecture="GPTForCausalLM",
        gpt_variant="gpt2",
        position_embedding_type="learned_absolute",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        bias=True,
    )
    ranks.activation(config.text("activation_function", "gelu_new"))
    if not config.flag("scale_attn_weights", True):
        ranks.keys["q_scaling"] = (width // heads) ** -0.5
    if config.flag("scale_attn_by_inverse_layer_idx", False):
        ranks.cannot_say("scale_attn_by_inverse_layer_idx")
    return Architecture(
        hidden=width,
        layers=config.count("num_hidden_layers", config.count("n_layer", 12)),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        inner=inner.size,
        vocabulary=vocabulary,
        positions=positions,
        tied=config.flag("tie_word_embeddings", True),
        embeddings=(
            table("embedding", "transformer.wte", vocabulary, width),
            table("position_embedding", "transformer.wpe", positions, width),
        ),
        layer=(
            _layer_norm("attention_norm", "ln_1", width),
            _conv1d("qkv", "attn.c_attn", hidden, queries, keys, keys),
            _conv1d("attention_out", "attn.c_proj", queries, hidden),
            _layer_norm("mlp_norm", "ln_2", width),
            _conv1d("mlp_activated", "mlp.c_fc", hidden, inner),
            _conv1d("mlp_out", "mlp.c_proj", inner, hidden),
        ),
        feeds=(
            Feed(("qkv",), "attention_norm"),
            Feed(("attention_out",), "qkv"),
            Feed(("mlp_activated",), "mlp_norm"),
            Feed(("mlp_out",), None),
        ),
        final_norm=_layer_norm("final_norm", "transformer.ln_f", width),
        layers_path="transformer.h",
        attention_path="attn",
        inner_key="n_inner",
        rank_config=ranks.keys,
        rank_problems=tuple(ranks.problems),
    )


GPT2 = Family(
    name="gpt2",
    title="GPT-2",
    model_type="gpt2",
    classes=("GPT2LMHeadModel",),
    describe=_describe,
    runtimes=frozenset({"vllm", "sglang", "trtllm-engine", "transformers"}),
    optional_prefix="transformer.",
    dropped=dict.fromkeys((".attn.bias", ".attn.masked_bias"), "a causal mask, which every runtime rebuilds"),
)
