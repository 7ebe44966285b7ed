"""Tells whether an output that exists is the one that a plan would write. No weights are converted or run."""

from pathlib import Path

from ..events import ignore
from ..output_folder import damaged_files
from ..pipeline.checksums import input_checksums
from ..planning.output.privacy import public_recipe
from ..planning.plan import Plan
from ..recipe import Recipe
from ..recipe_file import RECIPE_FILE, read_recipe
from ..report import Report
from ..sources.hub.access import HubAccess

# These say how a job runs, or are what it found out.
_OF_THE_JOB = {"version", "output", "device", "max_memory", "discard_shards", "verify", "verify_tokens", "max_kl"}
_OF_THE_JOB |= {"checksums", "made_with", "smaller_batches", "calibration"}


def differences(plan: Plan, folder: Path, access: HubAccess) -> list[str]:
    """In what the output in `folder` differs from the plan, in words. There is nothing if it is up to date."""
    stored, report = read_recipe(folder / RECIPE_FILE), Report.load(folder)
    wanted = plan.recipe.changed(checksums=input_checksums(plan.recipe, plan.model))
    if plan.data and wanted.calibration.asked("data"):  # only its tokens show whether such a text has changed
        from ..data.samples import Packer
        from ..pipeline.sampling import calibration_samples

        _, drawn = calibration_samples(Packer(plan.model, access), plan.data, access, ignore)
        wanted = wanted.model_copy(update={"calibration": drawn})
    if plan.is_estimate:
        wanted = wanted.changed(layer_formats=stored.layer_formats)
    before, now = _settings(stored), _settings(public_recipe(wanted))
    found = [key for key, value in now.items() if before[key] != value]
    if wanted.verify and plan.model.can_be_verified and not report.quality:
        found.append("verify")
    elif wanted.verify and wanted.verify_tokens and wanted.verify_tokens != stored.verify_tokens:
        found.append("verify_tokens")
    return found + [f"the file {name}" for name in damaged_files(folder, report)]


def _settings(recipe: Recipe) -> dict[str, object]:
    skipped = {"batch_size"} if recipe.calibration.asked("data") else {"batch_size", "sha256"}
    calibration = recipe.calibration.model_dump(exclude=skipped)
    return recipe.model_dump(exclude=_OF_THE_JOB) | {f"calibration.{key}": value for key, value in calibration.items()}
