"""Checks that apply to every config. transformers would object too, but only once the job is under way."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from .. import limits
from ..errors import Refused

MEND = "Correct it, or get the file again."
_LARGEST = {
    r"(n|num)_(\w+_)?layers?|(\w+coder_)?layers|depth": limits.LAYERS,
    r"(moe_)?(n|num)_(\w+_)?experts": limits.EXPERTS,
    r"(n|num)_(\w+_)?heads?": limits.HEADS,
    r"hidden_size|n_embd|d_model|head_dim": limits.WIDTH,
    r"vocab_size": limits.VOCABULARY,
}
_DTYPES = ("float16", "bfloat16", "float32", "float64", "float", "half", "double", None)
# The activations of transformers that have no weights of their own.
ACTIVATIONS = (
    *("silu", "swish", "relu", "relu2", "relu6", "leaky_relu", "mish", "hardswish", "laplace", "linear", "sigmoid"),
    *("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_python_tanh", "gelu_accurate"),
    *("gelu_10", "quick_gelu", "sqrtsoftplus", "tanh"),
)


def _is_ids(value: Any) -> bool:
    return value is None or all(type(token) is int for token in (value if isinstance(value, list) else [value]))


_Rule = tuple[Callable[[Any], bool], str]
_RULES: dict[str, _Rule] = {
    r"(torch_)?dtype": (lambda value: value in _DTYPES, "float16, bfloat16 or float32"),
    r"(bos|pad)_token_id": (lambda value: value is None or type(value) is int, "a token's number"),
    r"eos_token_id": (_is_ids, "a token's number, or a list of them"),
    r"\w+_(dropout|pdrop)|initializer_range": (
        lambda value: value is None or (type(value) in (int, float) and 0 <= value <= 1),
        "a number from 0 to 1",
    ),
    r"use_cache": (lambda value: value is None or type(value) is bool, "true or false"),
    r"hidden_size|num_hidden_layers|num_attention_heads|vocab_size|n_embd|n_layer|n_head|hidden_act"
    r"|rms_norm_eps|norm_eps(ilon)?|layer_norm_eps(ilon)?|activation_function": (
        lambda value: value is not None,
        "given, or left out altogether",
    ),
    r"is_causal": (lambda value: value in (True, None), "true: attention in both directions is an encoder's"),
    r"per_layer_config": (lambda value: not value, "left out: this family's layers are all alike"),
}


def bad_value(key: str, value: object, expected: str) -> Refused:
    shown = repr(value)
    return Refused(
        f"config.json has {key} = {shown[:80]}{'...' if len(shown) > 80 else ''}.", f"It must be {expected}."
    )


def require_at_most(limit: int, count: int, what: str) -> None:
    if count > limit:
        raise Refused(f"config.json describes {count:,} {what}, and the limit is {limit:,}.", MEND)


def refuse_oversized(config: Mapping[str, Any]) -> None:
    """Refuses a config whose counts exceed the limits.

    It looks for the usual key names in every section, so that it also covers traced models.
    """
    for key, value in config.items():
        if isinstance(value, dict):
            refuse_oversized(value)
        elif type(value) is int and len(key) < 50:
            for limit in (limit for names, limit in _LARGEST.items() if re.fullmatch(names, key) and value > limit):
                raise bad_value(key, value, f"at most {limit:,}")


def refuse_bad_settings(config: Mapping[str, Any]) -> None:
    """Refuses bad values of the settings that all families have and that change no size."""
    for names, (holds, expected) in _RULES.items():
        for key in filter(re.compile(names).fullmatch, config):
            if not holds(config[key]):
                raise bad_value(key, config[key], expected)
