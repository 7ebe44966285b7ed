"""Declares how the weights and the inputs of one linear are quantized. This file does no arithmetic on tensors."""

from dataclasses import dataclass, replace
from typing import Literal

from ..dtypes import ceil_div

Element = Literal["fp8", "fp4", "int8", "int4"]
BITS: dict[Element, int] = {"fp8": 8, "fp4": 4, "int8": 8, "int4": 4}
LARGEST: dict[Element, int] = {"fp8": 448, "fp4": 6, "int8": 127, "int4": 7}
# "e8m0" is a power of two. "e4m3" is an FP8 number that is relative to a global scale for the whole tensor.
ScaleType = Literal["float32", "float16", "bfloat16", "e4m3", "e8m0"]
SCALE_BYTES: dict[ScaleType, int] = {"e4m3": 1, "e8m0": 1, "float16": 2, "bfloat16": 2, "float32": 4}

# The rows and columns that one scale covers, where None means all of them. (1, 128) is groups of 128.
ScaleBlock = tuple[int | None, int | None]
PER_TENSOR: ScaleBlock = (None, None)
PER_ROW: ScaleBlock = (1, None)

# The tensors that a module can have in memory.
Content = Literal[
    "weight",  # [out, in]: floats, or codes once it is quantized
    "bias",
    "scale",  # [out, groups]: a scale that covers several rows is repeated for each of them
    "zero_point",  # like the scale
    "global_scale",
    "input_scale",
    "pre_quant_scale",  # [in]: the input is multiplied by it
    "key_scale",
    "value_scale",
    "cache_scale",
    "tensor",  # a parameter of any other kind and shape
]


@dataclass(frozen=True)
class QuantSpec:
    """How one tensor is quantized: real = (code - zero point) * scale * global scale.

    Only an asymmetric spec has zero points, and only one with "e4m3" scales has a global scale.
    """

    element: Element
    block: ScaleBlock = PER_ROW
    scale_type: ScaleType = "float32"
    symmetric: bool = True
    clamp: float | None = None  # values are clamped to this magnitude first
    smallest_scale: float = 0.0
    # TensorRT-LLM's own rounding: the weights are cast first, the scale is amax / 2^(bits-1), halves round away
    # from zero, and the codes are chosen before the scale is cast.
    like_trtllm: bool = False

    @property
    def per_tensor(self) -> bool:
        return self.block == PER_TENSOR

    @property
    def group(self) -> int | None:
        """The number of columns under one scale, or None for all."""
        return self.block[1]

    @property
    def block_rows(self) -> int:
        """The height of a 2-D block. It is 1 for every other spec, whose rows can be quantized one by one."""
        return self.block[0] or 1

    def with_group(self, group: int | None) -> "QuantSpec":
        return replace(self, block=(1, group))

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, columns] matrix, as files store them. Edge blocks may be partial."""
        height, width = self.block
        return ceil_div(rows, height or rows), ceil_div(columns, width or columns)

    def scale_columns(self, columns: range) -> range:
        """The columns of the scales that cover these columns of the matrix."""
        return range(columns.start // self.group, ceil_div(columns.stop, self.group)) if self.group else range(1)

    def stored_bytes(self, rows: int, columns: int) -> float:
        """The size of a matrix's codes, scales and zero points."""
        scale_rows, scale_columns = self.scale_shape(rows, columns)
        code_bytes = BITS[self.element] / 8
        for_each_block = SCALE_BYTES[self.scale_type] + (0 if self.symmetric else code_bytes)
        return rows * columns * code_bytes + scale_rows * scale_columns * for_each_block


@dataclass(frozen=True)
class QuantScheme:
    """How one linear is quantized: its weight, its input, and what the runtime does with them."""

    weights: QuantSpec
    inputs: QuantSpec | None = None
    smoothed: bool = False  # input channels may be rescaled, and the weight's columns the other way
    stores_pre_quant_scale: bool = False  # the files hold that rescaling; otherwise the module before absorbs it
    shares_scale: bool = True  # linears with one input have one per-tensor scale, as fusing them needs
    through_fp8: bool = False  # the kernel turns the weights into FP8, under a global scale, before multiplying
    fp8_scales: bool = False  # the kernel holds group scales, and codes times those, in FP8 under a scale for each row
    at_load: bool = False  # the files hold floats, which the runtime quantizes when it loads them

    @property
    def static_inputs(self) -> bool:
        """Whether the inputs' range is measured during calibration, and not while serving."""
        return self.inputs is not None and (self.inputs.per_tensor or self.inputs.scale_type == "e4m3")

    @property
    def has_lone_input_scale(self) -> bool:
        """Whether the inputs have one measured scale and no finer ones, as in static FP8 and INT8."""
        return self.inputs is not None and self.inputs.per_tensor and not self.through_fp8

    @property
    def has_global_scale(self) -> bool:
        return self.through_fp8 or self.weights.scale_type == "e4m3"
