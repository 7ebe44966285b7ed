"""ModelOpt's unified Hugging Face layout, which TensorRT-LLM, Edge-LLM, vLLM and SGLang read."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from ..errors import Problem
from ..formats.catalogue import FORMATS, FormatName
from ..formats.spec import BITS, QuantSpec
from .hugging_face import (
    UNASSIGNED,
    Attention,
    HuggingFaceLayout,
    Linears,
    common_problems,
    is_before_layers,
    misfits,
    mtp_parts,
    passthrough_parts,
    sglang_fused,
    stored_parts,
)
from .layout import CACHE_PIECE, FP8_CODES, INT8_CODES, Dialect, Entry, Field, Request, Target

_INT4_CODES = Field("weight", "weight", "U8", "row_pairs")
_SCALE = Field("weight_scale", "scale", "F32")
_ROW_SCALE = replace(_SCALE, form="vector")
_GLOBAL_SCALE = Field("weight_scale_2", "global_scale", "F32", "scalar")
_INPUT_SCALE = Field("input_scale", "input_scale", "F32", "scalar")
PRE_QUANT_SCALE = Field("pre_quant_scale", "pre_quant_scale", form="vector")
_FP4_FIELDS = (Field("weight", "weight", "U8", "fp4_pairs"), replace(_SCALE, dtype="F8_E4M3"))

STORAGE: dict[FormatName, tuple[str, tuple[Field, ...]]] = {
    "fp8": ("FP8", (FP8_CODES, replace(_SCALE, form="scalar"), _INPUT_SCALE)),
    "fp8_dynamic": ("FP8_PER_CHANNEL_PER_TOKEN", (FP8_CODES, _ROW_SCALE)),
    "mxfp8": ("MXFP8", (FP8_CODES, replace(_SCALE, dtype="U8"))),
    "nvfp4": ("NVFP4", (*_FP4_FIELDS, _GLOBAL_SCALE, _INPUT_SCALE)),
    "nvfp4_wo": ("W4A16_NVFP4", (*_FP4_FIELDS, _GLOBAL_SCALE)),
    "int8_wo": ("W8A16", (INT8_CODES, _ROW_SCALE)),
    "int4_wo": ("W4A16_AWQ", (_INT4_CODES, _SCALE)),
    "int8_sq": ("W8A8_SQ_PER_CHANNEL", (INT8_CODES, _ROW_SCALE, _INPUT_SCALE)),
    "int4_awq": ("W4A16_AWQ", (_INT4_CODES, _SCALE)),
    "w4a8_awq": ("W4A8_AWQ", (_INT4_CODES, _SCALE, _GLOBAL_SCALE, _INPUT_SCALE)),
}


def _dialect(name: FormatName, request: Request) -> Dialect:
    label, fields = STORAGE[name]
    dialect = Dialect(label, FORMATS[name].with_group(request.recipe.group_size), fields)
    if name == "int8_sq":
        return replace(dialect, pre_quant_scale=PRE_QUANT_SCALE)
    if name in ("int4_awq", "w4a8_awq") or (name == "int4_wo" and request.recipe.runtime == "trtllm"):
        return replace(
            dialect, pre_quant_scale=PRE_QUANT_SCALE, folds_into_norms=True, ignores_fused_pre_quant_scales=True
        )
    return dialect


def _cache_entries(attention: Attention) -> Iterator[Entry]:
    yield Entry(UNASSIGNED, attention.key, (CACHE_PIECE,), (Field("k_scale", "key_scale", "F32", "scalar"),))
    yield Entry(UNASSIGNED, attention.value, (CACHE_PIECE,), (Field("v_scale", "value_scale", "F32", "scalar"),))


def _algorithm(dialect: Dialect) -> dict[str, Any]:
    keys: dict[str, Any] = {"quant_algo": dialect.label}
    if group := dialect.scheme.weights.group:
        keys["group_size"] = group
    if dialect.scheme.weights.element == "int4":
        keys |= {"has_zero_point": False, "pre_quant_scale": dialect.pre_quant_scale is not None}
    return keys


def _float_numbers(spec: QuantSpec, *, is_input: bool) -> dict[str, Any]:
    is_static = spec.per_tensor or spec.scale_type == "e4m3"
    keys: dict[str, Any] = {"dynamic": is_input and not is_static, "num_bits": BITS[spec.element], "type": "float"}
    if spec.group:
        keys["group_size"] = spec.group
    if not is_static:
        keys["strategy"] = "group" if spec.group else "token" if is_input else "channel"
    return keys


def _sglang_exclusions(request: Request, linears: Linears) -> set[str]:
    """SGLang nests the layers of a model of several parts in its own way, so these patterns start at the layers.

    It also rewrites `attn.qkv` in every pattern, for the sake of vision towers; a wildcard for the dot escapes that.
    """
    architecture = request.architecture
    if request.recipe.runtime != "sglang" or not architecture.passthrough:
        return set()
    start = architecture.layers_path.rpartition(".")[0]
    fused = ("*".join(name.rsplit(".", 1)) for path in linears.plain for name in sglang_fused(path))
    paths = [*linears.plain, *fused, *(f"{path}*" for path in linears.plain_experts)]
    return {f"*{path.removeprefix(start)}" for path in paths if path.startswith(f"{architecture.layers_path}.")}


def _describe(request: Request, linears: Linears) -> tuple[dict[str, Any], dict[str, Any]]:
    """Some runtimes read config.json and others the separate file, so both say the same."""
    prev_op = {"name": "modelopt", "version": version("nvidia-modelopt")}
    tables = request.architecture.embedding_block
    embedding = stored_parts(request, tables, tables.module("embedding")) if tables.modules else {}
    wildcards = [
        *(f"{path}*" for path in linears.plain_experts),
        *(f"*.{path.partition('.')[2]}" for path in linears.plain if is_before_layers(request.architecture, path)),
        *(f"*{part}*" for part in passthrough_parts(request.architecture)),
        *(f"*{part}.*" for part in mtp_parts(request.architecture)),
    ]
    excluded = sorted([*linears.plain, *embedding, *wildcards, *_sglang_exclusions(request, linears)])
    dialects = set(linears.quantized.values())
    flat: dict[str, Any] = {}
    if len(dialects) > 1 or (dialects and request.recipe.format == "full_prec"):
        layers = {path: _algorithm(dialect) for path, dialect in linears.named_for(request).items()}
        nested: dict[str, Any] = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    elif dialects:
        (dialect,) = dialects
        nested, scheme = _algorithm(dialect), dialect.scheme
        if scheme.inputs and scheme.weights.element.startswith("fp"):
            inputs, weights = (
                _float_numbers(scheme.inputs, is_input=True),
                _float_numbers(scheme.weights, is_input=False),
            )
            flat["config_groups"] = {
                "group_0": {"input_activations": inputs, "weights": weights, "targets": ["Linear"]}
            }
    else:
        nested, excluded = {"quant_algo": None}, []
    flat |= {key: value for key, value in nested.items() if key not in ("has_zero_point", "pre_quant_scale")}
    flat |= {"ignore": excluded, "producer": prev_op, "quant_method": "modelopt"}
    if request.recipe.kv_cache:
        flat["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
    nested |= {"kv_cache_quant_algo": "FP8" if request.recipe.kv_cache else None, "exclude_modules": excluded}
    return flat, {"hf_quant_config.json": {"producer": prev_op, "quantization": nested}}


def _problems(request: Request) -> list[Problem]:
    recipe, found = request.recipe, common_problems(request, "ModelOpt's layout", STORAGE)
    if recipe.smoothquant_form not in (None, "modelopt", "per_channel"):
        cause = f"ModelOpt's layout has no {recipe.smoothquant_form} SmoothQuant."
        found.append(Problem(cause, "Use --target compressed-tensors or trtllm-ranks."))
    if recipe.lm_head == "int4_awq" and (rows := request.architecture.head_block.module("head").shape[0]) % 2:
        cause = f"ModelOpt packs INT4 rows in pairs, and the head has {rows}."
        found.append(Problem(cause, "Use --lm-head fp8, or --target compressed-tensors."))
    return found


def _is_misread(request: Request, linears: Linears) -> bool:
    """transformers does not know this layout: it skips the scales, and takes the codes for weights."""
    return bool(linears.quantized)


_LAYOUT = HuggingFaceLayout(_dialect, _cache_entries, _describe, _is_misread)
MODELOPT = Target("modelopt", "ModelOpt's Hugging Face layout", ("native", "ep"), _problems, misfits, _LAYOUT.lay_out)
