"""Each format as TensorRT-LLM's rank files store it."""

from dataclasses import replace

from ...formats.catalogue import FORMATS, FormatChoice, SmoothQuantForm, smoothquant_scheme
from ...formats.spec import BITS, Element, QuantScheme, QuantSpec
from ..layout import FP8_CODES, INT8_CODES, WEIGHT, Dialect, Field, Request

FP8_ROW_CLAMP = 1200.0
_PLUGIN_LABELS: dict[SmoothQuantForm, str] = {
    "per_tensor": "W8A8_SQ_PER_TENSOR_PLUGIN",
    "per_channel": "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN",
    "per_tensor_per_token": "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN",
    "per_channel_per_token": "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN",
}
_SCALE = Field("weights_scaling_factor", "scale", "F32")
_GLOBAL_SCALE = Field("weights_scaling_factor_2", "global_scale", "F32", "one")
_INPUT_SCALE = Field("activation_scaling_factor", "input_scale", "F32", "one")
_PRE_QUANT_SCALE = Field("prequant_scaling_factor", "pre_quant_scale", form="vector")


def rank_dialect(name: FormatChoice, request: Request) -> Dialect | None:
    """How rank files store a format, or None for one that they cannot hold."""
    if name == "auto":
        return None
    recipe = request.recipe
    scheme = FORMATS[name].with_group(recipe.group_size)
    awq_fields = (Field("weight", "weight", "I8", "row_pairs"), _SCALE)
    match name:
        case "fp8":
            return Dialect("FP8", scheme, (FP8_CODES, replace(_SCALE, form="one"), _INPUT_SCALE))
        case "fp8_dynamic":
            spec = QuantSpec("fp8", clamp=FP8_ROW_CLAMP, smallest_scale=1 / (448 * 512))
            fields = (FP8_CODES, Field("per_channel_scale", "scale", "F32", "vector"))
            return Dialect("FP8_PER_CHANNEL_PER_TOKEN", QuantScheme(spec, spec), fields)
        case "nvfp4":
            scalars = (replace(field, form="scalar") for field in (_GLOBAL_SCALE, _INPUT_SCALE))
            codes = Field("weight", "weight", "U8", "fp4_pairs")
            return Dialect("NVFP4", scheme, (codes, replace(_SCALE, dtype="F8_E4M3"), *scalars))
        case "int8_wo" | "int4_wo":
            return _weight_only(scheme.weights.element, request)
        case "int4_awq":
            return Dialect("W4A16_AWQ", scheme, awq_fields, _PRE_QUANT_SCALE)
        case "w4a8_awq":
            return Dialect("W4A8_AWQ", scheme, (*awq_fields, _GLOBAL_SCALE, _INPUT_SCALE), _PRE_QUANT_SCALE)
        case "int8_sq" if recipe.smoothquant_form in _PLUGIN_LABELS:
            return _plugin(recipe.smoothquant_form)
        case "int8_sq":
            vector = replace(_SCALE, form="vector")
            return Dialect("W8A8_SQ_PER_CHANNEL", scheme, (INT8_CODES, vector, _INPUT_SCALE), _PRE_QUANT_SCALE)
    return None


def int8_embedding(request: Request) -> tuple[QuantScheme, tuple[Field, ...]]:
    scheme = QuantScheme(QuantSpec("int8", scale_type=request.dtype, like_trtllm=True))
    return scheme, (INT8_CODES, Field("per_token_scale", "scale", form="vector"))


def is_plugin(dialect: Dialect) -> bool:
    return dialect.label in _PLUGIN_LABELS.values()


def _weight_only(element: Element, request: Request) -> Dialect:
    label, order = f"W{BITS[element]}A16", request.recipe.weight_order
    spec = QuantSpec(element, scale_type=request.dtype, like_trtllm=True)
    if order is None or order == "portable":
        return Dialect(label, QuantScheme(spec, at_load=True), (WEIGHT,))
    fields = (Field("weight", "weight", "I8", order), Field("per_channel_scale", "scale", form="vector"))
    return Dialect(label, QuantScheme(spec), fields)


def _plugin(form: SmoothQuantForm) -> Dialect:
    scheme = replace(smoothquant_scheme(form), shares_scale=False)
    fields = [INT8_CODES, Field("per_channel_scale", "scale", "F32", "cell" if scheme.weights.per_tensor else "row")]
    if scheme.static_inputs:
        fields.append(Field("act_scale", "input_scale", "F32", "cell"))
    smoother = Field("smoother", "pre_quant_scale", "F32", "row", reciprocal=True)
    return Dialect(_PLUGIN_LABELS[form], scheme, tuple(fields), smoother, folds_into_norms=True)
