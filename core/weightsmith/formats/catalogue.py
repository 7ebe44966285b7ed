"""The formats that a user chooses from. A target may vary a format's scheme to suit its runtime."""

from dataclasses import dataclass, replace
from typing import Literal

from .methods import METHODS, MethodName
from .spec import PER_ROW, PER_TENSOR, QuantScheme, QuantSpec

FormatName = str  # a key of FORMATS
FormatChoice = str  # or "auto"
CacheFormatName = Literal["fp8", "int8"]
SmoothQuantForm = Literal["modelopt", "per_tensor", "per_channel", "per_tensor_per_token", "per_channel_per_token"]
GROUP_SIZES = (128, 64, 32)
# Other names that are accepted for formats and methods, in lower case.
SPELLINGS = {
    "gram": "gptq",
    # llm-compressor's names for its schemes
    "w4a16": "int4_awq",
    "w8a16": "int8_wo",
    "w8a8": "int8_sq",
    "int8": "int8_sq",
    "w4afp8": "w4a8_awq",
    "nvfp4a16": "nvfp4_wo",
}
ASYMMETRIC_SPELLINGS = {"w4a16_asym": "int4_awq"}  # these also set --zero-point


@dataclass(frozen=True)
class Format:
    name: FormatName
    title: str
    explanation: str
    scheme: QuantScheme | None  # None for floats
    modelopt_preset: str = ""  # none where ModelOpt only takes the amax, which needs no library
    options: tuple[str, ...] = ()  # the recipe's keys that only some formats read
    suits_head: bool = False  # whether --lm-head takes it

    @property
    def methods(self) -> tuple[MethodName, ...]:
        """The methods that can calibrate it, with the default first. There are none if it needs no calibration."""
        return tuple(name for name, method in METHODS.items() if self.scheme and method.applies_to(self.scheme))

    def is_calibrated_by(self, method: MethodName | None) -> bool:
        """Whether samples have to go through the model when a recipe names that method, or none."""
        if self.scheme and method in self.methods and not METHODS[method].reads_text:
            return self.scheme.static_inputs
        return bool(self.methods)

    def with_group(self, group_size: int | None, *, zero_point: bool = False) -> QuantScheme:
        """Its scheme, with that group size and with zero points as far as the format lets the user choose."""
        assert self.scheme
        weights = self.scheme.weights.with_group(group_size) if "group_size" in self.options else self.scheme.weights
        return replace(self.scheme, weights=replace(weights, symmetric=not (zero_point and self.takes_zero_points)))

    @property
    def takes_zero_points(self) -> bool:
        """The kernels have zero points only for integer weights with 16-bit activations."""
        return self.scheme is not None and self.scheme.weights.element.startswith("int") and not self.scheme.inputs


_FP8_TENSOR = QuantSpec("fp8", PER_TENSOR)
_INT8_TENSOR = QuantSpec("int8", PER_TENSOR)
_MXFP8 = QuantSpec("fp8", (1, 32), "e8m0")
_MXFP4 = QuantSpec("fp4", (1, 32), "e8m0")
_NVFP4 = QuantSpec("fp4", (1, 16), "e4m3")

_FORMATS = (
    Format("full_prec", "Full precision", "No quantization: the weights are only cast and laid out.", None),
    Format(
        "fp8",
        "FP8",
        "Weights and activations in 8-bit floats: about half the memory, usually with little loss.",
        QuantScheme(_FP8_TENSOR, _FP8_TENSOR),
        suits_head=True,
    ),
    Format(
        "fp8_dynamic",
        "FP8, dynamic",
        "FP8 with a scale for each weight row, and for each token as it is served.",
        QuantScheme(QuantSpec("fp8"), QuantSpec("fp8")),
    ),
    Format(
        "fp8_block",
        "FP8 in blocks",
        "FP8 with a scale for every 128 x 128 weights, as DeepSeek and Qwen publish it. It needs no calibration.",
        QuantScheme(QuantSpec("fp8", (128, 128)), QuantSpec("fp8", (1, 128))),
    ),
    Format(
        "mxfp8",
        "MXFP8",
        "FP8 with a power-of-two scale for every 32 values, made for Blackwell GPUs.",
        QuantScheme(_MXFP8, _MXFP8),
        suits_head=True,
    ),
    Format(
        "nvfp4",
        "NVFP4",
        "Weights and activations in 4-bit floats: the fastest on Blackwell GPUs, with visible loss on small models.",
        QuantScheme(_NVFP4, _NVFP4, smoothed=True),
        suits_head=True,
    ),
    Format(
        "nvfp4_wo",
        "NVFP4 weights",
        "Weights in 4-bit floats, activations untouched: it loses less than NVFP4, and needs no Blackwell GPU.",
        QuantScheme(_NVFP4, smoothed=True),
    ),
    Format(
        "mxfp4",
        "MXFP4",
        "4-bit floats with a power-of-two scale for every 32 values. It is the one format for gpt-oss's experts.",
        QuantScheme(_MXFP4, _MXFP4, smoothed=True),
    ),
    Format(
        "int8_wo",
        "INT8 weights",
        "Weights in 8-bit integers, activations untouched: half the memory with the least loss.",
        QuantScheme(QuantSpec("int8")),
    ),
    Format(
        "int4_wo",
        "INT4 weights",
        "Weights rounded to 4-bit integers without looking at data: quick, but INT4 AWQ loses far less.",
        QuantScheme(QuantSpec("int4")),
        options=("group_size",),
    ),
    Format(
        "int8_sq",
        "INT8 SmoothQuant",
        "Weights and activations in 8-bit integers, for GPUs older than FP8.",
        QuantScheme(QuantSpec("int8"), _INT8_TENSOR, smoothed=True),
        "INT8_SMOOTHQUANT_CFG",
        ("alpha", "smoothquant_form"),
    ),
    Format(
        "int4_awq",
        "INT4 AWQ",
        "Weights in 4-bit integers, chosen by AWQ and GPTQ: about a quarter of the memory, fastest at small batches.",
        QuantScheme(QuantSpec("int4"), smoothed=True),
        "INT4_AWQ_CFG",
        ("group_size",),
        suits_head=True,
    ),
    Format(
        "w4a8_awq",
        "W4A8 AWQ",
        "INT4 AWQ weights with FP8 activations: as small, and faster at large batches on Ada and Hopper GPUs.",
        QuantScheme(QuantSpec("int4"), _FP8_TENSOR, smoothed=True, through_fp8=True),
        "W4A8_AWQ_BETA_CFG",
        ("group_size",),
    ),
)
FORMATS: dict[FormatName, Format] = {format.name: format for format in _FORMATS}
CACHE_FORMATS: dict[CacheFormatName, QuantSpec] = {"fp8": _FP8_TENSOR, "int8": _INT8_TENSOR}


def smoothquant_scheme(form: SmoothQuantForm) -> QuantScheme:
    """The scheme of `int8_sq` in one of its forms, which differ in what the two scales cover."""
    weights = QuantSpec("int8", PER_TENSOR if form.startswith("per_tensor") else PER_ROW)
    return QuantScheme(weights, QuantSpec("int8", PER_ROW if form.endswith("per_token") else PER_TENSOR), smoothed=True)
