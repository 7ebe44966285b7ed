"""The compressed-tensors layout, which vLLM, SGLang and transformers read."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..errors import Problem
from ..formats.catalogue import CACHE_FORMATS, FORMATS, smoothquant_scheme
from ..formats.scheme import BITS, Numbers, Scheme
from ..recipe import FormatName
from .hugging_face import (
    UNASSIGNED,
    Attention,
    HuggingFaceLayout,
    Linears,
    carried_parts,
    common_problems,
    has_bare_layers,
    head_path,
    misfits,
)
from .layout import CACHE_PIECE, FP8_CODES, INT8_CODES, Dialect, Entry, Field, Request, Target

_SCALE = Field("weight_scale", "scale")
_INPUT_SCALE = Field("input_scale", "input_scale", "F32", "one")
_TENSOR_SCALE = Field("weight_scale", "scale", "F32", "one")
PACKED_FIELDS = (Field("weight_packed", "weight", "I32", "words"), _SCALE, Field("weight_shape", "dimensions", "I64"))
FP4_FIELDS = (
    Field("weight_packed", "weight", "U8", "fp4_pairs"),
    replace(_SCALE, dtype="F8_E4M3"),
    Field("weight_global_scale", "global_scale", "F32", "one", reciprocal=True),
    Field("input_global_scale", "input_scale", "F32", "one", reciprocal=True),
)
_PACKED = "pack-quantized"
_SCALE_DTYPES = {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}


def as_served(scheme: Scheme) -> Scheme:
    """W4A8 in groups of 128 goes to a kernel of vLLM's that rounds its scales. No server takes other groups."""
    weights, inputs = scheme.weights, scheme.inputs and scheme.inputs.element
    return replace(scheme, fp8_scales=(weights.element, weights.group, inputs) == ("int4", 128, "fp8"))


def _dialect(name: FormatName, request: Request) -> Dialect:
    scheme, form = FORMATS[name].with_group(request.recipe.group_size), request.recipe.smoothquant_form

    def with_model_scales(scheme: Scheme) -> Scheme:
        return replace(scheme, weights=replace(scheme.weights, scale_type=request.dtype))

    match name:
        case "fp8":
            return Dialect("float-quantized", scheme, (FP8_CODES, _TENSOR_SCALE, _INPUT_SCALE))
        case "fp8_dynamic":
            return Dialect("float-quantized", with_model_scales(scheme), (FP8_CODES, _SCALE))
        case "mxfp8":
            return Dialect("mxfp8-quantized", scheme, (FP8_CODES, replace(_SCALE, dtype="U8")))
        case "nvfp4":
            return Dialect("nvfp4-pack-quantized", scheme, FP4_FIELDS)
        case "int8_sq":
            scheme = with_model_scales(smoothquant_scheme(form or "per_channel_per_token"))
            scale = replace(_SCALE, form="one") if scheme.weights.per_tensor else _SCALE
            fields = (INT8_CODES, scale, *(_INPUT_SCALE,) * scheme.static_inputs)
            return Dialect("int-quantized", scheme, fields)
        case "w4a8_awq":  # this layout's W4A8 scales each token as it is served
            scheme = replace(scheme, inputs=Numbers("fp8"), through_fp8=False)
    return Dialect(_PACKED, as_served(with_model_scales(scheme)), PACKED_FIELDS)


def _cache_entries(attention: Attention) -> Iterator[Entry]:
    fields = (Field("k_scale", "key_scale", "F32", "one"), Field("v_scale", "value_scale", "F32", "one"))
    yield Entry(UNASSIGNED, attention.whole, (CACHE_PIECE,), fields)


def _arguments(numbers: Numbers, *, is_input: bool) -> dict[str, Any]:
    """The fewest keys that say it, so that older readers accept them."""
    keys: dict[str, Any] = {
        "num_bits": BITS[numbers.element],
        "type": "float" if numbers.element.startswith("fp") else "int",
        "symmetric": True,
        "strategy": "tensor" if numbers.per_tensor else "token" if is_input else "channel",
        "dynamic": is_input and not numbers.per_tensor,
    }
    if numbers.group:
        keys |= {"strategy": "group", "group_size": numbers.group}
    if numbers.scale_type == "e4m3":
        keys |= {"strategy": "tensor_group", "dynamic": "local" if is_input else False}
    if numbers.scale_type in _SCALE_DTYPES:
        keys["scale_dtype"] = _SCALE_DTYPES[numbers.scale_type]
    return keys


def _anywhere(path: str) -> str:
    return f"re:(.*\\.)?{re.escape(path)}$"


def _as_matched(request: Request, path: str) -> str:
    """Readers match their own names, which for a draft or a model of several parts are not the files'."""
    architecture = request.architecture
    if not (architecture.carried or architecture.draft):
        return path
    start = architecture.layers_path.rpartition(".")[0] + "."
    is_head = path == architecture.head_block.module("head").path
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
    wholes = (*(path.removeprefix(start) for path in linears.plain_experts), *carried_parts(architecture))
    yield from (f"re:(.*\\.)?{re.escape(whole)}(\\..*)?$" for whole in wholes)


def _describe(request: Request, linears: Linears) -> tuple[dict[str, Any], dict[str, Any]]:
    head = head_path(request)
    targets: dict[Dialect, list[str]] = {}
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

    It takes quantized Conv1D layers for floats, leaves out the global scales of NVFP4 experts, and fills Llama 4's
    experts at random unless each is stored by itself.
    """
    if str(request.config.get("model_type")).startswith("llama4") and linears.plain_experts:
        return True
    has_conv1d = not request.recipe.native and any(m.transposed and codes for m, codes in request.layer_linears())
    return has_conv1d or any(dialect.scheme.has_global_scale for dialect in linears.experts.values())


_LAYOUT = HuggingFaceLayout(_dialect, _cache_entries, _describe, _is_misread)


def _problems(request: Request) -> list[Problem]:
    found = common_problems(request)
    if request.recipe.smoothquant_form == "modelopt":
        cause = "compressed-tensors cannot store the pre-scale of ModelOpt's SmoothQuant."
        found.append(Problem(cause, "Use --smoothquant-form per_channel, which folds it, or --target modelopt."))
    return found


COMPRESSED_TENSORS = Target(
    "compressed-tensors", "compressed-tensors", ("native",), _problems, misfits, _LAYOUT.lay_out
)
