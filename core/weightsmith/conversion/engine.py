"""A plan, carried out from first check to finished folder."""

import errno
import hashlib
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

from ..calibration.modelopt_method import import_modelopt
from ..calibration.samples import Packer, Samples
from ..errors import Failed
from ..events import Event, Listener, Notice, Progress
from ..files import json_bytes
from ..planning.plan import Plan
from ..recipe_file import RECIPE_FILE, save_recipe
from ..report import BROKEN_KL, Quality, Report
from ..running.adapters import FEWEST_EXPERT_TOKENS
from ..running.runner import Runner
from ..sources.access import HubAccess
from ..targets.layout import Layout
from .device import choose_device, peak_memory, reset_peak_memory
from .inputs import draw_calibration, fetch_weights, verification_samples
from .layer_loop import LayerLoop
from .staging import Staging
from .verification import Comparison, is_broken

_PACKAGES = ("weightsmith", "torch", "transformers", "nvidia-modelopt")


def carry_out(plan: Plan, access: HubAccess, listen: Listener, *, overwrite: bool, started: float) -> Report:
    """`plan` is left with the recipe as it was saved, and with the warnings of the run."""

    def relay(event: Event) -> None:
        if isinstance(event, Notice) and event.warning:
            plan.warnings.append(event.text)
        listen(event)

    assert plan.layout
    model, layout = plan.model, plan.layout
    device = choose_device(plan.recipe.device, relay)
    reset_peak_memory(device)
    with torch.no_grad(), _explained_failures():
        samples, held_out = _tokens(plan, access, relay)
        tokens = torch.tensor(samples.windows) if samples else None
        runner = None if tokens is None else Runner(model.architecture, device)
        if plan.recipe.method == "modelopt":
            import_modelopt()
        listen(Progress("prepare", 1, 1))
        source = fetch_weights(model, listen)
        side_files = {name: file.fetch() for name, file in plan.side_files.items()}

        with Staging(plan.output, _fingerprint(plan, device)) as staging:
            if (start := staging.resume()).block:
                listen(Notice(f"Resuming after {layout.blocks[start.block - 1].block.name}."))
            if starved := LayerLoop(plan, layout, source, device, runner, tokens).run(staging, start, listen):
                relay(_starvation_notice(starved))
            _write_side_files(plan, layout, side_files, staging.folder)
            quality = None
            if held_out:
                comparison = Comparison(model, source, layout, staging.folder, device)
                quality = comparison.quality(held_out, "builtin", listen)
            report = _report(plan, layout, device, samples, quality, time.monotonic() - started)
            report.starved_experts = starved
            report.save(staging.folder)
            if quality and is_broken(quality):
                raise broken(quality, f"The files are in {staging.set_aside()}. Try a format with more bits.")
            staging.publish(overwrite=overwrite)
    return report


def verify_folder(plan: Plan, folder: Path, text: Path | None, access: HubAccess, listen: Listener) -> Quality:
    assert plan.layout
    model, device = plan.model, choose_device(plan.recipe.device, listen)
    with torch.no_grad(), _explained_failures():
        samples = verification_samples(Packer(model, access), model, text, access)
        listen(Progress("prepare", 1, 1))
        comparison = Comparison(model, fetch_weights(model, listen), plan.layout, folder, device)
        quality = comparison.quality(samples, str(text or "builtin"), listen)
    if is_broken(quality):
        raise broken(quality, "Convert it again.")
    return quality


def broken(quality: Quality, fix: str) -> Failed:
    return Failed(
        f"The checkpoint is broken: its KL from the source is {quality.kl:.3g}, and the limit is {BROKEN_KL:g}.", fix
    )


def _tokens(plan: Plan, access: HubAccess, listen: Listener) -> tuple[Samples | None, Samples | None]:
    """What to calibrate on, and what to verify on."""
    model, packer, samples = plan.model, Packer(plan.model, access), None
    plan.recipe = plan.recipe.model_copy(update={"made_with": {name: version(name) for name in _PACKAGES}})
    if plan.data:
        drawn = draw_calibration(packer, plan.data, access, listen)
        samples, plan.recipe = drawn.samples, plan.recipe.model_copy(update={"calibration": drawn.settings})
    verifies = plan.recipe.verify and model.has_tokenizer
    return samples, verification_samples(packer, model, None, access) if verifies else None


def _fingerprint(plan: Plan, device: torch.device) -> str:
    """Changes with anything that could change the numbers. Another card of the same kind does not."""
    model = plan.model
    stats = [model.repository.fetch(file).stat() for file in model.weight_files]
    facts = [
        plan.recipe.model_dump(mode="json", exclude={"verify", "device"}),
        model.config,
        [(stat.st_size, model.repository.commit or stat.st_mtime_ns) for stat in stats],
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    ]
    return hashlib.sha256(json_bytes(facts)).hexdigest()


def _starvation_notice(starved: dict[str, list[int]]) -> Notice:
    text = (
        f"{sum(map(len, starved.values()))} experts in {len(starved)} layers were chosen by fewer than "
        f"{FEWEST_EXPERT_TOKENS} tokens, so they were also calibrated on tokens that did not choose them. "
        "The report lists them; more varied text or more --calib-samples reaches more experts."
    )
    return Notice(text, warning=True)


def _write_side_files(plan: Plan, layout: Layout, side_files: dict[str, Path], folder: Path) -> None:
    for name, content in layout.documents.items():
        (folder / name).write_bytes(json_bytes(content))
    for name, origin in side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin, folder / name)
    save_recipe(plan.recipe, folder / RECIPE_FILE)


def _report(
    plan: Plan, layout: Layout, device: torch.device, samples: Samples | None, quality: Quality | None, seconds: float
) -> Report:
    model, (peak_ram, peak_gpu) = plan.model, peak_memory(device)
    quantized = [
        module.shape[0] * module.shape[1]
        for block, stored in zip(model.architecture.blocks(), layout.blocks, strict=False)
        for module in block.modules
        if module.key in stored.schemes
    ]
    left_out = () if layout.is_whole_model else (module.path for module in model.architecture.carried)
    return Report(
        **plan.recipe.model_dump(
            include={"model", "revision", "output", "format", "method", "dtype", "target", "tp", "pp"}
        ),
        family=model.family.name,
        runtime=plan.runtime,
        files=plan.files,
        source_bytes=model.size,
        weight_bytes=plan.weight_bytes,
        parameters=model.architecture.parameters,
        quantized_parameters=sum(quantized),
        dropped=model.dropped | dict.fromkeys(left_out, "not part of the language model"),
        calibration_tokens=samples.tokens if samples else 0,
        device=str(device),
        seconds=round(seconds, 2),
        peak_ram_bytes=peak_ram,
        peak_gpu_bytes=peak_gpu,
        quality=quality,
        command=plan.command,
        warnings=plan.warnings,
        notes=plan.notes,
    )


@contextmanager
def _explained_failures() -> Iterator[None]:
    resume = "the same command goes on from where this one stopped."
    try:
        yield
    except torch.OutOfMemoryError as error:
        fix = "Free the card or choose another with --device (cpu works too), or lower --calib-batch-size."
        raise Failed("The GPU ran out of memory.", fix) from error
    except MemoryError as error:
        raise Failed("This machine ran out of memory.", "Lower --calib-samples or --calib-batch-size.") from error
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failed("The disk is full.", f"Free some space; {resume}") from error
        cause = f"Cannot read or write {error.filename or 'a file'}: {error.strerror or error}."
        raise Failed(cause, f"Once that is mended, {resume}") from error
