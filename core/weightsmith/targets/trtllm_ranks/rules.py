"""What TensorRT-LLM's loader and kernels demand of rank files. Files that break a rule often load and give noise."""

from collections.abc import Iterator

from ...dtypes import round_up
from ...errors import Problem
from ...formats.spec import QuantScheme
from ...models.declared.rank_form import rank_form
from ...wording import listed
from ..layout import Dialect, Request
from ..splitting import head_misfits, stages, width_misfits
from .dialects import is_plugin, rank_dialect
from .names import rank_name

ATTENTION_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)
_EXPERT_FORMATS = ("fp8", "int8_wo", "int4_wo")


def body_dialect(request: Request) -> Dialect | None:
    return None if request.recipe.format == "full_prec" else rank_dialect(request.recipe.format, request)


def kernel_tile(scheme: QuantScheme) -> int | None:
    """The multiple that the weight-only kernels round a rank's widths up to. It is None for other kernels."""
    return None if scheme.inputs and not scheme.through_fp8 else max(64, scheme.weights.group or 0)


def padded_intermediate_size(request: Request) -> int:
    dialect, intermediate_size = body_dialect(request), request.architecture.intermediate_size
    multiple = dialect and (kernel_tile(dialect.scheme) or dialect.scheme.weights.group)
    recipe, kinds = request.recipe, {span.kind for module in request.architecture.layer_modules for span in module.rows}
    pads = (multiple or rank_form(request.architecture).always_pads) and "intermediate" in kinds
    return round_up(intermediate_size, (multiple or 1) * recipe.tp // recipe.ep) if pads else intermediate_size


def splits_embedding(request: Request) -> bool:
    return request.recipe.parallel_embedding or (
        rank_form(request.architecture).splits_embedding and request.recipe.tp > 1
    )


def excluded_by_stage(request: Request) -> list[set[tuple[int, str]]]:
    """The excluded linears as (layer within its file, name)."""
    architecture = request.architecture
    return [
        {
            (place, rank_name(rank_form(architecture), module))
            for place, block in enumerate(map(architecture.layer_block, layers))
            for module in block.linears
            if block.path(module) in request.excluded
        }
        for layers in stages(architecture.layers, request.recipe.pp)
    ]


def misfits(request: Request) -> list[str]:
    architecture, recipe, dialect = request.architecture, request.recipe, body_dialect(request)
    tp, hidden = recipe.tp, architecture.hidden
    if tp > 1 and not rank_form(architecture).splits:
        return ["TensorRT-LLM's class for it gives correct results only with whole layers"]
    if tp % recipe.ep:
        return [f"{tp} GPUs do not make {recipe.ep} equal groups for the experts"]
    if found := head_misfits(architecture, tp):
        return found
    if recipe.parallel_embedding and recipe.embedding_sharding_dim == 1 and hidden % tp:
        return [f"the embedding's width {hidden} does not divide among {tp} GPUs"]
    tile = dialect and kernel_tile(dialect.scheme)
    found = width_misfits(
        request, tile or (dialect and dialect.scheme.weights.group) or 1, padded_intermediate_size(request)
    )
    if tile and not found:
        fused = (architecture.heads + 2 * max(architecture.kv_heads, tp)) * architecture.head_size
        widths = {"hidden size": hidden, "fused QKV width": fused}
        found = [
            f"the {name} {size} is not a multiple of {tile} x TP" for name, size in widths.items() if size % (tile * tp)
        ]
    return found


def problems(request: Request) -> list[Problem]:
    recipe, dialect = request.recipe, body_dialect(request)
    if found := rank_form(request.architecture).problems:
        return found
    found = [*_class_problems(request, dialect), *_embedding_problems(request, dialect)]
    if recipe.format != "full_prec" and dialect is None:
        return [*found, Problem(f"Rank files cannot hold {recipe.format}.", "Use --target compressed-tensors.")]
    if recipe.lm_head and recipe.lm_head != recipe.format:
        cause = f"Rank files have one format for all linears, so the head cannot be {recipe.lm_head}."
        found.append(Problem(cause, "Give --lm-head the value of --format, or use --target modelopt."))
    if dialect is None:
        return found
    scheme = dialect.scheme
    groups = (128,) if scheme.through_fp8 else (64, 128)
    if dialect.pre_quant_scale and scheme.weights.group and scheme.weights.group not in groups:
        cause = f"TensorRT-LLM's {dialect.label} kernel takes no groups of {scheme.weights.group}."
        found.append(Problem(cause, f"Use --group-size {groups[-1]}, or --target modelopt."))
    if kernel_tile(scheme) and recipe.dtype == "float32":
        found.append(Problem(f"TensorRT-LLM's {dialect.label} kernel takes no float32.", "Use --dtype float16."))
    has_stages = recipe.pp <= request.architecture.layers  # the plan refuses more
    return found + (_exclusion_problems(request, dialect) if request.excluded and has_stages else [])


def _class_problems(request: Request, dialect: Dialect | None) -> Iterator[Problem]:
    architecture, recipe, form = request.architecture, request.recipe, rank_form(request.architecture)
    this_class = "TensorRT-LLM's class for this model"
    if recipe.pp > 1 and not form.pipelines:
        yield Problem(f"{this_class} cannot be pipelined.", "Use --pp 1, and split it with --tp.")
    if architecture.experts % recipe.ep:
        sizes = (ep for ep in range(1, architecture.experts + 1) if architecture.experts % ep == recipe.tp % ep == 0)
        yield Problem(
            f"{architecture.experts} experts do not divide into {recipe.ep} groups.", f"Use --ep {listed(sizes)}."
        )
    if form.head_factor != 1 and (recipe.lm_head or recipe.share_embedding):
        yield Problem(
            f"{this_class} wants a head of its own, rescaled and in floats.", "Drop --lm-head and --share-embedding."
        )
    if dialect is None:
        return
    if architecture.experts and recipe.format not in _EXPERT_FORMATS:
        yield Problem(
            f"Rank files cannot hold experts in {recipe.format}.",
            f"Use --format {listed(_EXPERT_FORMATS)}, or --runtime vllm.",
        )
    elif is_plugin(dialect) and not form.has_plain_layers:
        yield Problem(
            f"The SmoothQuant plugins do not compute what {this_class} does.", "Use --smoothquant-form modelopt."
        )
    elif dialect.scheme.weights.clamp and not form.has_plain_layers:
        yield Problem(f"The layers of {dialect.label} do not compute what {this_class} does.", "Use --format fp8.")


def _exclusion_problems(request: Request, dialect: Dialect) -> list[Problem]:
    if is_plugin(dialect) or dialect.scheme.weights.clamp:
        cause = f"{dialect.label} replaces whole blocks, so no linear can be left out."
        return [Problem(cause, "Drop --exclude, or use --target compressed-tensors.")]
    if any(module.expert is not None and not is_quantized for module, is_quantized in request.layer_linears()):
        return [Problem("Rank files cannot leave experts unquantized.", "Narrow --exclude, or use --runtime vllm.")]
    if dialect.scheme.at_load:
        cause = "The loader quantizes every linear of the portable form, so none can be left out."
        return [Problem(cause, "Name the byte order with --weight-order, or drop --exclude.")]
    by_stage, layers = excluded_by_stage(request), stages(request.architecture.layers, request.recipe.pp)
    everywhere = set().union(*by_stage)
    if any(
        own != {(place, name) for place, name in everywhere if place < len(held)}
        for own, held in zip(by_stage, layers, strict=True)
    ):
        cause = "Rank files number each stage's layers from 0, so --exclude has to pick the same places in every stage."
        return [Problem(cause, "Use --pp 1, or a pattern for all layers such as '*.down_proj'.")]
    return []


def _embedding_problems(request: Request, dialect: Dialect | None) -> list[Problem]:
    recipe, found = request.recipe, []
    splits_rows = splits_embedding(request) and recipe.embedding_sharding_dim == 0
    if recipe.int8_embedding and not (dialect and dialect.label == "W8A16"):
        found.append(
            Problem("An INT8 embedding needs INT8 weights.", "Use --format int8_wo, or drop --int8-embedding.")
        )
    if recipe.int8_embedding and splits_rows and recipe.tp > 1:
        cause = "The kernel reads the wrong scales of an INT8 embedding that is split by rows."
        found.append(Problem(cause, "Use --parallel-embedding --embedding-sharding-dim 1, or drop --int8-embedding."))
    if not recipe.share_embedding:
        return found
    obstacles = (
        (request.stores_head, "this model's head is a tensor of its own", "Drop --share-embedding."),
        (recipe.pp > 1, "they are on different pipeline stages", "Use --pp 1."),
        (recipe.tp > 1 and not splits_rows, "they are split differently", "Add --parallel-embedding, on dimension 0."),
        (recipe.lm_head or recipe.int8_embedding, "one of them is quantized", "Drop --share-embedding."),
    )
    return found + [
        Problem(f"The head cannot share the embedding: {why}.", fix) for holds, why, fix in obstacles if holds
    ]
