"""Which of a repository's files is what: the config, the weights, the tokenizer, and those that only travel along."""

from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from math import prod
from typing import Any

from ..errors import Refused
from ..families.other_kinds import DECODERS_ONLY, refuse_other_kinds
from ..files import read_json_object
from ..wording import listed
from .repository import Repository, TensorHeader

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "merges.txt", "*_tokens*.json", "chat_template.*", "tokenization_*.py")
NOTES = ("generation_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*")
PROCESSORS = ("*processor_config.json",)


def matching(repository: Repository, patterns: Iterable[str]) -> list[str]:
    return [file for file in repository.files if any(fnmatch(file, pattern) for pattern in patterns)]


def vocabulary_files(repository: Repository) -> list[str]:
    return matching(repository, _VOCABULARIES)


def tokenizer_files(repository: Repository) -> list[str]:
    return matching(repository, (*_VOCABULARIES, *_TOKENIZER_SETTINGS))


def read_config(repository: Repository) -> dict[str, Any]:
    name, original = repository.name, "Give the original, unquantized model instead."
    if "config.json" not in repository.files:
        if "adapter_config.json" in repository.files:
            raise Refused(f"{name} is an adapter, not a whole model.", "Merge it into its base model first.")
        if "model_index.json" in repository.files:
            raise Refused(f"{name} is a diffusion model.", DECODERS_ONLY)
        if matching(repository, ["*.gguf"]):
            raise Refused(f"{name} holds GGUF files.", original)
        raise Refused(f"{name} has no config.json.", "Give a model in the Hugging Face layout.")
    config = read_json_object(repository.fetch("config.json"))
    if "rank0.safetensors" in repository.files:
        raise Refused(f"{name} holds TensorRT-LLM rank files.", "Give the model that they were made from.")
    if (
        config.get("quantization_config")
        or config.get("quantization_bit")
        or "hf_quant_config.json" in repository.files
    ):
        raise Refused(f"{name} is already quantized.", original)
    refuse_other_kinds(name, config)
    return config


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
    if _SINGLE_FILE in repository.files:
        return [_SINGLE_FILE]
    if _INDEX not in repository.files:
        files = matching(repository, ["*.safetensors"])
        if not files and matching(repository, ["pytorch_model*.bin", "*.pth"]):
            fix = "Load it with transformers and save it again, which writes safetensors."
            raise Refused(f"{repository.name} has its weights only as PyTorch pickles.", fix)
        return files
    weight_map = read_json_object(repository.fetch(_INDEX)).get("weight_map")
    if not isinstance(weight_map, dict):
        raise Refused(f"{_INDEX} of {repository.name} has no weight_map.", "Get the file again.")
    files = sorted(set(map(str, weight_map.values())))
    if absent := [file for file in files if file not in repository.files]:
        cause = f"{repository.name} lacks {listed(absent, 'and', most=3)}, which its index names."
        raise Refused(cause, "Finish downloading or copying the model.")
    return files
