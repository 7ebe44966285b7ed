"""StableLM, which computes what NeMo's GPT-Next does: Llama with layer norms, and a part of each head rotated."""

from dataclasses import replace
from typing import Any

from ..family import Config, Family, runtimes
from .gpt2 import gpt_terms, layer_norm
from .llama import GATED_MLP, SEPARATE_QKV, llama_layer, llama_shell
from .parts import Sizes
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say, rotary


def gpt_next_ranks(config: Config, terms: dict[str, Any], *, bias: bool) -> RankForm:
    """The rank form of GPT-Next, which TensorRT-LLM builds with its GPT class.

    The GPT class takes a gated activation's name as the sign that the MLP has two input matrices.
    """
    gated = activation(config.text("hidden_act", "silu"), joined=True)
    usual = gpt_terms("gpt-next", config.number("layer_norm_eps", 1e-5), bias=bias)
    return RankForm(usual | terms | gated, has_plain_layers=False)


def _describe_stablelm(config: Config) -> DeclaredArchitecture:
    filled = config.with_defaults(
        hidden_size=2560,
        intermediate_size=6912,
        num_key_value_heads=32,
        vocab_size=50304,
        max_position_embeddings=4096,
        partial_rotary_factor=0.25,
    )
    sizes, qkv_bias = Sizes.of(filled), config.flag("use_qkv_bias", False)
    sizes = replace(sizes, head_size=sizes.width // sizes.heads).even()
    attention = sizes.attention("self_attn", SEPARATE_QKV, bias=qkv_bias, out_bias=False)
    terms = rotary(filled, sizes, is_partial=True) | cannot_say("biases on only some linears", qkv_bias)
    ranks = gpt_next_ranks(config, terms, bias=False)
    stack = llama_layer(sizes, attention, sizes.mlp("mlp", GATED_MLP), bias=True)
    return llama_shell(config, sizes, stack, ranks, layer_norm("final_norm", "model.norm", sizes.width))


STABLELM = Family(
    "stablelm",
    "StableLM and GPT-Next",
    ("stablelm",),
    ("StableLmForCausalLM",),
    _describe_stablelm,
    runtimes("vllm engine sglang transformers"),
    recognises=lambda config: not (config.flag("qk_layernorm", False) or config.flag("use_parallel_residual", False)),
    has_rank_reference=False,
)
