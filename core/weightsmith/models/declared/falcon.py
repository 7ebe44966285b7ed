"""Falcon: 7B, 40B, the RW models with ALiBi, and the RefinedWeb configs that they were first published with."""

from ...architecture import Role
from ..family import NOT_PACKED_IN_TRANSFORMERS, Config, Family, runtimes
from .gpt2 import layer_norm
from .parts import Sizes, layer
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say, epsilon_warning, rotary


def _describe(config: Config) -> DeclaredArchitecture:
    width, heads = config.count("n_embed hidden_size", 4544), config.count("num_attention_heads", 71)
    is_new, is_parallel = config.flag("new_decoder_architecture", False), config.flag("parallel_attn", True)
    if is_new:
        config.require("Falcon's new decoder", parallel_attn=True)
    has_alibi, bias = config.flag("alibi", False), config.flag("bias", False)
    sizes = Sizes(
        width,
        config.count("num_hidden_layers", 32),
        heads,
        config.count("num_kv_heads", heads) if is_new else 1 if config.flag("multi_query", True) else heads,
        width // heads,
        config.count("ffn_hidden_size", 4 * width),
        config.count("vocab_size", 65024),
        config.count("max_position_embeddings", 2048),
        config.flag("tie_word_embeddings", True),
    ).even()
    if not is_new and config.count("num_ln_in_parallel_attn", 1) != 1:
        config.require("Falcon's old decoder", num_ln_in_parallel_attn=1)
    has_two_norms = is_new and config.count("num_ln_in_parallel_attn", 2) == 2
    norms: dict[Role, str] = {"attention_norm": "ln_attn" if has_two_norms else "input_layernorm"}
    if has_two_norms or not is_parallel:
        norms["mlp_norm"] = "ln_mlp" if has_two_norms else "post_attention_layernorm"
    stack = layer(
        *(layer_norm(role, path, width) for role, path in norms.items()),
        *sizes.attention("self_attention", "query_key_value dense", bias=bias, groups=sizes.kv_heads),
        *sizes.mlp("mlp", "dense_h_to_4h dense_4h_to_h", bias=bias),
    )
    terms = {
        "architecture": "FalconForCausalLM",
        "bias": bias,
        "parallel_attention": is_parallel,
        "new_decoder_architecture": is_new,
        "num_ln_in_parallel_attn": len(norms) if is_new else None,
        "norm_epsilon": config.number("layer_norm_epsilon", 1e-5),
        **activation(config.text("activation", "gelu")),
        **({"position_embedding_type": "alibi_with_scale"} if has_alibi else rotary(config, sizes)),
    }
    terms |= cannot_say("Falcon's rope scaling", terms.get("rotary_scaling"))
    ranks = RankForm(
        terms,
        {"mlp_norm": "mlp_layernorm"} if has_two_norms else {},
        splits=not (bias and is_parallel),  # every GPU would add the biases before the one sum over them
        has_plain_layers=not has_alibi,
        warnings=epsilon_warning(config.number("layer_norm_epsilon", 1e-5)),
    )
    embedding, final_norm = (
        sizes.embedding("transformer.word_embeddings"),
        layer_norm("final_norm", "transformer.ln_f", width),
    )
    return sizes.architecture(config, (embedding,), "transformer.h", stack, final_norm, ranks, intermediate_key=None)


def _describe_refined_web(config: Config) -> DeclaredArchitecture:
    heads, is_new = config.count("n_head num_attention_heads", 8), config.has("n_head_kv")
    return _describe(
        config.translated(
            "falcon",
            "FalconForCausalLM",
            hidden_size=config.count("n_embed hidden_size", 64),
            num_hidden_layers=config.count("n_layer num_hidden_layers", 2),
            num_attention_heads=heads,
            num_kv_heads=config.count("n_head_kv", heads),
            new_decoder_architecture=is_new,
            vocab_size=config.count("vocab_size", 250880),
            layer_norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
            parallel_attn=config.flag("parallel_attn", is_new),
            tie_word_embeddings=config.flag("tie_word_embeddings", True),
            **{key: config.flag(key, False) for key in ("multi_query", "alibi", "bias")},
        )
    )


FALCON = Family(
    "falcon",
    "Falcon",
    ("falcon",),
    ("FalconForCausalLM",),
    _describe,
    runtimes("vllm engine transformers"),
    unloadable=NOT_PACKED_IN_TRANSFORMERS,
)
REFINED_WEB = Family(
    "falcon",
    "Falcon (RefinedWeb)",
    ("RefinedWeb", "RefinedWebModel"),
    ("RWForCausalLM",),
    _describe_refined_web,
    runtimes("engine"),
    native=FALCON,
)
