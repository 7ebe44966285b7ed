"""Translates parts of a source's config into the terms of TensorRT-LLM's config."""

from collections.abc import Iterable
from math import isclose, log
from typing import Any

from ...errors import Problem
from ...wording import listed
from ..config_checks import ACTIVATIONS, bad_value
from ..family import Config
from .parts import Sizes
from .rope import checked_rope, rope_settings, rope_type

_USUAL_EPSILON = 1e-5
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROTARY_KINDS = ("linear", "dynamic", "llama3", "yarn")
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "squared-relu",
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu"),
    **dict.fromkeys(("gelu_python", "gelu_python_tanh", "gelu_accurate"), "gelu"),
}
_JOINED_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu"}


def cannot_say(what: str, applies: object = True) -> dict[str, Any]:
    return {what: Problem(f"Rank files cannot express {what}.", "Use --target compressed-tensors.")} if applies else {}


def activation(name: str, *, joined: bool = False) -> dict[str, Any]:
    """The activation under TensorRT-LLM's name. `joined` is for an MLP whose gate and up are one matrix."""
    if name not in ACTIVATIONS:
        raise bad_value("the activation", name, listed(ACTIVATIONS, most=len(ACTIVATIONS)))
    known = _ACTIVATIONS.get(name, "")
    known = _JOINED_ACTIVATIONS.get(known, "") if joined else known
    return {"hidden_act": known} if known else cannot_say(f"the activation '{name}'")


def rotary(config: Config, sizes: Sizes, kind: str = "rope_gpt_neox", *, is_partial: bool = False) -> dict[str, Any]:
    """The RoPE settings in TensorRT-LLM's terms. `is_partial` is for a family that can rotate part of each head."""
    rope = checked_rope(config, sizes.head_size, is_partial=is_partial)
    scaling, unread = rope_type(rope), ["rope_theta", "partial_rotary_factor", "rope_type", "type"]
    problems = cannot_say(f"rope scaling of the type '{scaling}'", scaling not in ("default", *_ROTARY_KINDS))
    if scaling == "yarn":
        # transformers reads these two only together, and TensorRT-LLM each alone.
        has_both = rope.values.get("mscale") and rope.values.get("mscale_all_dim")
        unread += [] if has_both else ["mscale", "mscale_all_dim"]
        usual = 1 + 0.1 * log(max(rope.number("factor", 1), 1))
        has_own = rope.has("attention_factor") and (has_both or not isclose_to(rope, "attention_factor", usual))
        problems |= cannot_say("YaRN with an attention_factor of its own", has_own)
        problems |= cannot_say("YaRN without truncate", not rope.flag("truncate", True))
    numbers = {key: value for key, value in rope.values.items() if key not in unread and value is not None}
    return {
        "position_embedding_type": kind,
        "rotary_base": rope.number("rope_theta", 10000.0),
        "rotary_scaling": None if scaling == "default" else {"type": scaling, "rope_type": scaling, **numbers},
        **(rotary_share(config) if is_partial else {}),
        **problems,
    }


def isclose_to(config: Config, key: str, usual: float) -> bool:
    """Whether a setting is absent, or is close to its `usual` value."""
    return isclose(config.number(key, usual), usual, rel_tol=1e-3)


def rotary_share(config: Config) -> dict[str, Any]:
    return {"rotary_pct": rope_settings(config).number("partial_rotary_factor", 1.0)}


def routing(experts: int, chosen: int, *, renormalises: bool) -> dict[str, Any]:
    if chosen > experts:
        raise bad_value("num_experts_per_tok", chosen, f"at most the {experts} experts that there are")
    return {"moe": {"num_experts": experts, "top_k": chosen, "normalization_mode": int(renormalises)}}


def epsilon_warning(epsilon: float) -> tuple[str, ...]:
    """Warns of an unusual norm epsilon, for the TensorRT-LLM classes that do not pass it to every norm."""
    warning = f"TensorRT-LLM's class for this model may use a norm epsilon of {_USUAL_EPSILON}, not its {epsilon}."
    return (warning,) if epsilon != _USUAL_EPSILON else ()


def sliding_layers(config: Config, sizes: Sizes, usual: Iterable[int]) -> list[int]:
    """The layers with a sliding window: those of `layer_types`, or else the family's `usual` ones."""
    if not config.has("layer_types"):
        return list(usual)
    kinds = config.items("layer_types")
    if len(kinds) != sizes.layers or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        raise bad_value("layer_types", kinds, f"{_FULL} or {_SLIDING} for each of the {sizes.layers} layers")
    if _SLIDING in kinds and not config.has("sliding_window"):
        raise bad_value("layer_types", kinds, f"free of {_SLIDING} while no sliding window is in use")
    return [index for index, kind in enumerate(kinds) if kind == _SLIDING]


def window_warning(config: Config, sizes: Sizes, layers: list[int] | None = None) -> tuple[str, ...]:
    """Warns that rank files do not store the sliding window. `layers` are those that slide, if not all do."""
    size = config.count("sliding_window", 0)
    if not 0 < size < sizes.positions or layers == []:
        return ()
    where = f" on layers {listed(layers, 'and', most=6)}" if layers and len(layers) < sizes.layers else ""
    return (f"Rank files do not store this model's sliding window of {size} tokens{where}; give it when you serve.",)
