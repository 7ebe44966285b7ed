"""Which of a repository's files is what: the config, the weights, the tokenizer, and those that only travel along."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from math import prod
from typing import Any

from ..errors import Refused
from ..families.family import Config
from ..families.other_kinds import DECODERS_ONLY, refuse_other_kinds
from ..files import read_json_object, read_text
from ..wording import listed
from .repository import Repository, TensorHeader

_SAFETENSORS, _PICKLE = "model.safetensors", "pytorch_model.bin"
_OTHER_PICKLES = ("*.pt", "*.pth", "*.ckpt")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "merges.txt", "*_tokens*.json", "chat_template.*", "tokenization_*.py")
_ORIGINS = {"weightsmith.yaml": r"^model: (.+)$", "README.md": r"^base_model:[\s-]*[\"']?([\w.-]+/[\w.-]+)"}
NOTES = ("generation_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*")
PROCESSORS = ("*processor_config.json",)


def matching(repository: Repository, patterns: Iterable[str]) -> list[str]:
    return [file for file in repository.files if any(fnmatch(file, pattern) for pattern in patterns)]


def vocabulary_files(repository: Repository) -> list[str]:
    return matching(repository, _VOCABULARIES)


def tokenizer_files(repository: Repository) -> list[str]:
    return matching(repository, (*_VOCABULARIES, *_TOKENIZER_SETTINGS))


def read_config(repository: Repository) -> dict[str, Any]:
    name = repository.name
    if "config.json" not in repository.files:
        if "adapter_config.json" in repository.files:
            base = read_json_object(repository.fetch("adapter_config.json")).get("base_model_name_or_path")
            fix = f"Merge it into {base or 'its base model'} (PEFT's merge_and_unload), and convert the result."
            raise Refused(f"{name} is an adapter, such as LoRA, and not a whole model.", fix)
        if "model_index.json" in repository.files:
            raise Refused(f"{name} is a diffusion model.", DECODERS_ONLY)
        if matching(repository, ["*.gguf"]):
            raise Refused(f"{name} holds GGUF files, which are llama.cpp's.", _use_the_original(repository))
        raise Refused(f"{name} has no config.json.", "Give a model in the Hugging Face layout.")
    config = read_json_object(repository.fetch("config.json"))
    if "rank0.safetensors" in repository.files:
        raise Refused(f"{name} holds TensorRT-LLM rank files.", _use_the_original(repository))
    text = Config(config).section("text_config")
    marks = ("quantization_config", "quantization_bit", "compression_config")
    if any(part.get(mark) for part in (config, text) for mark in marks) or "hf_quant_config.json" in repository.files:
        raise Refused(f"{name} is already quantized.", _use_the_original(repository))
    refuse_other_kinds(name, config)
    return config


def _use_the_original(repository: Repository) -> str:
    """Our own outputs name their source, and model cards often do."""
    for file, pattern in _ORIGINS.items():
        if file in repository.files and (found := re.search(pattern, read_text(repository.fetch(file)), re.MULTILINE)):
            return f"Give the original, unquantized model instead: {found[1]}."
    return "Give the original, unquantized model instead."


def read_tensor_headers(repository: Repository) -> dict[str, TensorHeader]:
    with ThreadPoolExecutor(8) as pool:  # a large model on the Hub is a request for each of its many shards
        shards = pool.map(repository.headers, _weight_files(repository))
        return {name: header for shard in shards for name, header in shard.items()}


def commonest_type(headers: Mapping[str, TensorHeader]) -> str | None:
    counts: Counter[str] = Counter()
    for header in headers.values():
        counts[header.dtype] += prod(header.shape)
    return max(counts, key=counts.__getitem__, default=None)


def _weight_files(repository: Repository) -> list[str]:
    """Safetensors, where there are both kinds."""
    for single, others in ((_SAFETENSORS, ("*.safetensors",)), (_PICKLE, _OTHER_PICKLES)):
        if single in repository.files:
            return [single]
        if f"{single}.index.json" in repository.files:
            return _indexed_files(repository, f"{single}.index.json")
        files = [file for file in matching(repository, others) if not file.startswith(_TRAINING_STATE)]
        if len(files) > 1 and single == _PICKLE:
            cause = f"{repository.name} holds several checkpoints: {listed(files, 'and', most=3)}."
            raise Refused(cause, "Keep one beside config.json, or give the model in the Hugging Face layout.")
        if files:
            return files
    return []


def _indexed_files(repository: Repository, index: str) -> list[str]:
    weight_map = read_json_object(repository.fetch(index)).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Refused(f"{index} of {repository.name} has no weight_map.", "Get the file again.")
    files = sorted(set(map(str, weight_map.values())))
    if absent := [file for file in files if file not in repository.files]:
        cause = f"{repository.name} lacks {listed(absent, 'and', most=3)}, which its index names."
        raise Refused(cause, "Finish downloading or copying the model.")
    return files
