"""Checks the options that say how much of which devices a job may use."""

import os

from .. import hardware
from ..errors import Problem
from ..formats.catalogue import FORMATS
from ..recipe import Recipe
from ..sources.model import Model
from ..wording import size
from .choices import method_messages, needs_calibration
from .estimates.workload import default_batch_size, estimate_workload
from .messages import Messages


def torchrun_place() -> tuple[int, int] | None:
    """This process's rank, and the number of processes. Clusters set some of these variables for other ends."""
    if not all(os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return None
    return (int(os.environ["RANK"]), count) if (count := int(os.environ["WORLD_SIZE"])) > 1 else None


def uses_library(recipe: Recipe) -> bool:
    """Whether ModelOpt itself has to run."""
    names = ("int4_awq" if recipe.format == "auto" else recipe.format, recipe.lm_head)
    return recipe.method == "modelopt" and any(FORMATS[name].modelopt_preset for name in names if name)


def fitted_to_machine(recipe: Recipe, model: Model) -> tuple[Recipe, Messages]:
    """The recipe with a batch size that keeps within its budget, and what there is to say of its devices."""
    problems, warnings = [], []
    if "," in (recipe.device or "") or torchrun_place():
        if uses_library(recipe):
            problems.append(Problem("ModelOpt's own search runs on one device.", "Use --method gptq, or one device."))
        if recipe.discard_shards:
            problems.append(Problem("Several devices cannot share shards that are discarded.", "Use one device."))
        if not needs_calibration(recipe):
            warnings.append(f"{recipe.format} needs no calibration, so only the first device works.")
    if recipe.discard_shards and recipe.format == "auto" and not recipe.layer_formats:
        problems.append(Problem("The search of --format auto reads every shard twice.", "Drop --discard-shards."))
    if recipe.discard_shards and (not model.download_size or any(source.open for source in model.sources)):
        warnings.append("--discard-shards has no effect: it is for safetensors or pickles that are still on the Hub.")
        recipe = recipe.changed(discard_shards=False)
    elif recipe.discard_shards and recipe.verify and not needs_calibration(recipe):
        warnings.append("With --discard-shards, verifying downloads the model again; --no-verify avoids that.")
    said = Messages.of(problems, warnings) + method_messages(recipe, model.architecture)
    if not recipe.max_memory:
        return recipe, said
    on_gpu = recipe.device.startswith("cuda") if recipe.device else bool(hardware.visible_gpus())
    settings = recipe.calibration
    sizes = (
        [settings.batch_size]
        if settings.batch_size or not settings.length
        else range(default_batch_size(settings.length), 0, -1)
    )
    for batch_size in sizes:
        trial = recipe.changed(calibration=settings.model_copy(update={"batch_size": batch_size}))
        workload = estimate_workload(trial, model, on_gpu=on_gpu)
        if (needed := workload.gpu_bytes if on_gpu else workload.ram_bytes) <= recipe.max_memory:
            return trial, said
    cause = (
        f"Even a layer at a time, the job needs about {size(needed)}, and --max-memory is {size(recipe.max_memory)}."
    )
    return recipe, said + Messages.problem(cause, "Raise it, or use a format without calibration and --no-verify.")
