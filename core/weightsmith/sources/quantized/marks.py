"""What a checkpoint's config files say about its quantization."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...formats.catalogue import FORMATS
from ...formats.spec import BITS, PER_ROW, PER_TENSOR, QuantScheme, QuantSpec
from ...models.family import Config
from ...targets.compressed_tensors import as_served
from ...targets.hugging_face import WEIGHTS_KEY
from ...targets.modelopt import STORAGE
from ..repository import Repository, read_document

_SEPARATE_FILE = "hf_quant_config.json"
_KEYS = ("quantization_config", "compression_config")
MX_GROUP = 32
_FP8_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")
_BY_LABEL = {label: FORMATS[name].with_group(None) for name, (label, _) in STORAGE.items()}
_MODELOPT_SCHEMES = _BY_LABEL | {
    "NVFP4_AWQ": _BY_LABEL["NVFP4"],
    "W4A16_NVFP4": QuantScheme(_BY_LABEL["NVFP4"].weights),
    "FP8_PB_WO": QuantScheme(QuantSpec("fp8")),
}
_AT_RUN_TIME = ("input", "output", "k_cache", "q_attn")


class Unreadable(Exception):
    """Its text says what, as in 'it has ...'."""


@dataclass(frozen=True)
class Declared:
    """One linear, as far as the config tells. The tensors' shapes tell the rest."""

    scheme: QuantScheme
    oddity: str | None = None  # what keeps its inputs from being rounded here as a runtime rounds them


@dataclass(frozen=True)
class Marks:
    method: str  # empty where the config says nothing
    settings: Config

    @classmethod
    def read(cls, repository: Repository, config: Mapping[str, Any]) -> "Marks":
        parts = [Config(config), Config(Config(config).section("text_config"))]
        settings = next((part.section(key) for part in parts for key in _KEYS if part.values.get(key)), {})
        method = Config(settings).text("quant_method", "an unnamed method" if settings else "").lower()
        if _SEPARATE_FILE in repository.files:
            separate = read_document(repository, _SEPARATE_FILE)
            return cls("modelopt", Config(settings | separate | Config(separate).section("quantization")))
        if config.get("quantization_bit"):
            method = "ChatGLM's own method"
        return cls("modelopt" if method.startswith("modelopt") else method, Config(settings))

    def require_readable(self) -> None:
        if self.method not in ("", "modelopt", "compressed-tensors", "mxfp4", *_FP8_METHODS):
            raise Unreadable(f"weights packed by {self.method}")
        if Config(self.settings.section("sparsity_config")).text("format", "dense") != "dense":
            raise Unreadable("sparse weights")
        groups = _sections(Config(self.settings.section("transform_config")), "config_groups")
        steps = (step for group in groups for step in group.items("apply") if isinstance(step, dict))
        if any(step.get("location") in _AT_RUN_TIME for step in steps):
            raise Unreadable("rotations that are applied as it runs (transform_config)")

    @property
    def is_fp8(self) -> bool:
        return self.method in _FP8_METHODS

    @property
    def weight_block(self) -> tuple[int, int] | None:
        """The rows and columns under one scale, in block FP8."""
        return _block(self.settings.items("weight_block_size"))

    def declared(self, path: str, *, has_input_scale: bool) -> Declared:
        if self.method == "modelopt":
            return self._by_modelopt(path)
        if self.method == "compressed-tensors":
            return self._by_compressed_tensors(path)
        block, inputs = self.weight_block or PER_ROW, None
        if has_input_scale or self.method:
            inputs = QuantSpec("fp8", PER_TENSOR if has_input_scale else (1, block[1]))
        return Declared(QuantScheme(QuantSpec("fp8", block), inputs))

    @cached_property
    def cache(self) -> Declared | None:
        scheme = Config(self.settings.section("kv_cache_scheme") if self.method != "modelopt" else {})
        if scheme.values:
            spec = _spec(scheme)
            is_plain = spec.per_tensor and scheme.flag("symmetric", True) and not scheme.values.get("dynamic")
            return Declared(QuantScheme(spec), oddity=None if is_plain else "a KV cache without one fixed scale")
        stated = self.settings.values.get("kv_cache_scheme")
        if not (label := self.settings.text("kv_cache_quant_algo", "FP8" if stated else "")):
            return None
        spec = QuantSpec("int8" if label == "INT8" else "fp8", PER_TENSOR)
        return Declared(QuantScheme(spec), oddity=None if label in ("FP8", "INT8") else f"a KV cache in {label}")

    @cached_property
    def _layers(self) -> Config:
        return Config(self.settings.section("quantized_layers"))

    def _by_modelopt(self, path: str) -> Declared:
        own = Config(self._layers.section(path) or self._layers.section(path.rsplit(".", 2)[0]))  # or all experts'
        settings = own if own.values else self.settings
        if (label := settings.text("quant_algo", "no format")) not in _MODELOPT_SCHEMES:
            raise Unreadable(f"{path} in {label}")
        if label != "FP8_PB_WO":
            return Declared(_MODELOPT_SCHEMES[label])
        side = settings.count("group_size", 128)
        return Declared(QuantScheme(QuantSpec("fp8", (side, side))))

    def _by_compressed_tensors(self, path: str) -> Declared:
        groups = _sections(self.settings, "config_groups")
        closeness = [max((_closeness(str(t), path) for t in group.items("targets")), default=0) for group in groups]
        if not any(closeness) and len(groups) != 1:
            raise Unreadable(f"a quantized {path}, which is in none of its config_groups")
        group = groups[closeness.index(max(closeness))]
        weights, inputs = Config(group.section("weights")), Config(group.section("input_activations"))
        oddities = {
            "activations with zero points": not inputs.flag("symmetric", True),
            "quantized outputs": group.section("output_activations"),
            "activations with a scale that follows each batch": inputs.values.get("dynamic")
            and inputs.text("strategy", "") == "tensor",
        }
        stored, rounded = _spec(weights), _spec(inputs) if inputs.values else None
        stored = replace(stored, block=_block(weights.items("block_structure")) or stored.block)
        return Declared(
            as_served(QuantScheme(stored, rounded)),
            next((what for what, holds in oddities.items() if holds), None),
        )


