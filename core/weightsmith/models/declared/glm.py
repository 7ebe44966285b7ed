"""GLM-10B, ChatGLM-6B, ChatGLM2 and 3, and GLM-4. Most share one model_type, so their settings tell them apart."""

from functools import partial
from typing import Any

from ...architecture import Role
from ...recipe import VariantName
from ..family import Config, Family, RawTokenizer, runtimes
from .gpt2 import layer_norm
from .llama import SEPARATE_QKV, llama_layer, llama_shell
from .parts import Sizes, layer, run_by_own_decoder, stored_as, table
from .qwen import TIKTOKEN_PATTERN
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, rotary

_SMALLEST_GLM4_VOCABULARY = 100_000  # ChatGLM2 and 3 have 65,024 tokens, and GLM-4 has 151,552
_CHATGLM2_ROPE_RATIO = 16  # of its 32K model; ChatGLM3's long models have 50 and 500
_RESIDUAL_SCALE = 56**0.5  # ChatGLM-6B's code fixes it, whatever the number of layers
_PROMPTED = (
    "This model reads its prompt in both directions. The first half of each sample is taken for the prompt, "
    "so its perplexity says little; KL and top-1 hold."
)


def _terms(version: VariantName, epsilon: float, *, qkv_bias: bool = True) -> dict[str, Any]:
    is_early = version in ("glm", "chatglm")
    return {
        "architecture": "ChatGLMForCausalLM",
        "chatglm_version": version,
        "norm_epsilon": epsilon,
        "add_qkv_bias": qkv_bias,
        "add_bias_linear": is_early,
        "rmsnorm": not is_early,
        "rotary_pct": 0.5,
        "apply_query_key_layer_scaling": False,
        "apply_residual_connection_post_layernorm": False,
    }


def _describe_native(config: Config, version: VariantName = "glm4") -> DeclaredArchitecture:
    defaults = {"intermediate_size": 13696, "num_hidden_layers": 40, "num_key_value_heads": 2, "head_dim": 128}
    config = config.with_defaults(
        **defaults, vocab_size=151552, max_position_embeddings=131072, partial_rotary_factor=0.5
    )
    sizes, bias = Sizes.of(config), config.flag("attention_bias", True)
    attention = sizes.attention("self_attn", SEPARATE_QKV, bias=bias, out_bias=False)
    terms = _terms(version, config.number("rms_norm_eps", 1.5625e-7), qkv_bias=bias)
    terms |= rotary(config, sizes, "rope_gptj", is_partial=True)
    terms |= activation(config.text("hidden_act", "silu"), joined=True)
    stack = llama_layer(sizes, attention, sizes.mlp("mlp", "gate_up_proj down_proj", joined=True))
    return llama_shell(config, sizes, stack, RankForm(terms, pipelines=False, fp8_by_row=True))


def _describe_later(version: VariantName, config: Config) -> DeclaredArchitecture:
    config.require("ChatGLM", rmsnorm=True, add_bias_linear=False, post_layer_norm=True)
    config.require("ChatGLM", apply_residual_connection_post_layernorm=False, pre_seq_len=None)
    heads, ratio = config.count("num_attention_heads", 32), config.number("rope_ratio", 1)
    is_grouped, stretches = config.flag("multi_query_attention", False), version == "chatglm2" and ratio > 1
    native = config.translated(
        "glm",
        "GlmForCausalLM",
        hidden_size=config.count("hidden_size", 4096),
        intermediate_size=config.count("ffn_hidden_size", 13696),
        num_hidden_layers=config.count("num_layers", 28),
        num_attention_heads=heads,
        num_key_value_heads=config.count("multi_query_group_num", 1) if is_grouped else heads,
        head_dim=config.count("kv_channels", 128),
        vocab_size=config.count("padded_vocab_size", 65024),
        max_position_embeddings=config.count("seq_length", 2048),
        rms_norm_eps=config.number("layernorm_epsilon", 1e-5),
        attention_bias=config.flag("add_qkv_bias", False),
        tie_word_embeddings=False,
        rope_theta=10000.0 if stretches else 10000.0 * ratio,
        rope_scaling={"rope_type": "linear", "factor": ratio} if stretches else None,
    )
    paths: dict[Role, str] = {
        "embedding": "transformer.embedding.word_embeddings",
        "qkv": "self_attention.query_key_value",
        "attention_out": "self_attention.dense",
        "gate_up_proj": "mlp.dense_h_to_4h",
        "down_proj": "mlp.dense_4h_to_h",
        "final_norm": "transformer.encoder.final_layernorm",
        "head": "transformer.output_layer",
    }
    meaning = "divides the positions" if stretches else "multiplies the rotary base"
    note = f"Read as {version}, in which rope_ratio {meaning}. --variant chatglm2 or chatglm3 says otherwise."
    notes = (note,) if ratio > 1 and version != "glm4" else ()
    model = _describe_native(native.with_defaults(pad_token_id=None), version)
    return stored_as(model, "transformer.encoder.layers", paths, intermediate_key=("ffn_hidden_size",), notes=notes)


