"""Scales that do not come from calibration alone: those from a file, and the floor under static input scales."""

from collections.abc import Iterator

from ..architecture import Architecture
from ..errors import Problem, Refused
from ..files import absolute
from ..formats.catalogue import FORMATS
from ..recipe import Recipe
from ..targets.layout import Layout, Request
from ..targets.trtllm_ranks.scale_archive import GivenScales
from .messages import Messages

# Squared ReLU is nearly zero on some samples and large on others, so a measured range can be far too narrow.
_SQUARED_RELU_FLOOR = 0.01


def given_scale_problems(recipe: Recipe, architecture: Architecture) -> Iterator[Problem]:
    if not recipe.scales:
        return
    fix = "Drop --scales to calibrate."
    if recipe.format != "fp8" and (FORMATS[recipe.plain_format].methods or not recipe.kv_cache):
        yield Problem(f"--scales holds FP8 scales, which {recipe.format} cannot use.", f"Use --format fp8. Or: {fix}")
    if recipe.kv_cache == "int8" or recipe.lm_head or recipe.quantizes_extra_heads:
        yield Problem("--scales covers only the layers' FP8 linears and an FP8 KV cache.", fix)
    if architecture.experts or any(module.role == "other" for module in architecture.layer_modules):
        yield Problem("--scales has no names for this model's linears.", fix)


def with_input_floor(request: Request, layout: Layout) -> tuple[Request, Messages]:
    """The request with a floor under its static input scales, if the model's activation needs one."""
    recipe, floor = request.recipe, _SQUARED_RELU_FLOOR
    if not any(scheme.has_lone_input_scale for block in layout.blocks for scheme in block.schemes.values()):
        idle = Messages.warning(f"--min-input-scale has no effect on {recipe.format}.")
        return request, idle if recipe.min_input_scale else Messages()
    if recipe.min_input_scale is not None or request.architecture.activation != "relu2" or recipe.scales:
        return request, Messages()
    note = f"Input scales are at least {floor}, as squared ReLU needs; --min-input-scale 0 lifts that."
    return request.changed(min_input_scale=floor), Messages.note(note)


def read_given_scales(request: Request, layout: Layout) -> tuple[GivenScales | None, Messages]:
    """The scales in the file that `--scales` names, checked against the layout."""
    if not request.recipe.scales:
        return None, Messages()
    try:
        scales = GivenScales.read(absolute(request.recipe.scales), request.architecture)
    except Refused as error:
        return None, Messages.of(error.problems)
    said = Messages.of(scales.problems(layout))
    if request.recipe.kv_cache and not scales.has_cache:
        said += Messages.warning(f"{scales.path} lacks scales for the KV cache, so those are 1.")
    return scales, said
