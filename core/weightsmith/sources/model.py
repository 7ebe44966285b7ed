"""A source model, opened from its config and tensor headers alone, with every tensor accounted for."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from math import prod
from typing import Any

from ..architecture import Architecture, Block, Module
from ..errors import Problem, Refused
from ..families import detect
from ..families.family import Config, Family
from ..files import absolute, read_json_object
from ..recipe import DtypeName
from ..targets.layout import DTYPE_BYTES, DTYPE_CODES
from ..wording import listed
from .access import DEFAULT_ACCESS, HubAccess
from .repository import Folder, Repository, TensorHeader

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_TOKENIZER_FILES = (*_VOCABULARIES, "tokenizer_config.json", "merges.txt", "*_tokens*.json", "chat_template.*")
_MODEL_NOTES = ("generation_config.json", "LICENSE*", "NOTICE*", "USE_POLICY*")


@dataclass(frozen=True)
class Model:
    repository: Repository
    tokenizer_repository: Repository
    config: dict[str, Any]
    family: Family
    architecture: Architecture
    headers: dict[str, TensorHeader]  # empty where there is only a config

    @property
    def runnable_config(self) -> dict[str, Any]:
        return self.config | {"model_type": self.family.model_type}

    @property
    def weight_files(self) -> dict[str, int]:
        return {file: self.repository.files[file] for file in sorted({h.file for h in self.headers.values()})}

    @property
    def side_files(self) -> dict[str, Repository]:
        """The files that go into the output unchanged, and where each comes from."""
        notes = dict.fromkeys(_matching(self.repository, _MODEL_NOTES), self.repository)
        return notes | dict.fromkeys(_matching(self.tokenizer_repository, _TOKENIZER_FILES), self.tokenizer_repository)

    @property
    def has_tokenizer(self) -> bool:
        return bool(_matching(self.tokenizer_repository, _VOCABULARIES))

    @cached_property
    def dtype(self) -> DtypeName:
        """The type that most weights are stored in."""
        counts: Counter[str] = Counter()
        for header in self.headers.values():
            counts[header.dtype] += prod(header.shape)
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        commonest = max(counts, key=counts.__getitem__, default=None)
        return next((n for n, code in DTYPE_CODES.items() if (code == commonest if counts else n == stated)), "float32")

    @property
    def size(self) -> int:
        return sum(self.weight_files.values()) or self.architecture.parameters * DTYPE_BYTES[DTYPE_CODES[self.dtype]]

    @property
    def download_size(self) -> int:
        return sum(size for file, size in self.weight_files.items() if not self.repository.local_path(file))

    @property
    def stores_head(self) -> bool:
        """Whether the head is a tensor of its own. A config may say tied, and the files still hold both."""
        return not self.architecture.tied or all(self._stored_as(name) for name in self._tied_names)

    @property
    def _tied_names(self) -> tuple[str, str]:
        embedding = self.architecture.embedding_block.module("embedding")
        return f"{embedding.path}.weight", f"{self.architecture.head_block.module('head').path}.weight"

    def _stored_as(self, name: str) -> str | None:
        spellings = (name, name.removeprefix(self.family.optional_prefix))
        return next((spelling for spelling in spellings if spelling in self.headers), None)

    def source_name(self, block: Block, module: Module, parameter: str) -> str | None:
        """What the source calls a module's `weight` or `bias`."""
        name = f"{block.path(module)}.{parameter}"
        twins = self._tied_names if self.architecture.tied and name in self._tied_names else ()
        return next(filter(None, map(self._stored_as, (name, *twins))), None)

    @cached_property
    def dropped(self) -> dict[str, str]:
        """The tensors that are left out, and why."""
        return {name: why for name in self.headers for end, why in self.family.dropped.items() if name.endswith(end)}

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Where the tensors are not the ones that the config describes."""
        missing, misshapen, mistyped, used = [], [], [], set(self.dropped)
        for block in self.architecture.blocks() if self.headers else ():
            for module in block.modules:
                shapes = {"weight": module.shape[::-1] if module.transposed else module.shape}
                for parameter, shape in (shapes | ({"bias": module.shape[:1]} if module.bias else {})).items():
                    if (name := self.source_name(block, module, parameter)) is None:
                        missing.append(f"{block.path(module)}.{parameter}")
                        continue
                    used.add(name)
                    header = self.headers[name]
                    if header.shape != shape:
                        misshapen.append(f"{name} (is {list(header.shape)}, not {list(shape)})")
                    if header.dtype not in (*DTYPE_CODES.values(), "F64"):
                        mistyped.append(f"{name} ({header.dtype})")
        same_model = "Check that config.json and the weight files come from the same model, and are complete."
        findings = (
            (missing, "The weight files lack", same_model),
            (misshapen, "These shapes disagree with config.json:", same_model),
            (mistyped, "These weights are not plain floats:", "Convert the unquantized original instead."),
            ([name for name in self.headers if name not in used], f"{self.family.title} has no place for", same_model),
        )
        return tuple(Problem(f"{what} {listed(names, 'and', most=3)}.", fix) for names, what, fix in findings if names)


def open_repository(name: str, revision: str | None, access: HubAccess) -> Repository:
    path = absolute(name)
    if path.is_dir():
        return Folder(path)
    if path.exists():
        raise Refused(f"{path} is a file.", "Give the folder that holds config.json and the weights.")
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise Refused(f"There is no folder {path}.", "Check the path, or give a Hub id such as owner/name.")
    from .hub import open_on_hub

    return open_on_hub(name, revision, access)


def open_model(
    name: str, revision: str | None = None, tokenizer: str | None = None, access: HubAccess = DEFAULT_ACCESS
) -> Model:
    repository = open_repository(name, revision, access)
    config = _read_config(repository)
    family = detect(config)
    architecture = family.describe(Config(config))
    if architecture.heads % architecture.kv_heads:
        cause = f"config.json has {architecture.heads} heads, which {architecture.kv_heads} KV heads do not divide."
        raise Refused(cause, "Mend it, or get the file again.")
    tokenizer_repository = open_repository(tokenizer, None, access) if tokenizer else repository
    with ThreadPoolExecutor(8) as pool:  # a large model on the Hub is a request for each of its many shards
        shards = pool.map(repository.headers, _weight_files(repository))
        headers = {name: header for shard in shards for name, header in shard.items()}
    return Model(repository, tokenizer_repository, config, family, architecture, headers)


def _matching(repository: Repository, patterns: Iterable[str]) -> list[str]:
    return [file for file in repository.files if any(fnmatch(file, pattern) for pattern in patterns)]


def _read_config(repository: Repository) -> dict[str, Any]:
    name, original = repository.name, "Give the original, unquantized model instead."
    if "config.json" not in repository.files:
        if "adapter_config.json" in repository.files:
            raise Refused(f"{name} is an adapter, not a whole model.", "Merge it into its base model first.")
        if _matching(repository, ["*.gguf"]):
            raise Refused(f"{name} holds GGUF files.", original)
        raise Refused(f"{name} has no config.json.", "Give a model in the Hugging Face layout.")
    config = read_json_object(repository.fetch("config.json"))
    if "rank0.safetensors" in repository.files:
        raise Refused(f"{name} holds TensorRT-LLM rank files.", "Give the model that they were made from.")
    if config.get("quantization_config") or "hf_quant_config.json" in repository.files:
        raise Refused(f"{name} is already quantized.", original)
    return config


def _weight_files(repository: Repository) -> list[str]:
    if _SINGLE_FILE in repository.files:
        return [_SINGLE_FILE]
    if _INDEX not in repository.files:
        files = _matching(repository, ["*.safetensors"])
        if not files and _matching(repository, ["pytorch_model*.bin", "*.pth"]):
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
