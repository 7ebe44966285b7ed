"""Which of a repository's files is what: the config, the weights, the tokenizer, and those that only travel along."""

import re
from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any

from .. import limits
from ..errors import Problem, Refused
from ..files import read_text
from ..models.config_checks import refuse_oversized
from ..models.family import Config
from ..models.other_kinds import DECODERS_ONLY, refuse_other_kinds
from .repository import Repository, TensorHeader, matching, read_document, why_absent
from .source import Source
from .weight_files import read_weight_headers, weight_candidates

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "tekken.json"),
)
STANDARD_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", *_TOKENIZER_SETTINGS)
_ORIGINS = {"weightsmith.yaml": r"^model: (?!local:)(.+)$", "README.md": r"^base_model:[\s-]*[\"']?([\w.-]+/[\w.-]+)"}
_ADAPTER = ("adapter_config.json", "adapter_model.*")
_ADAPTER_TENSOR = re.compile(r"\.(lora_(embedding_)?[AB]|base_layer)\b")
_FOREIGN_WEIGHTS = {
    "GGUF files, which are llama.cpp's": ("*.gguf", "*.gguf.part*", "*ggml*.bin"),
    "an ONNX export": ("*.onnx",),
    "TensorRT engines": ("*.engine",),
    "only TensorFlow's or Flax's weights": ("tf_model*.h5", "flax_model*.msgpack"),
}
TEMPLATES_FOLDER = "additional_chat_templates"


def vocabulary_files(repository: Repository) -> list[str]:
    return matching(repository, _VOCABULARIES)


def tokenizer_files(repository: Repository) -> list[str]:
    return matching(repository, (*_VOCABULARIES, *_TOKENIZER_SETTINGS, "tokenization_*.py", "tokenizer.model.v*"))


def refuse_other_formats(repository: Repository, file: str | None = None) -> None:
    """Adapters, and the files of other runtimes. `file` is the one that the user named, if it was not the folder."""
    if file is None and "config.json" in repository.files and weight_candidates(repository):
        return

    def holds(patterns: tuple[str, ...]) -> bool:
        return any(file in (None, found) for found in matching(repository, patterns))

    if holds(_ADAPTER):
        raise _adapter_refusal(repository)
    if kind := next((kind for kind, patterns in _FOREIGN_WEIGHTS.items() if holds(patterns)), None):
        raise Refused(f"{repository.name} holds {kind}.", use_the_original(repository))


def read_config(repository: Repository) -> dict[str, Any]:
    name = repository.name
    if "model_index.json" in repository.files and "config.json" not in repository.files:
        raise Refused(f"{name} is a diffusion model.", DECODERS_ONLY)
    refuse_other_formats(repository)
    if "config.json" not in repository.files:
        raise Refused.because([why_absent(repository, "config.json") or _no_config(repository)])
    config = read_document(repository, "config.json", limits.CONFIG_BYTES)
    if "rank0.safetensors" in repository.files:
        raise Refused(f"{name} holds TensorRT-LLM rank files.", use_the_original(repository))
    text = Config(config).section("text_config")
    marks = ("quantization_config", "quantization_bit", "compression_config")
    if any(part.get(mark) for part in (config, text) for mark in marks) or "hf_quant_config.json" in repository.files:
        raise Refused(f"{name} is already quantized.", use_the_original(repository))
    if "transformers_weights" in config:
        fix = "Name the weights model.safetensors, and remove that key."
        raise Refused(f"The config.json of {name} picks its weight file with transformers_weights.", fix)
    refuse_oversized(config)
    refuse_other_kinds(name, config)
    return config


def read_source(repository: Repository, config: dict[str, Any]) -> Source:
    """A model in the Hugging Face layout."""
    headers, warnings = read_weight_headers(repository)
    if any(map(_ADAPTER_TENSOR.search, headers)):
        raise _adapter_refusal(repository)
    if matching(repository, _ADAPTER[1:]):
        cause = f"{repository.name} holds an adapter beside the weights, and converting those alone would lose it."
        raise Refused(cause, "Merge it first (PEFT's merge_and_unload), or move the adapter's files away.")
    return Source(repository, config, headers, warnings=warnings)


def commonest_type(headers: Mapping[str, TensorHeader]) -> str | None:
    counts: Counter[str] = Counter()
    for header in headers.values():
        counts[header.dtype] += prod(header.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _no_config(repository: Repository) -> Problem:
    cause = f"{repository.name} has no config.json."
    if misnamed := matching(repository, ("config.json", "config.json.txt", "config (?).json")):
        return Problem(cause, f"Rename {misnamed[0]} to that.")
    if "snapshots" in repository.folders:
        return Problem(cause, "This is a Hub cache: give the model's Hub id, or a folder inside snapshots/.")
    if steps := [folder for folder in repository.folders if re.fullmatch(r"checkpoint-\d+", folder)]:
        last = max(steps, key=lambda folder: (len(folder), folder))
        return Problem(cause, f"Give one of the checkpoints inside it, such as {last}.")
    return Problem(cause, "Give a model in the Hugging Face layout.")


def _adapter_refusal(repository: Repository) -> Refused:
    settings = [read_document(repository, file) for file in matching(repository, _ADAPTER[:1])]
    base = settings[0].get("base_model_name_or_path") if settings else None
    fix = f"Merge it into {base or 'its base model'} (PEFT's merge_and_unload), and convert the result."
    return Refused(f"{repository.name} is an adapter, such as LoRA, and not a whole model.", fix)


def use_the_original(repository: Repository) -> str:
    """Our own outputs name their source, and model cards often do."""
    for file, pattern in _ORIGINS.items():
        if repository.files.get(file, limits.RECIPE_BYTES) < limits.RECIPE_BYTES:
            try:
                found = re.search(pattern, read_text(repository.fetch(file)), re.MULTILINE)
            except Refused:  # it was only wanted for a hint
                continue
            if found:
                return f"Give the original, unquantized model instead: {found[1]}."
    return "Give the original, unquantized model instead."
