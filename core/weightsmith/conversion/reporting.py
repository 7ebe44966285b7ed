"""Writes all that a job leaves besides the weights: configs, side files, the model card, the recipe and the report."""

import shutil
from pathlib import Path

import torch

from ..events import Notice
from ..files import json_bytes, write_atomically
from ..local_inputs import remember
from ..models.experts import FEWEST_EXPERT_TOKENS
from ..output_folder import digest_of
from ..pipeline.device import peak_memory
from ..planning.messages import Messages
from ..planning.output.card import CARD_FILE, with_quality
from ..planning.output.privacy import PrivateNote, aliases, public_recipe, public_text, without_origins
from ..planning.plan import OutputSpec
from ..planning.runtimes.serving import serving_command
from ..recipe_file import RECIPE_FILE, recipe_to_yaml
from ..report import Quality, Report
from .resume import RunStats
from .tied_head import tie_if_equal

_KL_WORTH_A_WARNING = 0.02


def write_side_files(spec: OutputSpec, folder: Path) -> None:
    for name, content in spec.layout.documents.items():
        (folder / name).write_bytes(json_bytes(content))
    tie_if_equal(spec, folder)
    for name, file in spec.side_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (rewritten := file.rewritten()) is None:
            shutil.copyfile(file.fetch(), folder / name)
        else:
            (folder / name).write_bytes(rewritten)


def write_records(spec: OutputSpec, messages: Messages, report: Report, folder: Path) -> None:
    """Write the card, the recipe and the report. Unlike the caller's `report`, they hold no local path."""
    recipe = public_recipe(spec.recipe)
    for path, alias in aliases(spec.recipe).items():
        remember(alias, path)
    (folder / CARD_FILE).write_bytes(with_quality(spec.card(), report.quality, report.format))
    write_atomically(folder / RECIPE_FILE, recipe_to_yaml(recipe).encode())
    report.digests = {name: digest_of(folder / name) for name in report.files if not name.endswith(".safetensors")}
    public = {
        "model": recipe.model,
        "output": ".",
        "command": serving_command(spec.runtime, recipe, spec.model, "."),
        "warnings": [public_text(text, spec.recipe) for text in report.warnings],
        "notes": [public_text(text, spec.recipe) for text in messages.notes if not isinstance(text, PrivateNote)],
        "source_config": without_origins(report.source_config),
    }
    report.model_copy(update=public).save(folder)


def warnings_of(stats: RunStats, quality: Quality | None) -> list[Notice]:
    texts = [quality.warning] if quality and quality.warning else []
    if starved := stats.starved_experts:
        texts.append(
            f"{sum(map(len, starved.values()))} experts in {len(starved)} layers were chosen by fewer than "
            f"{FEWEST_EXPERT_TOKENS} tokens, so they were also calibrated on tokens that did not choose them. "
            "The report lists them; more varied text or more --calib-samples reaches more experts."
        )
    if (
        quality
        and (rest := quality.kl_without_cache) is not None
        and quality.kl - rest > max(_KL_WORTH_A_WARNING, rest)
    ):
        texts.append(
            f"The quantized KV cache does most of the damage: the KL is {quality.kl:.3g} with it, and {rest:.3g} "
            "without. Convert without --kv-cache unless you need the memory."
        )
    return [Notice(text, warning=True) for text in texts]


def make_report(
    spec: OutputSpec, messages: Messages, device: torch.device, stats: RunStats, tokens: int, seconds: float
) -> Report:
    model, layout, (peak_ram, peak_gpu) = spec.model, spec.layout, peak_memory(device)
    left_out = () if layout.is_whole_model else (module.path for module in model.architecture.passthrough)
    return Report(
        **spec.recipe.model_dump(
            include={"model", "revision", "output", "format", "method", "dtype", "target", "tp", "pp", "layer_formats"}
        ),
        family=model.family.name,
        runtime=spec.runtime,
        files=spec.files,
        source_bytes=model.size,
        weight_bytes=spec.weight_bytes,
        parameters=model.architecture.parameters,
        quantized_parameters=spec.quantized_parameters,
        dropped=model.dropped | dict.fromkeys(left_out, "not part of the language model"),
        calibration_tokens=tokens,
        starved_experts=stats.starved_experts,
        expert_tokens=stats.expert_tokens,
        layer_errors=stats.layer_errors,
        device=str(device),
        seconds=round(seconds, 2),
        peak_ram_bytes=peak_ram,
        peak_gpu_bytes=peak_gpu,
        quality=None,
        command=spec.command,
        loads_in=spec.loads_in,
        warnings=list(messages.warnings),
        notes=list(messages.notes),
        source_config=model.config,
        source_stores_head=model.stores_head,
    )
