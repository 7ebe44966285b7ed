"""All that a job writes besides the weights: configs, side files, the model card, the recipe and the report."""

import shutil
from pathlib import Path

import torch

from ..events import Notice
from ..files import json_bytes, write_atomically
from ..local_inputs import remember
from ..output_folder import digest_of
from ..planning.card import CARD_FILE, with_quality
from ..planning.plan import Plan
from ..planning.privacy import PrivateNote, aliases, public_recipe, public_text, without_origins
from ..planning.serving import serving_command
from ..recipe_file import RECIPE_FILE, recipe_to_yaml
from ..report import Quality, Report
from ..running.adapters import FEWEST_EXPERT_TOKENS
from .bookmark import Findings
from .device import peak_memory
from .tied_head import tie_if_equal

_KL_WORTH_A_WARNING = 0.02


def write_side_files(plan: Plan, folder: Path) -> None:
    assert plan.layout
    for name, content in plan.layout.documents.items():
        (folder / name).write_bytes(json_bytes(content))
    tie_if_equal(plan, folder)
    for name, file in plan.side_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (rewritten := file.rewritten()) is None:
            shutil.copyfile(file.fetch(), folder / name)
        else:
            (folder / name).write_bytes(rewritten)


def write_records(plan: Plan, report: Report, folder: Path) -> None:
    """Write the card, the recipe and the report. Unlike the caller's `report`, they hold no local path."""
    recipe = public_recipe(plan.recipe)
    for path, alias in aliases(plan.recipe).items():
        remember(alias, path)
    (folder / CARD_FILE).write_bytes(with_quality(plan.card(), report.quality))
    write_atomically(folder / RECIPE_FILE, recipe_to_yaml(recipe).encode())
    report.digests = {name: digest_of(folder / name) for name in report.files if not name.endswith(".safetensors")}
    public = {
        "model": recipe.model,
        "output": ".",
        "command": serving_command(plan.runtime, recipe, plan.model, "."),
        "warnings": [public_text(text, plan.recipe) for text in report.warnings],
        "notes": [public_text(text, plan.recipe) for text in plan.notes if not isinstance(text, PrivateNote)],
        "source_config": without_origins(report.source_config),
    }
    report.model_copy(update=public).save(folder)


def warnings_of(findings: Findings, quality: Quality | None) -> list[Notice]:
    texts = [quality.warning] if quality and quality.warning else []
    if starved := findings.starved_experts:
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


def make_report(plan: Plan, device: torch.device, findings: Findings, tokens: int, seconds: float) -> Report:
    assert plan.layout
    model, layout, (peak_ram, peak_gpu) = plan.model, plan.layout, peak_memory(device)
    left_out = () if layout.is_whole_model else (module.path for module in model.architecture.carried)
    return Report(
        **plan.recipe.model_dump(
            include={"model", "revision", "output", "format", "method", "dtype", "target", "tp", "pp", "layer_formats"}
        ),
        family=model.family.name,
        runtime=plan.runtime,
        files=plan.files,
        source_bytes=model.size,
        weight_bytes=plan.weight_bytes,
        parameters=model.architecture.parameters,
        quantized_parameters=plan.quantized_parameters,
        dropped=model.dropped | dict.fromkeys(left_out, "not part of the language model"),
        calibration_tokens=tokens,
        starved_experts=findings.starved_experts,
        expert_tokens=findings.expert_tokens,
        layer_errors=findings.layer_errors,
        device=str(device),
        seconds=round(seconds, 2),
        peak_ram_bytes=peak_ram,
        peak_gpu_bytes=peak_gpu,
        quality=None,
        command=plan.command,
        loads_in=plan.loads_in,
        warnings=plan.warnings,
        notes=plan.notes,
        source_config=model.config,
        source_stores_head=model.stores_head,
    )
