"""What a family declares, and the typed view of config.json that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .. import limits
from ..architecture import Architecture
from ..errors import Refused
from ..formats.catalogue import FormatName
from ..recipe import RuntimeName, VariantName
from .config_checks import bad_value


@dataclass(frozen=True)
class Config:
    """A typed view of config.json, which refuses a value of the wrong type.

    A family passes each default that transformers' config class would fill in, since planning cannot import it. Where a
    setting has several spellings, `keys` holds them all, separated by spaces; the first that is set wins.
    """

    values: Mapping[str, Any]

    def _typed(self, keys: str, default: Any, kinds: tuple[type, ...], expected: str) -> Any:
        key = next((key for key in keys.split() if self.values.get(key) is not None), None)
        if key is None:
            return default
        value = self.values[key]
        if type(value) not in kinds or (int in kinds and not value > 0):
            raise bad_value(key, value, expected)
        if int in kinds and value > limits.NUMBER:
            raise bad_value(key, value, f"at most {limits.NUMBER:,}")
        return value

    def count(self, keys: str, default: int) -> int:
        return int(self._typed(keys, default, (int,), "a whole number above zero"))

    def number(self, keys: str, default: float) -> float:
        return float(self._typed(keys, default, (int, float), "a number above zero"))

    def flag(self, keys: str, default: bool) -> bool:
        if default and self.values.get(keys, True) is None:  # a model's code would take it for false, or reject it
            raise bad_value(keys, None, "true or false")
        return bool(self._typed(keys, default, (bool,), "true or false"))

    def text(self, keys: str, default: str) -> str:
        return str(self._typed(keys, default, (str,), "a name"))

    def items(self, keys: str) -> list[Any]:
        return list(self._typed(keys, (), (list,), "a list"))

    def section(self, keys: str) -> dict[str, Any]:
        return dict(self._typed(keys, {}, (dict,), "an object"))

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills in the missing keys. A key that is present and null stays null, as it does in transformers."""
        return Config(defaults | dict(self.values))

    def translated(self, model_type: str, class_name: str, **settings: Any) -> "Config":
        """The config of the transformers class that computes the same function."""
        kept = {key: value for key, value in self.values.items() if key.endswith("_token_id")}
        return Config({"architectures": [class_name], "model_type": model_type, **kept, **settings})

    def require(self, family: str, **needed: Any) -> None:
        """Refuses a config that sets any of these keys to another value, since that model is not supported."""
        for key, value in needed.items():
            if self.has(key) and self.values[key] != value:
                cause = f"config.json has {key} = {self.values[key]!r}, and {family} is supported only with {value!r}."
                raise Refused(cause, "Choose a model with that setting.")


@dataclass(frozen=True)
class RawTokenizer:
    """How to read a tokenizer that otherwise needs its publisher's code."""

    file: str
    pattern: str | None = None  # how a tiktoken vocabulary splits text; a SentencePiece model has none
    # Special tokens, counted from the first id after the file's own.
    start: tuple[int, ...] = ()
    end: int | None = None
    newline: str = "\n"


@dataclass(frozen=True)
class Family:
    name: str
    title: str
    model_types: tuple[str, ...]
    classes: tuple[str, ...]
    describe: Callable[[Config], Architecture]
    runtimes: frozenset[RuntimeName]  # those that have this architecture
    # Tells apart the families that share a model_type. `--variant` overrides it.
    recognises: Callable[[Config], bool] = lambda config: True
    variant: VariantName | None = None
    native: "Family | None" = None  # what it can be written as, for the runtimes that lack it
    # Other ways in which checkpoints start their tensors' names: (usual, other).
    spellings: tuple[tuple[str, str], ...] = (("model.", ""), ("transformer.", ""))
    dropped: Mapping[str, str] = field(default_factory=dict)  # the ending of a tensor's name, and why it is left out
    passthrough_prefixes: tuple[str, ...] = ()  # how the names of other parts' tensors start, after any "model."
    subfolder: tuple[str, str] | None = None  # of the language model's own files, and the config's key for its settings
    tokenizer: RawTokenizer | None = None
    plain_head: bool = False  # servers tie or rescale its head as they load it, so that cannot be quantized
    # What a runtime loads for other families, but not for this one.
    unloadable: Mapping[RuntimeName, tuple[FormatName | Literal["kv_cache"], ...]] = field(default_factory=dict)
    is_traced: bool = False  # not declared, but traced from transformers' class
    # What its layers' arithmetic was checked against.
    reference: Literal["transformers", "TensorRT-LLM", None] = "transformers"
    has_rank_reference: bool = True


# transformers raises on these where a class's initialisation asks a linear for the `weight` that packing has replaced.
NOT_PACKED_IN_TRANSFORMERS: Mapping[RuntimeName, tuple[FormatName, ...]] = {
    "transformers": ("nvfp4", "int8_wo", "int4_wo", "int4_awq", "w4a8_awq")
}


def runtimes(names: str) -> frozenset[RuntimeName]:
    known: dict[str, RuntimeName] = {
        "trtllm": "trtllm",
        "vllm": "vllm",
        "engine": "trtllm-engine",
        "sglang": "sglang",
        "edge": "edge-llm",
        "transformers": "transformers",
    }
    return frozenset(known[name] for name in names.split())


def class_name_of(config: Mapping[str, Any]) -> str | None:
    return next(map(str, Config(config).items("architectures")), None)
