from typing import get_args

from ..architecture import Architecture, Feed, Span, linear, norm, table
from ..recipe import RuntimeName
from .family import Config, Family
from .rank_terms import RankTerms


def _describe(config: Config) -> Architecture:
    hidden = Span("whole", config.count("hidden_size", 4096))
    inner = Span("inner", config.count("intermediate_size", 11008))
    heads = config.count("num_attention_heads", 32)
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", hidden.size // heads)
    queries, keys = Span("heads", heads * head_size), Span("kv_heads", kv_heads * head_size)
    vocabulary = config.count("vocab_size", 32000)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)

    ranks = RankTerms(
        architecture="LlamaForCausalLM",
        position_embedding_type="rope_gpt_neox",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        attn_bias=attention_bias,
        mlp_bias=mlp_bias,
    )
    ranks.activation(config.text("hidden_act", "silu"))
    ranks.rotary(config)
    return Architecture(
        hidden=hidden.size,
        layers=config.count("num_hidden_layers", 32),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        inner=inner.size,
        vocabulary=vocabulary,
        positions=config.count("max_position_embeddings", 2048),
        tied=config.flag("tie_word_embeddings", False),
        embeddings=(table("embedding", "model.embed_tokens", vocabulary, hidden.size),),
        layer=(
            norm("attention_norm", "input_layernorm", hidden.size),
            linear("query", "self_attn.q_proj", hidden, queries, bias=attention_bias),
            linear("key", "self_attn.k_proj", hidden, keys, bias=attention_bias),
            linear("value", "self_attn.v_proj", hidden, keys, bias=attention_bias),
            linear("attention_out", "self_attn.o_proj", queries, hidden, bias=attention_bias),
            norm("mlp_norm", "post_attention_layernorm", hidden.size),
            linear("mlp_activated", "mlp.gate_proj", hidden, inner, bias=mlp_bias),
            linear("mlp_linear", "mlp.up_proj", hidden, inner, bias=mlp_bias),
            linear("mlp_out", "mlp.down_proj", inner, hidden, bias=mlp_bias),
        ),
        feeds=(
            Feed(("query", "key", "value"), "attention_norm"),
            Feed(("attention_out",), "value"),
            Feed(("mlp_activated", "mlp_linear"), "mlp_norm"),
            Feed(("mlp_out",), "mlp_linear"),
        ),
        final_norm=norm("final_norm", "model.norm", hidden.size),
        layers_path="model.layers",
        attention_path="self_attn",
        inner_key="intermediate_size",
        rank_config=ranks.keys,
        rank_problems=tuple(ranks.problems),
    )


LLAMA = Family(
    name="llama",
    title="Llama",
    model_type="llama",
    classes=("LlamaForCausalLM", "LLaMAForCausalLM"),
    describe=_describe,
    runtimes=frozenset(get_args(RuntimeName)),
    optional_prefix="model.",
    dropped={".rotary_emb.inv_freq": "a rotary table, which every runtime rebuilds"},
)
