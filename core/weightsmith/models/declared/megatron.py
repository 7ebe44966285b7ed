"""NeMo's GPT with a gated MLP, and with the biases or the learned positions that StableLM cannot hold.

No library has a class for it, so the config's type is our own, and the tensors have Llama's names.
"""

from dataclasses import replace
from typing import Any

from ..config_checks import bad_value
from ..family import Config, Family, runtimes
from .gpt2 import layer_norm
from .llama import GATED_MLP, SEPARATE_QKV, llama_layer, llama_shell
from .parts import Sizes, run_by_own_decoder, table
from .rank_form import DeclaredArchitecture
from .rank_terms import rotary
from .rope import rope_settings, rope_type
from .stablelm import gpt_next_ranks

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh", "relu")


def _describe(config: Config) -> DeclaredArchitecture:
    sizes, bias = Sizes.of(config), config.flag("use_bias", True)
    sizes = replace(sizes, head_size=sizes.width // sizes.heads).even()
    if (function := config.text("hidden_act", "silu")) not in _ACTIVATIONS:
        raise bad_value("hidden_act", function, f"one of {', '.join(_ACTIVATIONS)}")
    is_learned = config.flag("learned_positions", False)
    terms = {"position_embedding_type": "learned_absolute"} if is_learned else rotary(config, sizes, is_partial=True)
    attention, mlp = sizes.attention("self_attn", SEPARATE_QKV, bias=bias), sizes.mlp("mlp", GATED_MLP, bias=bias)
    model = llama_shell(
        config,
        sizes,
        llama_layer(sizes, attention, mlp, bias=True),
        gpt_next_ranks(config, terms, bias=bias),
        layer_norm("final_norm", "model.norm", sizes.width),
    )
    if is_learned:
        positions = table("position_embedding", "model.embed_positions", sizes.positions, sizes.width)
        model = replace(model, embeddings=(*model.embeddings, positions))
    settings = {"positions": "tables"} if is_learned else _rotation(rope_settings(config))
    return run_by_own_decoder(model, epsilon=config.number("layer_norm_eps", 1e-5), activation=function, **settings)


def _rotation(rope: Config) -> dict[str, Any]:
    if (kind := rope_type(rope)) not in ("default", "linear"):
        raise bad_value("rope_type", kind, "default or linear")
    return {
        "positions": "rotary",
        "rope_base": rope.number("rope_theta", 10000),
        "rope_share": rope.number("partial_rotary_factor", 1),
        "rope_factors": [rope.number("factor", 1)] if kind == "linear" else [],
    }


MEGATRON_GPT = Family(
    "megatron_gpt",
    "Gated Megatron GPT",
    ("megatron_gpt",),
    ("MegatronGPTForCausalLM",),
    _describe,
    runtimes("engine"),
    has_rank_reference=False,
)
