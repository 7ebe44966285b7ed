"""A recipe holds every choice that a conversion needs, and no secret or fact about one machine's cache."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from .dtypes import DtypeName
from .errors import Problem, Refused, nearest
from .formats.catalogue import (
    ASYMMETRIC_SPELLINGS,
    FORMATS,
    SPELLINGS,
    CacheFormatName,
    FormatChoice,
    FormatName,
    SmoothQuantForm,
)
from .formats.methods import METHODS, MethodName
from .wording import listed

RECIPE_VERSION = 2

RuntimeName = Literal["trtllm", "vllm", "trtllm-engine", "sglang", "edge-llm", "transformers"]
TargetName = Literal["modelopt", "compressed-tensors", "trtllm-ranks", "gpt-oss"]
VariantName = Literal["glm", "chatglm", "chatglm2", "chatglm3", "glm4", "v1_7b", "v1_13b", "v2_7b", "v2_13b"]
WeightOrder = Literal["portable", "ampere", "hopper", "plain"]

INPUTS = ("model", "tokenizer", "base_model", "medusa", "scales")  # the keys that may hold a path, besides the data
MAY_BE_NONE = ("kv_cache", "lm_head")  # left out, a quantized source's is kept


class Defaults(NamedTuple):
    """What the plan chooses where a recipe is silent. Each version has its own, so a stored recipe keeps its result."""

    runtimes: tuple[RuntimeName, ...]  # the first of these that loads the model and format is taken
    targets: Mapping[RuntimeName, TargetName]  # where this version prefers another than the runtime table does
    widens_exclusions: bool = False  # to the linears that a runtime fuses with those named; otherwise that is refused
    later: frozenset[str] = frozenset()  # the methods and formats that it takes only where they are named


_DEFAULTS = {
    1: Defaults(
        ("trtllm", "vllm", "trtllm-engine"),
        {"vllm": "modelopt", "sglang": "modelopt"},
        widens_exclusions=True,
        later=frozenset({"fisher", "nvfp4_wo", "fp8_block"}),
    ),
    2: Defaults(("vllm", "trtllm", "trtllm-engine"), {}),
}


_NAMED_TYPES = {
    "variant": VariantName,
    "runtime": RuntimeName,
    "target": TargetName,
    "dtype": DtypeName,
    "smoothquant_form": SmoothQuantForm,
    "kv_cache": CacheFormatName,
    "logits_dtype": Literal["float16", "float32"],
    "weight_order": WeightOrder,
}


def choices_of(key: str) -> tuple[str, ...]:
    """The names that a recipe's key takes. There are none for a key that takes a number, a switch or free text."""
    from_tables: dict[str, Collection[str]] = {
        "format": [*FORMATS, "auto"],
        "layer_format": FORMATS,
        "lm_head": [name for name, format in FORMATS.items() if format.suits_head],
        "method": METHODS,
    }
    return tuple(from_tables.get(key) or get_args(_NAMED_TYPES.get(key)))


def _one_of(key: str) -> BeforeValidator:
    return BeforeValidator(_chooser(key))


def _chooser(key: str) -> Callable[[object], object]:
    """A function that takes one of the key's names in any letter case, with `-` or `_`, or by another spelling."""

    def choose(value: object) -> object:
        by_spelling = {name.replace("-", "_"): name for name in choices_of(key)}
        spelling = str(value).strip().lower().replace("-", "_")
        if found := by_spelling.get(spelling) or by_spelling.get(SPELLINGS.get(spelling, "")):
            return found
        if (symmetric := ASYMMETRIC_SPELLINGS.get(spelling)) in by_spelling:
            raise ValueError(f"Use {symmetric} here, and add --zero-point, which holds for all integer weights")
        if spelling == "none":
            return None
        close = nearest(spelling, by_spelling)
        hint = f"Did you mean {by_spelling[close]}? " if close else ""
        raise ValueError(f"{hint}Use {listed(by_spelling.values())}")

    return choose


