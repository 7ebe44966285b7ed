"""Puts the estimate of a job's time into words, for the device that would convert."""

from weightsmith import Recipe, hardware
from weightsmith.frontend import Model, converting_gpu, estimate_workload

from ..drawing import roughly


def job_seconds(recipe: Recipe, model: Model) -> float:
    """Estimate a job on this machine. `recipe` has its choices filled in, as a plan's has."""
    return estimate_workload(recipe, model, on_gpu=converting_gpu(recipe, hardware.visible_gpus()) is not None).seconds


def job_time(recipe: Recipe, model: Model) -> str:
    return roughly(job_seconds(recipe, model))


def device_name(recipe: Recipe) -> str:
    gpu = converting_gpu(recipe, hardware.visible_gpus())
    return gpu.name if gpu else "the CPU"


def where_timed(recipe: Recipe) -> str:
    return f"The times are estimates for {device_name(recipe)} of this machine, without any download."
