"""What a job reads: the files that each step needs, and a fingerprint of all its inputs."""

import hashlib

import torch

from ..architecture import Block
from ..files import json_bytes
from ..planning.capacity import torchrun_place
from ..planning.plan import Plan
from ..sources.model import Model
from ..sources.source import StoredFile

_OF_NO_CONSEQUENCE = {"verify", "device", "max_memory", "discard_shards", "context_length", "concurrency"}


def files_of_steps(model: Model, blocks: list[Block], of_base: int) -> list[list[StoredFile]]:
    """The first `of_base` blocks are those of a draft's base model."""

    def files(owner: Model, block: Block) -> list[StoredFile]:
        names = (name for module in block.modules for name in block.stored_shapes(module))
        return list(
            dict.fromkeys(file for source, name in map(owner.stored_as, names) for file in source.files_of(name))
        )

    needs = [files(model.base if model.base and step < of_base else model, block) for step, block in enumerate(blocks)]
    if of_base:  # a draft's own embedding is looked up with the base's
        needs[0] += needs[of_base]
    return needs


def fingerprint(plan: Plan, device: torch.device) -> str:
    """Changes with anything that could change the numbers. Another card of the same kind does not."""
    model, recipe = plan.model, plan.recipe
    local = (file.repository.fetch(file.name).stat() for file in model.stored_files if not file.repository.commit)
    if recipe.max_memory:  # it sets the batch size, and a job that ran out of memory has to resume with more
        recipe = recipe.changed(calibration=recipe.calibration.model_copy(update={"batch_size": None}))
    facts = [
        recipe.model_dump(mode="json", exclude=_OF_NO_CONSEQUENCE),
        [source.config for source in model.sources],
        [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in local],
        plan.scales and plan.scales.values,
        torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability(),
        (torchrun_place() or (0, 1 + (recipe.device or "").count(",")))[1],
    ]
    return hashlib.sha256(json_bytes(facts)).hexdigest()
