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


class RankTerms:
    """Collects the keys of a rank checkpoint's config, and whatever that config has no way to say."""

    def __init__(self, **keys: Any) -> None:
        self.keys = keys
        self.problems: list[Problem] = []

    def cannot_say(self, what: str) -> None:
        self.problems.append(Problem(f"Rank files cannot express {what}.", "Use --runtime vllm."))

    def activation(self, name: str) -> None:
        if name not in _ACTIVATIONS:
            self.cannot_say(f"the activation '{name}'")
        self.keys["hidden_act"] = _ACTIVATIONS.get(name, name)

    def rotary(self, config: Config, default_base: float = 10000.0) -> None:
        # transformers 5 moved rope_theta and rope_scaling into rope_parameters.
        scaling = config.section("rope_scaling") or config.section("rope_parameters")
        base = Config(scaling).number("rope_theta", config.number("rope_theta", default_base))
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if kind not in ("default", *_ROTARY_KINDS):
            self.cannot_say(f"rope scaling of the type '{kind}'")
        numbers = {key: value for key, value in scaling.items() if key not in ("rope_theta", "rope_type", "type")}
        self.keys["rotary_base"] = base
        self.keys["rotary_scaling"] = None if kind == "default" else {"type": kind, "rope_type": kind, **numbers}