def without_marks(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key not in (*_KEYS, WEIGHTS_KEY)}
    text = Config(config).section("text_config")
    return plain | ({"text_config": without_marks(text)} if text else {})


def _sections(settings: Config, key: str) -> list[Config]:
    return [Config(value) for value in settings.section(key).values() if isinstance(value, dict)]


def _block(sizes: list[Any]) -> tuple[int, int] | None:
    if sizes and not (len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)):
        raise Unreadable(f"blocks of {sizes}")
    return (sizes[0], sizes[1]) if sizes else None


def _closeness(target: str, path: str) -> int:
    """A name outranks a pattern, and that a class."""
    with suppress(re.error):
        if target.startswith("re:") and re.match(target.removeprefix("re:"), path):
            return 2
    return 3 if target == path else int(target == ("Embedding" if "embed" in path else "Linear"))


def _spec(arguments: Config) -> QuantSpec:
    kind, bits = arguments.text("type", "int"), arguments.count("num_bits", 8)
    if (name := f"{'fp' if kind == 'float' else kind}{bits}") not in BITS:
        raise Unreadable(f"{bits}-bit {kind} numbers")
    strategy, element = arguments.text("strategy", "tensor"), name
    if "group" not in strategy:
        return QuantSpec(element, PER_TENSOR if strategy == "tensor" else PER_ROW)
    group = arguments.count("group_size", 128)
    if strategy == "tensor_group":
        return QuantSpec(element, (1, group), scale_type="e4m3")
    return QuantSpec(
        element, (1, group), scale_type="e8m0" if "uint8" in arguments.text("scale_dtype", "") else "float32"
    )
