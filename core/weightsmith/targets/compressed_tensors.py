"""The compressed-tensors layout, which vLLM, SGLang and transformers read."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..errors import Problem
from ..formats.catalogue import CACHE_FORMATS, FormatName, smoothquant_scheme
from ..formats.spec import BITS, QuantScheme, QuantSpec
from .hugging_face import (
    UNASSIGNED,
    Attention,
    HuggingFaceLayout,
    Linears,
    common_problems,
    has_bare_layers,
    head_path,
    is_before_layers,
    misfits,
    mtp_parts,
    passthrough_parts,
)
from .layout import CACHE_PIECE, FP8_CODES, INT8_CODES, MODEL_DTYPE, Dialect, Entry, Field, Request, Target

_SCALE = Field("weight_scale", "scale")
_INPUT_SCALE = Field("input_scale", "input_scale", "F32", "one")
_TENSOR_SCALE = Field("weight_scale", "scale", "F32", "one")
PACKED_FIELDS = (Field("weight_packed", "weight", "I32", "words"), _SCALE, Field("weight_shape", "dimensions", "I64"))
ZERO_POINT = Field("weight_zero_point", "zero_point", "I32", "column_words")
FP4_FIELDS = (
    Field("weight_packed", "weight", "U8", "fp4_pairs"),
    replace(_SCALE, dtype="F8_E4M3"),
    Field("weight_global_scale", "global_scale", "F32", "one", reciprocal=True),
    Field("input_global_scale", "input_scale", "F32", "one", reciprocal=True),
)
_PACKED = "pack-quantized"
_SCALE_DTYPES = {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


# Each format's name in the config, and the tensors that one linear is stored as.
STORAGE: dict[FormatName, tuple[str, tuple[Field, ...]]] = {
    "fp8": ("float-quantized", (FP8_CODES, _TENSOR_SCALE, _INPUT_SCALE)),
    "fp8_dynamic": ("float-quantized", (FP8_CODES, _SCALE)),
    "fp8_block": ("float-quantized", (FP8_CODES, _SCALE)),
    "mxfp8": ("mxfp8-quantized", (FP8_CODES, replace(_SCALE, dtype="U8"))),
    "nvfp4": ("nvfp4-pack-quantized", FP4_FIELDS),
    "nvfp4_wo": ("nvfp4-pack-quantized", FP4_FIELDS[:3]),
    "mxfp4": ("mxfp4-pack-quantized", (FP4_FIELDS[0], replace(_SCALE, dtype="U8"))),
    "int8_wo": (_PACKED, PACKED_FIELDS),
    "int4_wo": (_PACKED, PACKED_FIELDS),
    "int8_sq": ("int-quantized", (INT8_CODES, _SCALE)),
    "int4_awq": (_PACKED, PACKED_FIELDS),
    "w4a8_awq": (_PACKED, PACKED_FIELDS),
}


def as_served(scheme: QuantScheme) -> QuantScheme:
    """The scheme as a server computes it. vLLM's kernel for W4A8 in groups of 128 rounds the scales to FP8."""
    weights, inputs = scheme.weights, scheme.inputs and scheme.inputs.element
    return replace(scheme, fp8_scales=(weights.element, weights.group, inputs) == ("int4", 128, "fp8"))


def _dialect(name: FormatName, request: Request) -> Dialect:
    (label, fields), scheme = STORAGE[name], request.scheme_of(name)
    if name == "int8_sq":
        scheme = smoothquant_scheme(request.recipe.smoothquant_form or "per_channel_per_token")
        if scheme.weights.per_tensor:
            fields = (INT8_CODES, replace(_SCALE, form="one"))
        if scheme.static_inputs:
            fields += (_INPUT_SCALE,)
    if name == "w4a8_awq":  # this layout's W4A8 scales each token as it is served
        scheme = as_served(replace(scheme, inputs=QuantSpec("fp8"), through_fp8=False))
    if name == "mxfp4" and name in request.weights_only:  # whatever the config says, so calibration assumes the same
        scheme = replace(scheme, inputs=None)
    if any(field.holds == "scale" and field.dtype == MODEL_DTYPE for field in fields):
        scheme = replace(scheme, weights=replace(scheme.weights, scale_type=request.dtype))
    return Dialect(label, scheme, fields if scheme.weights.symmetric else (*fields, ZERO_POINT))


def _cache_entries(attention: Attention) -> Iterator[Entry]:
    fields = (Field("k_scale", "key_scale", "F32", "one"), Field("v_scale", "value_scale", "F32", "one"))
    yield Entry(UNASSIGNED, attention.whole, (CACHE_PIECE,), fields)


def _arguments(spec: QuantSpec, *, is_input: bool) -> dict[str, Any]:
    """A spec as the config states it, in the fewest keys so that older readers accept it."""
    keys: dict[str, Any] = {
        "num_bits": BITS[spec.element],
        "type": "float" if spec.element.startswith("fp") else "int",
        "symmetric": spec.symmetric,
        "strategy": "tensor" if spec.per_tensor else "token" if is_input else "channel",
        "dynamic": is_input and not spec.per_tensor,
    }
    if spec.block_rows > 1:
        keys |= {"strategy": "block", "block_structure": list(spec.block)}
    elif spec.group:
        keys |= {"strategy": "group", "group_size": spec.group}
    if spec.scale_type == "e4m3":
        keys |= {"strategy": "tensor_group", "dynamic": "local" if is_input else False}
    if spec.scale_type in _SCALE_DTYPES:
        keys["scale_dtype"] = _SCALE_DTYPES[spec.scale_type]
    return keys


