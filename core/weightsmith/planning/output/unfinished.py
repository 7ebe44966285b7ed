"""What decides the bytes of a job's weight files, and whether unfinished work on the disk was made with the same."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import Problem
from ...output_folder import RESUME_FILE, STAGED, staging_folder
from ...recipe import INPUTS, Recipe
from ...targets.layout import Layout
from ...wording import listed

Settings = dict[str, Any]

# A key here changes no weight, or changes them only through the layout or through an input that has a checksum.
_NOT_COMPARED = {
    *("version", "output", "verify", "device", "max_memory", "discard_shards", "context_length", "concurrency"),
    *(
        "gpu",
        "runtime",
        "tp",
        "pp",
        "exclude",
        "scales",
        "calibration",
        "checksums",
        "made_with",
        "max_kl",
        "verify_tokens",
    ),
}
_LAYOUT = "the tensors to write"


def planned_settings(recipe: Recipe, layout: Layout) -> Settings:
    """The part of a job's identity that the plan knows. The job adds its tokens, checksums, device and libraries."""
    settings = recipe.model_dump(mode="json", exclude=_NOT_COMPARED)
    settings |= {key: None for key in INPUTS if Path(settings.get(key) or "").is_absolute()}
    if recipe.calibration.length:
        settings |= {f"calibration {key}": getattr(recipe.calibration, key) for key in ("samples", "length", "seed")}
    digest = hashlib.sha256()
    for file in layout.files.values():
        digest.update(file.header)
    return settings | {_LAYOUT: digest.hexdigest()}


def unfinished_work(output: Path) -> dict[str, Any] | None:
    """The first line of the resume file that a stopped job left for this output, if it has one that can be read."""
    staging = staging_folder(output)
    with suppress(OSError, ValueError), (staging / RESUME_FILE).open("rb") as stream:
        facts = json.loads(stream.readline())
        return facts if isinstance(facts, dict) and (staging / STAGED).is_dir() else None
    return None


def version_of_unfinished_work(output: Path) -> int | None:
    """The recipe version of the job that stopped here."""
    return int(work.get("version", 1)) if (work := unfinished_work(output)) else None


def other_work_problem(output: Path, settings: Mapping[str, Any]) -> Problem | None:
    """Finished layers are never thrown away unasked. This says how those on the disk differ from the wanted ones."""
    earlier = (unfinished_work(output) or {}).get("settings", {})
    changed = [key for key, value in settings.items() if earlier.get(key, value) != value]
    if not changed:
        return None
    named = [key for key in changed if key != _LAYOUT] or changed
    shown = (key if len(str(earlier[key])) > 30 else f"{key} (it was {earlier[key] or 'not set'})" for key in named)
    return differs(output, listed(shown, "and", most=4))


def differs(output: Path, what: str) -> Problem:
    cause = f"A stopped job left finished layers for {output}, and this job differs from it in {what}."
    return Problem(
        cause, "Run it as it was to resume, add --overwrite to discard them, or choose another folder with -o."
    )
