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
from .wrappers import unwrapped_config

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "tekken.json"),
)
STANDARD_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", *_TOKENIZER_SETTINGS)
_ORIGINS = {"weightsmith.yaml": r"^model: (?!local:)(.+)$", "README.md": r"^base_model:[\s-]*[\"']?([\w.-]+/[\w.-]+)"}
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
    """Refuses the files of other runtimes. `file` is the one that the user named, if it was not the folder."""
    if file is None and "config.json" in repository.files and weight_candidates(repository):
        return

    def holds(patterns: tuple[str, ...]) -> bool:
        return any(file in (None, found) for found in matching(repository, patterns))

    if kind := next((kind for kind, patterns in _FOREIGN_WEIGHTS.items() if holds(patterns)), None):
        raise Refused(f"{repository.name} holds {kind}.", use_the_original(repository))


def stated_config(repository: Repository) -> dict[str, Any]:
    """The config.json, unchecked."""
    return unwrapped_config(read_document(repository, "config.json", limits.CONFIG_BYTES))


def read_config(repository: Repository) -> dict[str, Any]:
    name = repository.name
    if "model_index.json" in repository.files and "config.json" not in repository.files:
        raise Refused(f"{name} is a diffusion model.", DECODERS_ONLY)
    refuse_other_formats(repository)
    if "config.json" not in repository.files:
        raise Refused.because([why_absent(repository, "config.json") or _no_config(repository)])
    config = stated_config(repository)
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
        cause = f"{repository.name} holds a model that was saved with its adapter's layers still in it."
        raise Refused(cause, "Save the adapter alone (PEFT's save_pretrained), or the result of merge_and_unload.")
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


def use_the_original(repository: Repository) -> str:
    origin = named_origin(repository)
    return f"Give the original, unquantized model instead{f': {origin}' if origin else ''}."


def named_origin(repository: Repository) -> str | None:
    """The model that this one says it was made from. Our own outputs name their source, and model cards often do."""
    for file, pattern in _ORIGINS.items():
        if repository.files.get(file, limits.RECIPE_BYTES) < limits.RECIPE_BYTES:
            try:
                found = re.search(pattern, read_text(repository.fetch(file)), re.MULTILINE)
            except Refused:  # it was only wanted for a hint
                continue
            if found:
                return found[1]
    return None
