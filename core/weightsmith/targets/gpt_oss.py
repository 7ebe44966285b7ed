"""The layout that gpt-oss is published in: its experts as stacks of MXFP4, and all else in floats.

It is the only one in which the servers load experts whose gate and up rows alternate.
"""

from dataclasses import replace
from typing import Any

from ..errors import Problem
from ..formats.catalogue import FORMATS, FormatName
from .hugging_face import HuggingFaceLayout, Linears, common_problems
from .layout import Dialect, Field, Layout, Request, Target
from .splitting import head_misfits, width_misfits

STORAGE = {"mxfp4": ("mxfp4", (Field("blocks", "weight", "U8", "fp4_groups"), Field("scales", "scale", "U8")))}


def _dialect(name: FormatName, request: Request) -> Dialect:
    label, fields = STORAGE[name]
    return Dialect(label, replace(FORMATS[name].with_group(None), inputs=None, smoothed=False), fields)


def _describe(request: Request, linears: Linears) -> tuple[dict[str, Any], dict[str, Any]]:
    layers = request.architecture.layers_path
    floats = [f"{layers}.*.self_attn", f"{layers}.*.mlp.router", "model.embed_tokens", "lm_head"]
    return {"modules_to_not_convert": floats, "quant_method": "mxfp4"}, {}


_LAYOUT = HuggingFaceLayout(_dialect, lambda attention: (), _describe, lambda *_: False, stacks_codes=True)


def only_experts(request: Request) -> Request:
    """The request with every linear but the experts excluded."""
    blocks = map(request.architecture.layer_block, range(request.architecture.layers))
    dense = {block.path(module) for block in blocks for module in block.linears if not module.is_routed}
    return replace(request, excluded=request.excluded | dense)


def _problems(request: Request) -> list[Problem]:
    if not request.architecture.has_alternating_experts:
        return [Problem("The gpt-oss layout is only for that model's experts.", "Use --target compressed-tensors.")]
    if request.recipe.kv_cache or request.recipe.lm_head or request.excluded:
        return [
            Problem(
                "The gpt-oss layout quantizes all experts, and nothing else.", "Drop the option that says otherwise."
            )
        ]
    return common_problems(request, "The gpt-oss layout", STORAGE)


def _misfits(request: Request) -> list[str]:
    """The servers split the experts at whole groups, whatever TP is."""
    whole = only_experts(request.changed(tp=1, ep=1))
    return head_misfits(request.architecture, request.recipe.tp) or width_misfits(whole, 32, 0)


def _lay_out(request: Request) -> Layout:
    return _LAYOUT.lay_out(only_experts(request))


GPT_OSS = Target("gpt-oss", "gpt-oss's layout", ("ep",), _problems, _misfits, _lay_out)