def _describe_early(version: VariantName, config: Config) -> DeclaredArchitecture:
    config.require("GLM", position_encoding_2d=True, block_position_encoding=True, relative_encoding=False)
    config.require("GLM", attention_scale=1, pre_seq_len=None)
    is_chat, epsilon = version == "chatglm", config.number("layernorm_epsilon", 1e-5)
    width, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    sizes = Sizes(
        width=width,
        layers=config.count("num_layers", 28),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        intermediate_size=config.count("inner_hidden_size", 4 * width),
        vocabulary=config.count("vocab_size", 130528),
        positions=config.count("max_sequence_length", 2048),
        tied=True,
    ).even()
    stack = layer(
        layer_norm("attention_norm", "input_layernorm", width),
        layer_norm("mlp_norm", "post_attention_layernorm", width),
        *sizes.attention("attention", "query_key_value dense", bias=True, groups=heads if is_chat else 1),
        *sizes.mlp("mlp", "dense_h_to_4h dense_4h_to_h", bias=True),
        unfoldable=("attention_norm", "mlp_norm") if is_chat else (),
    )
    tables = [sizes.embedding("transformer.word_embeddings" if is_chat else "word_embeddings")]
    if not is_chat:
        tables.append(table("position_embedding", "transformer.position_embeddings", sizes.positions + 1, width))
        tables.append(table("block_embedding", "transformer.block_position_embeddings", sizes.positions + 1, width))
    terms = _terms(version, epsilon) | {
        "hidden_act": "gelu",
        "position_embedding_type": "chatglm" if is_chat else "learned_absolute",
    }
    ranks = RankForm(terms, pipelines=False, has_plain_layers=False, qkv_by_head=is_chat)
    final_norm = layer_norm("final_norm", "transformer.final_layernorm", width)
    return run_by_own_decoder(
        sizes.architecture(
            config,
            tuple(tables),
            "transformer.layers",
            stack,
            final_norm,
            ranks,
            intermediate_key=None,
            notes=(_PROMPTED,),
        ),
        epsilon=epsilon,
        activation="gelu_pytorch_tanh",
        has_prompt=True,
        positions="rotary_2d" if is_chat else "tables",
        residual_scale=_RESIDUAL_SCALE if is_chat else None,
    )


def _version_of(config: Config) -> VariantName | None:
    if config.values.get("model_type") == "glm":
        return "glm" if config.has("num_layers") or config.has("block_position_encoding") else None
    if config.has("vision_config"):
        return None
    if config.has("position_encoding_2d") or config.has("inner_hidden_size"):
        return "chatglm"
    if config.count("padded_vocab_size", 65024) >= _SMALLEST_GLM4_VOCABULARY:
        return "glm4"
    ratio = config.number("rope_ratio", 1)
    is_second = 1 < ratio <= _CHATGLM2_ROPE_RATIO or (ratio == 1 and config.count("seq_length", 2048) == 32768)
    return "chatglm2" if is_second else "chatglm3"


GLM4_NATIVE = Family(
    "glm4",
    "GLM-4 (transformers' form)",
    ("glm",),
    ("GlmForCausalLM",),
    _describe_native,
    runtimes("vllm engine transformers"),
    recognises=lambda config: _version_of(config) is None,
)


def _family(version: VariantName, title: str, tokenizer: RawTokenizer) -> Family:
    is_early = version in ("glm", "chatglm")
    return Family(
        version,
        title,
        ("chatglm", "glm"),
        ("ChatGLMModel", "ChatGLMForConditionalGeneration", "GLMModel", "GLMForConditionalGeneration"),
        partial(_describe_early if is_early else _describe_later, version),
        runtimes("engine" if is_early else "vllm sglang engine"),
        recognises=lambda config: _version_of(config) == version,
        variant=version,
        native=None if is_early else GLM4_NATIVE,
        spellings=(("", "glm."), ("transformer.", "")),
        tokenizer=tokenizer,
        reference=None if is_early else "TensorRT-LLM",
    )


GLMS = (
    _family("glm", "GLM-10B", RawTokenizer("cog-pretrain.model")),
    _family("chatglm", "ChatGLM-6B", RawTokenizer("ice_text.model", newline="<n>")),
    _family("chatglm2", "ChatGLM2", RawTokenizer("tokenizer.model", start=(1, 3))),
    _family("chatglm3", "ChatGLM3", RawTokenizer("tokenizer.model", start=(1, 3))),
    _family(
        "glm4",
        "GLM-4",
        RawTokenizer("tokenizer.model", TIKTOKEN_PATTERN.replace("DIGITS", r"\p{N}{1,3}"), (2, 4), end=0),
    ),
    GLM4_NATIVE,
)