def _format_rules(value: object) -> object:
    """Gives each rule of `layer_format` as PATTERN=FORMAT. A recipe may also list them as a mapping."""
    if isinstance(value, Mapping):
        value = [f"{pattern}={name}" for pattern, name in value.items()]
    rules = [value] if isinstance(value, str) else value
    if not isinstance(rules, list | tuple):
        return value
    pairs = [str(rule).rpartition("=")[::2] for rule in rules]
    if not all(pattern.strip() for pattern, _ in pairs):
        raise ValueError("Write PATTERN=FORMAT, such as down_proj=int8_wo")
    return [f"{pattern.strip()}={_chooser('layer_format')(name) or 'full_prec'}" for pattern, name in pairs]


def _device(name: str) -> str:
    name = name.lower().replace(" ", "")
    if not re.fullmatch(r"cpu(,cpu)*|cuda|cuda:\d{1,4}(,cuda:\d{1,4})*", name):
        raise ValueError("Use cpu, cuda, a card such as cuda:0, or several as cuda:0,cuda:1")
    if name.startswith("cuda") and len(set(name.split(","))) <= name.count(","):
        raise ValueError("Name each card once")
    return name


def _byte_count(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", value.strip().lower())):
        raise ValueError("Give bytes, or a size such as 20GiB")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _version(version: int) -> int:
    if version not in _DEFAULTS:
        raise ValueError(f"This weightsmith reads versions 1 to {RECIPE_VERSION}; upgrade it to read a newer recipe")
    return version


Text = Annotated[str, Field(min_length=1)]
KnownFormat = Annotated[FormatName, _one_of("layer_format")]


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def asked(self, name: str) -> bool:
        """Whether a setting differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)


class Calibration(_Settings):
    data: Text = "builtin"
    config: Text | None = None
    split: Text | None = None
    column: Text | None = None
    revision: Text | None = None
    samples: PositiveInt | None = None
    length: Annotated[int, Field(ge=2)] | None = None
    batch_size: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    sha256: Text | None = None  # of the tokens that an earlier run calibrated on


class Recipe(_Settings):
    """The settings of one conversion. The plan chooses what is left as None, and returns the recipe filled in."""

    version: Annotated[int, AfterValidator(_version)] = RECIPE_VERSION
    model: Text
    revision: Text | None = None
    tokenizer: Text | None = None
    variant: Annotated[VariantName | None, _one_of("variant")] = None
    dequantize: bool = False
    base_model: Text | None = None  # of an EAGLE-3 draft or a LoRA adapter
    base_revision: Text | None = None
    output: Text | None = None

    runtime: Annotated[RuntimeName | None, _one_of("runtime")] = None
    target: Annotated[TargetName | None, _one_of("target")] = None
    gpu: Text | None = None
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    ep: PositiveInt = 1
    native: bool = False
    # These two change no file: they size the KV cache in the estimate of what serving takes.
    context_length: PositiveInt | None = None
    concurrency: PositiveInt | None = None

    medusa: Text | None = None
    medusa_revision: Text | None = None
    medusa_heads: Annotated[int, Field(ge=0)] | None = None
    quantize_medusa: bool = False
    draft_length: PositiveInt | None = None

    format: Annotated[FormatChoice, _one_of("format")] = "fp8"
    max_size: Annotated[PositiveInt | None, BeforeValidator(_byte_count)] = None
    dtype: Annotated[DtypeName | None, _one_of("dtype")] = None
    group_size: PositiveInt | None = None
    zero_point: bool = False
    layer_format: Annotated[tuple[str, ...], BeforeValidator(_format_rules)] = ()  # a later rule wins
    method: Annotated[MethodName | None, _one_of("method")] = None
    alpha: Annotated[float, Field(ge=0, le=1)] | None = None
    smoothquant_form: Annotated[SmoothQuantForm | None, _one_of("smoothquant_form")] = None
    kv_cache: Annotated[CacheFormatName | None, _one_of("kv_cache")] = None
    lm_head: Annotated[FormatName | None, _one_of("lm_head")] = None
    exclude: Annotated[tuple[Text, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)] = ()
    scales: Text | None = None
    min_input_scale: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    parallel_embedding: bool = False
    embedding_sharding_dim: Annotated[int, Field(ge=0, le=1)] = 0
    share_embedding: bool = False
    int8_embedding: bool = False
    logits_dtype: Annotated[Literal["float16", "float32"] | None, _one_of("logits_dtype")] = None
    weight_order: Annotated[WeightOrder | None, _one_of("weight_order")] = None

    calibration: Calibration = Calibration()
    device: Annotated[str, AfterValidator(_device)] | None = None
    max_memory: Annotated[PositiveInt | None, BeforeValidator(_byte_count)] = None
    discard_shards: bool = False
    verify: bool = True
    verify_tokens: Annotated[int, Field(ge=2)] | None = None
    max_kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None

    # Written by a run, so that the next one repeats it.
    layer_formats: dict[str, KnownFormat] = {}  # what `auto` chose
    smaller_batches: dict[int, PositiveInt] = {}  # the batch size from each step on, where memory ran out
    checksums: dict[str, str] = {}  # of the local inputs, by the key that names each
    made_with: dict[str, str] = {}  # package versions of the run that saved this recipe

    @model_validator(mode="before")
    @classmethod
    def _with_zero_point(cls, values: Any) -> Any:
        spelling = str(values.get("format")).strip().lower().replace("-", "_") if isinstance(values, Mapping) else ""
        name = ASYMMETRIC_SPELLINGS.get(spelling)
        return {**values, "format": name, "zero_point": True} if name else values

    @classmethod
    def of(cls, values: Mapping[str, Any], places: Mapping[tuple[str, ...], str] | None = None) -> Self:
        """Build a recipe from what a person typed. `places` says where each key stood, for the messages."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise Refused.because(_explain(detail, places or {}) for detail in error.errors()) from None

    @property
    def defaults(self) -> Defaults:
        return _DEFAULTS[self.version]

    @property
    def plain_format(self) -> FormatName:
        """The format, for code that never sees `auto`: the plan puts the lowest format of a mix in its place."""
        assert self.format != "auto"
        return self.format

    @property
    def format_rules(self) -> list[tuple[str, FormatName]]:
        """The patterns of `layer_format`, each with its format."""
        return [rule.rpartition("=")[::2] for rule in self.layer_format]

    @property
    def layer_format_names(self) -> list[FormatName]:
        """The format of the layers, and then those that `layer_format` gives to some of them."""
        return list(dict.fromkeys((self.format, *(name for _, name in self.format_rules))))

    @property
    def quantizes_extra_heads(self) -> bool:
        return self.quantize_medusa

    def with_inputs(self, rename: Callable[[str], str]) -> Self:
        """The recipe with the name of every input, the calibration data too, passed through `rename`."""
        names = {key: rename(name) for key in INPUTS if (name := getattr(self, key))}
        if self.calibration.asked("data"):
            return self.changed(
                **names, calibration=self.calibration.model_dump() | {"data": rename(self.calibration.data)}
            )
        return self.changed(**names)

    def changed(self, **values: Any) -> Self:
        return self.of(self.model_dump(exclude_unset=True) | values)


def _explain(detail: Mapping[str, Any], places: Mapping[tuple[str, ...], str]) -> Problem:
    keys = tuple(key for key in detail["loc"] if isinstance(key, str))
    name, place = ".".join(keys), places.get(keys, places.get((), ""))
    start = f"{place}: " if place else ""
    if detail["type"] == "missing":
        return Problem(f"{start}'{name}' is missing.", "Add it: a Hub id or a folder.")
    if detail["type"] == "extra_forbidden":
        known = {key: f"calibration.{key}" for key in Calibration.model_fields}
        if len(keys) == 1:
            known |= {key: key for key in Recipe.model_fields}
        close = nearest(keys[-1], known, cutoff=0.5)
        fix = f"Did you mean '{known[close]}'?" if close else f"The keys are {listed(known, 'and', most=40)}."
        return Problem(f"{start}unknown key '{name}'.", fix)
    return Problem(f"{start}{name} cannot be {detail['input']!r}.", detail["msg"].removeprefix("Value error, ") + ".")
