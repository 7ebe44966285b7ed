"""A config's rotary settings, in either spelling, read as transformers reads them."""

from collections.abc import Mapping
from typing import Any

from ...errors import Refused
from ...wording import listed
from ..config_checks import MEND, bad_value
from ..family import Config

ORIGINAL = "original_max_position_embeddings"
UNSCALED = {"rope_type": "default", "type": "default"}
_NEEDED = {
    "default": (),
    "proportional": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}
_NUMBERS = ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "attention_factor", "beta_fast", "beta_slow")
_OUTSIDE = ("rope_theta", "partial_rotary_factor")


def rope_settings(config: Config) -> Config:
    """Gathers the RoPE settings from either spelling.

    transformers 5 moved rope_theta, rope_scaling and partial_rotary_factor into rope_parameters.
    """
    outside = {key: config.values[key] for key in _OUTSIDE if config.has(key)}
    return Config(outside | (config.section("rope_scaling") or config.section("rope_parameters")))


def rope_type(rope: Config) -> str:
    return rope.text("rope_type type", "default")


def checked_rope(config: Config, head_size: int, *, is_partial: bool = False) -> Config:
    """Checks the RoPE settings, and returns them with `original_max_position_embeddings` filled in.

    `is_partial` is for a family that can rotate part of each head.
    """
    rope, newer = rope_settings(config), Config(config.section("rope_parameters"))
    if newer.has("rope_theta") and (inner := newer.number("rope_theta", 0)) != rope.number("rope_theta", 0):
        cause = (
            f"config.json has a rope_scaling, for which transformers ignores rope_parameters and its base {inner:g}."
        )
        raise Refused(cause, "Move what rope_scaling says into rope_parameters.")
    kind, share = rope_type(rope), rope.number("partial_rotary_factor", 1)
    if kind not in _NEEDED:
        raise bad_value("rope_type", kind, listed(_NEEDED))
    if missing := [key for key in _NEEDED[kind] if not rope.has(key)]:
        raise Refused(f"config.json has {kind} rope scaling without {listed(missing, 'and')}.", MEND)
    if "rope_theta" in rope.values and not rope.has("rope_theta"):
        raise bad_value("rope_theta", None, "a number above zero")
    for key in _NUMBERS:
        rope.number(key, 1)
    if share > 1 or (share != 1 and not is_partial and kind != "proportional"):
        expected = "at most 1" if is_partial else "1, since runtimes disagree on other values for this family"
        raise bad_value("partial_rotary_factor", share, expected)
    if (rotated := int(head_size * share)) % 2 or not rotated:
        raise Refused(f"config.json rotates {rotated} values of each head, which makes no whole pairs.", MEND)
    for key in _NEEDED["longrope"] if kind == "longrope" else ():
        if len(factors := rope.items(key)) != rotated // 2 or not all(Config({key: f}).number(key, 0) for f in factors):
            raise bad_value(key, factors, f"a list of {rotated // 2} numbers")
    if kind not in ("yarn", "llama3", "longrope"):
        return rope
    original = config.count(ORIGINAL, rope.count(ORIGINAL, config.count("max_position_embeddings", 2048)))
    return Config({**rope.values, ORIGINAL: original})


def in_both_spellings(config: Mapping[str, Any]) -> dict[str, Any]:
    """States the settings under both their older and their newer names.

    Runtimes that are built on transformers 4 silently ignore the newer names, and use defaults.
    """
    both = dict(config)
    if isinstance(config.get("text_config"), dict):
        both["text_config"] = in_both_spellings(config["text_config"])
    if "dtype" in config:
        both["torch_dtype"] = config["dtype"]
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or config.get("rope_scaling"):
        return both
    if "rope_theta" not in rope:
        full, sliding = rope.get("full_attention"), rope.get("sliding_attention")
        if not (str(config.get("model_type")).startswith("gemma3") and full and sliding):
            return both
        rope = full
        both |= {"rope_local_base_freq": sliding["rope_theta"]} if "rope_theta" in sliding else {}
    scaling = {key: value for key, value in rope.items() if key not in _OUTSIDE}
    both |= {key: rope[key] for key in _OUTSIDE if key in rope}
    is_plain = rope_type(Config(rope)) == "default" and "mrope_section" not in rope
    return both if is_plain else both | {"rope_scaling": scaling}