def _anywhere(path: str) -> str:
    return f"re:(.*\\.)?{re.escape(path)}$"


def _as_matched(request: Request, path: str) -> str:
    """A linear's path as the config gives it. It is a pattern where runtimes nest the model in one of their own."""
    architecture = request.architecture
    start = architecture.layers_path.rpartition(".")[0] + "."
    is_head = path == architecture.head_block.module("head").path
    if architecture.stands_alone and not (architecture.passthrough or is_before_layers(architecture, path)):
        return path
    return _anywhere(path.rpartition(".")[2] if is_head else path.removeprefix(start))


def _spellings(request: Request, path: str) -> Iterator[str]:
    yield _as_matched(request, path)
    if has_bare_layers(request) and path.startswith("model.layers."):
        yield path.removeprefix("model.")


def _ignored(request: Request, linears: Linears) -> Iterator[str]:
    architecture, head = request.architecture, request.architecture.head_block.module("head")
    start = architecture.layers_path.rpartition(".")[0] + "."
    yield from (name for path in linears.plain for name in _spellings(request, path))
    if not (request.recipe.lm_head or architecture.runnable.is_own or head.places[0] in linears.plain):
        yield head.places[0]
    yield from linears.plain_in_memory
    wholes = (
        *(path.removeprefix(start) for path in linears.plain_experts),
        *passthrough_parts(architecture),
        *mtp_parts(architecture),
    )
    yield from (f"re:(.*\\.)?{re.escape(whole)}(\\..*)?$" for whole in wholes)


def _describe(request: Request, linears: Linears) -> tuple[dict[str, Any], dict[str, Any]]:
    head = head_path(request)
    # transformers unpacks all experts by the first group.
    targets: dict[Dialect, list[str]] = {dialect: [] for dialect in linears.experts.values()}
    for path, dialect in linears.named_for(request).items():
        if path != head:
            targets.setdefault(dialect, []).extend(_spellings(request, path))
    # In a mix every linear is named: vLLM would match a fused one by its class before it looks at its parts' names.
    if len(targets) == 1:
        targets = {dialect: ["Linear"] for dialect in targets}
    if head in linears.quantized:
        targets.setdefault(linears.quantized[head], []).append(_anywhere(head.rpartition(".")[2]))
    groups = {
        f"group_{number}": {
            "targets": names,
            "format": dialect.label,
            "weights": _arguments(dialect.scheme.weights, is_input=False),
            "input_activations": dialect.scheme.inputs and _arguments(dialect.scheme.inputs, is_input=True),
        }
        for number, (dialect, names) in enumerate(targets.items())
    }
    labels = {dialect.label for dialect in targets} or {"dense"}
    if request.recipe.runtime == "sglang" and any(dialect.label == _PACKED for dialect in linears.experts.values()):
        labels = {_PACKED}  # its loader of integer experts reads this, where all else reads each group's own format
    config = {
        "quant_method": "compressed-tensors",
        "format": labels.pop() if len(labels) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": list(_ignored(request, linears)) if targets else [],
    }
    if request.recipe.kv_cache:
        config["kv_cache_scheme"] = _arguments(CACHE_FORMATS[request.recipe.kv_cache], is_input=True)
    return config, {}


def _is_misread(request: Request, linears: Linears) -> bool:
    """Three kinds of layer go wrong in transformers.

    It takes quantized Conv1D layers for floats. It unpacks all experts alike, without global scales, zero points or
    blocks. And where its class knows experts only as stacks, it fills them at random.
    """
    schemes = {dialect.scheme for dialect in linears.experts.values()}
    if schemes and request.architecture.runnable.expert_files == "stacked":
        return True
    are_restacked = request.architecture.runnable.expert_files == "apart"
    has_conv1d = not request.recipe.native and any(m.transposed and codes for m, codes in request.layer_linears())
    return has_conv1d or (are_restacked and (len(schemes) > 1 or not all(map(_suits_restacking, schemes))))


def _suits_restacking(scheme: QuantScheme) -> bool:
    weights = scheme.weights
    return weights.symmetric and not scheme.has_global_scale and not (weights.element == "fp8" and weights.group)


_LAYOUT = HuggingFaceLayout(_dialect, _cache_entries, _describe, _is_misread)


def _problems(request: Request) -> list[Problem]:
    found = common_problems(request, "compressed-tensors", STORAGE)
    if request.recipe.smoothquant_form == "modelopt":
        cause = "compressed-tensors cannot store the pre-scale of ModelOpt's SmoothQuant."
        found.append(Problem(cause, "Use --smoothquant-form per_channel, which folds it, or --target modelopt."))
    return found


COMPRESSED_TENSORS = Target(
    "compressed-tensors",
    "compressed-tensors",
    ("native", "ep"),
    _problems,
    misfits,
    _LAYOUT.lay_out,
    has_zero_points=True,
)
