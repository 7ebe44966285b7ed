"""A job's identity: everything that decides the bytes of its weight files. Only the same identity resumes."""

import hashlib
import json
from dataclasses import dataclass

import torch

from ..files import json_bytes
from ..planning.capacity import torchrun_place
from ..planning.output.unfinished import Settings, planned_settings
from ..planning.plan import SearchMix, UseGivenScales, Work

# The recipe's keys from which a resume file of version 1 took its fingerprint, in their order then.
_VERSION_1_KEYS = """version model revision tokenizer variant dequantize base_model base_revision output runtime target
    gpu tp pp ep native medusa medusa_revision medusa_heads quantize_medusa draft_length format max_size dtype
    group_size method alpha smoothquant_form kv_cache lm_head exclude scales min_input_scale parallel_embedding
    embedding_sharding_dim share_embedding int8_embedding logits_dtype weight_order calibration layer_formats
    smaller_batches made_with""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Identity:
    settings: Settings
    version: int  # of the recipe
    version_1_fingerprint: str = ""  # what a resume file without `settings` holds for the same job

    @classmethod
    def of(cls, work: Work, device: torch.device) -> "Identity":
        """The identity of a job whose recipe has its tokens' hash and its checksums. Only the device's kind counts."""
        recipe, task = work.recipe, work.task
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
        count = (torchrun_place() or (0, 1 + (recipe.device or "").count(",")))[1]
        settings = planned_settings(recipe, work.layout) | recipe.made_with
        settings |= {f"the content of the {key}": checksum for key, checksum in recipe.checksums.items()}
        settings |= {"the calibration tokens": recipe.calibration.sha256, "the kind of device": kind}
        mixed = list(task.mix.ladder) if isinstance(task, SearchMix) else None
        settings |= {"the number of devices": count, "the formats to mix": mixed}
        if not recipe.max_memory:  # which sets the batch size, and a job that ran out of memory resumes with more
            settings["the batch size"] = recipe.calibration.batch_size
        return cls(settings, recipe.version, _version_1_fingerprint(work, kind, count))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()

    def matches(self, fingerprint: str) -> bool:
        return fingerprint in (self.fingerprint, self.version_1_fingerprint)


def _version_1_fingerprint(work: Work, device_kind: str, devices: int) -> str:
    model, recipe = work.model, work.recipe.model_dump(mode="json")
    recipe["method"] = {"gptq": "gram"}.get(recipe["method"], recipe["method"])
    local = (file.repository.fetch(file.name).stat() for file in model.stored_files if not file.repository.commit)
    if recipe["max_memory"]:
        recipe["calibration"]["batch_size"] = None
    facts = [
        {key: recipe[key] for key in _VERSION_1_KEYS} | {"version": 1},
        [source.config for source in model.sources],
        [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in local],
        work.task.scales.values if isinstance(work.task, UseGivenScales) else None,
        device_kind,
        devices,
    ]
    return hashlib.sha256(json_bytes(facts)).hexdigest()
