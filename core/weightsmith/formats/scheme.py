"""How the numbers of one linear layer are stored. Declarations only."""

from dataclasses import dataclass
from typing import Literal

Element = Literal["fp8", "fp4", "int8", "int4"]
BITS: dict[Element, int] = {"fp8": 8, "fp4": 4, "int8": 8, "int4": 4}
LARGEST: dict[Element, int] = {"fp8": 448, "fp4": 6, "int8": 127, "int4": 7}

# What a module can hold.
# `weight` is [out, in] and `scale` is [out, groups], even where one value serves every row.
Content = Literal[
    "weight",
    "bias",
    "scale",
    "global_scale",
    "input_scale",
    "pre_scale",
    "key_scale",
    "value_scale",
    "cache_scale",
    "tensor",  # a parameter of any other kind and shape
]


@dataclass(frozen=True)
class Numbers:
    """real = code * scale (* global scale). A scale covers a group within a row, a whole row, or the tensor."""

    element: Element
    group: int | None = None
    per_tensor: bool = False
    # "e8m0" is a power of two; "e4m3" is relative to a global scale for the whole tensor.
    scale_type: Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"] = "float32"
    clamp: float | None = None
    smallest_scale: float = 0.0
    # TensorRT-LLM's own rounding: the weights are cast first, the scale is max / 2^(bits-1), halves round away
    # from zero, and the codes are chosen before the scale is cast.
    like_trtllm: bool = False


@dataclass(frozen=True)
class Scheme:
    weights: Numbers
    inputs: Numbers | None = None
    smoothed: bool = False  # input channels may be rescaled, and the weight's columns the other way
    keeps_pre_scale: bool = False  # the files hold that rescaling; otherwise the producer has to absorb it
    shares_scale: bool = True  # linears with one input have one per-tensor scale, as fusing them needs
    through_fp8: bool = False  # the kernel turns the weights into FP8, under a global scale, before multiplying
    fp8_scales: bool = False  # the kernel holds group scales, and codes times those, in FP8 under a scale for each row
    at_load: bool = False  # the files hold floats, which the runtime rounds when it loads them

    @property
    def static_inputs(self) -> bool:
        """Whether the inputs' range is measured beforehand."""
        return self.inputs is not None and (self.inputs.per_tensor or self.inputs.scale_type == "e4m3")

    @property
    def has_lone_input_scale(self) -> bool:
        """Static FP8 and INT8, whose inputs have one measured scale and no finer ones."""
        return self.inputs is not None and self.inputs.per_tensor and not self.through_fp8

    @property
    def has_global_scale(self) -> bool:
        return self.through_fp8 or self.weights.scale_type == "e4m3"
