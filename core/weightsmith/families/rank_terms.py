"""Parts of a source's config, said in TensorRT-LLM's terms."""

from typing import Any

from ..errors import Problem
from .family import Config

_ROTARY_KINDS = ("linear", "dynamic", "llama3", "yarn")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared-relu",
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
}
_JOINED_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}


def cannot_say(what: str, applies: object = True) -> dict[str, Any]:
    return {what: Problem(f"Rank files cannot express {what}.", "Use --target compressed-tensors.")} if applies else {}


def activation(name: str, *, joined: bool = False) -> dict[str, Any]:
    """`joined` is for an MLP whose two branches are one matrix."""
    known = _ACTIVATIONS.get(name, "")
    known = _JOINED_ACTIVATIONS.get(known, "") if joined else known
    return {"hidden_act": known} if known else cannot_say(f"the activation '{name}'")


def rope_settings(config: Config) -> Config:
    """transformers 5 moved rope_theta, rope_scaling and partial_rotary_factor into rope_parameters."""
    outside = {key: config.values[key] for key in ("rope_theta", "partial_rotary_factor") if config.has(key)}
    return Config(outside | (config.section("rope_scaling") or config.section("rope_parameters")))


def rotary(config: Config, kind: str = "rope_gpt_neox") -> dict[str, Any]:
    rope = rope_settings(config)
    scaling = rope.text("rope_type type", "default")
    named_apart = ("rope_theta", "partial_rotary_factor", "rope_type", "type")
    numbers = {key: value for key, value in rope.values.items() if key not in named_apart}
    return {
        "position_embedding_type": kind,
        "rotary_base": rope.number("rope_theta", 10000.0),
        "rotary_scaling": None if scaling == "default" else {"type": scaling, "rope_type": scaling, **numbers},
        **cannot_say(f"rope scaling of the type '{scaling}'", scaling not in ("default", *_ROTARY_KINDS)),
    }


def rotary_share(config: Config) -> dict[str, Any]:
    return {"rotary_pct": rope_settings(config).number("partial_rotary_factor", 1.0)}


def window_warning(config: Config) -> tuple[str, ...]:
    size = config.count("sliding_window", 0) if config.flag("use_sliding_window", True) else 0
    warning = f"Rank files do not store this model's sliding window of {size} tokens; give it when you serve."
    return (warning,) if 0 < size < config.count("max_position_embeddings", 2048) else ()
