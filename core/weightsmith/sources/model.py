"""A source model, opened from its config and tensor headers alone, with every tensor accounted for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..architecture import Architecture, Module
from ..dtypes import DTYPE_BYTES, DTYPE_CODES, DtypeName
from ..errors import Problem
from ..models.declared import detect
from ..models.family import Config, Family
from ..wording import listed
from .contents import commonest_type, tokenizer_files, vocabulary_files
from .repository import Repository, TensorHeader
from .source import Source, StoredFile

_FLOAT_TYPES = (*DTYPE_CODES.values(), "F64")
_ROTARY_TABLE = {".inv_freq": "a rotary table, which every runtime rebuilds"}


@dataclass(frozen=True)
class Addon:
    """Tensors that join a model under new names, from its own files or from another repository."""

    source: Source
    names: Mapping[str, str]  # the source's name for each
    dropped: Mapping[str, str]  # the source's other tensors of that kind, with the reason for leaving each out


@dataclass(frozen=True)
class Model:
    """A source of weights, matched with the architecture that its config describes."""

    source: Source  # of the language model
    tokenizer_repository: Repository
    family: Family
    architecture: Architecture
    outer: Repository | None = None  # where the language model is a subfolder of something larger
    addon: Addon | None = None
    base: "Model | None" = None  # the model whose hidden states this one reads, if it does not stand alone
    base_problems: tuple[Problem, ...] = ()

    @property
    def repository(self) -> Repository:
        return self.source.repository

    @property
    def config(self) -> dict[str, Any]:
        return self.source.config

    @cached_property
    def headers(self) -> dict[str, TensorHeader]:
        """The type and shape of every stored tensor, with an addon's under their new names."""
        if not (self.addon and self.source.headers):
            return self.source.headers
        added, names = self.addon.source, self.addon.names
        moved = set(names.values()) if added is self.source else set()
        own = {name: header for name, header in self.source.headers.items() if name not in moved}
        return own | {name: added.headers[stored] for name, stored in names.items()}

    @property
    def sources(self) -> list[Source]:
        """Everything that has weights to read."""
        added = [self.addon.source] if self.addon and self.addon.source is not self.source else []
        added += [self.source.merged_into] if self.source.merged_into else []
        return [self.source, *added, *(self.base.sources if self.base else ())]

    def stored_as(self, usual_name: str) -> tuple[Source, str]:
        """The source that holds a tensor, and its name there."""
        if self.addon and usual_name in self.addon.names:
            return self.addon.source, self.addon.names[usual_name]
        name = self.source_name(usual_name)
        assert name, "the plan has found every tensor"
        return self.source, name

    @cached_property
    def weight_files(self) -> dict[str, int]:
        return self.source.weight_files

    @property
    def tokenizer_files(self) -> list[str]:
        return tokenizer_files(self.tokenizer_repository)

    @property
    def has_tokenizer(self) -> bool:
        return bool(vocabulary_files(self.tokenizer_repository))

    @property
    def can_be_verified(self) -> bool:
        return self.has_tokenizer and not self.architecture.runnable.obstacle

    @cached_property
    def dtype(self) -> DtypeName:
        """The type that most weights are stored in."""
        settings = Config(Config(self.config).section("text_config") | self.config)
        stated, commonest = settings.text("dtype torch_dtype", ""), commonest_type(self.headers)
        return next(
            (n for n, code in DTYPE_CODES.items() if (code == commonest if commonest else n == stated)), "float32"
        )

    @property
    def positions(self) -> int:
        """The longest text that can be passed through."""
        return min(self.architecture.positions, (self.base or self).architecture.positions)

    @property
    def size(self) -> int:
        own = (source for source in self.sources if not (self.base and source is self.base.source))
        stored = sum(size for source in own for size in source.weight_files.values()) if self.headers else 0
        return stored or self.architecture.parameters * DTYPE_BYTES[DTYPE_CODES[self.dtype]]

    @property
    def download_size(self) -> int:
        return sum(file.size for file in self.stored_files if not file.is_here)

    @property
    def stored_files(self) -> list[StoredFile]:
        return [file for source in self.sources for file in source.stored_files]

    @cached_property
    def stores_head(self) -> bool:
        """Whether the head is a tensor of its own. A config may say tied, and the files still hold both."""
        if not self.architecture.tied:
            return True
        stored = [self.headers[name] for name in map(self._spelt, self._tied_names) if name]
        is_alias = len(stored) == 2 and stored[0].place is not None and stored[0].place == stored[1].place
        return len(stored) == 2 and not is_alias

    @cached_property
    def _tied_names(self) -> tuple[str, str]:
        embedding = self.architecture.embedding_block.module("embedding")
        return f"{embedding.path}.weight", f"{self.architecture.head_block.module('head').path}.weight"

    def _spelt(self, name: str) -> str | None:
        if name in self.headers:
            return name
        others = (other + name.removeprefix(usual) for usual, other in self.family.spellings if name.startswith(usual))
        return next((spelling for spelling in others if spelling in self.headers), None)

    def source_name(self, name: str) -> str | None:
        """What this source calls the tensor that its family usually calls `name`."""
        twins = self._tied_names if self.architecture.tied and name in self._tied_names else ()
        return next(filter(None, map(self._spelt, (name, *twins))), None)

    @cached_property
    def _expected(self) -> dict[str, tuple[Module, tuple[int, ...]]]:
        return {
            name: (module, shape)
            for block in self.architecture.blocks()
            for module in block.modules
            for name, shape in block.stored_shapes(module).items()
        }

    @cached_property
    def _leftovers(self) -> list[str]:
        used = set(map(self.source_name, self._expected)) if self.headers else set()
        return [name for name in self.headers if name not in used]

    @cached_property
    def dropped(self) -> dict[str, str]:
        """The tensors that are left out, and why."""
        reasons = {f"{re.escape(end)}$": why for end, why in (_ROTARY_TABLE | dict(self.family.dropped)).items()}
        reasons |= dict.fromkeys(self.architecture.ignored, "transformers does not load it either")
        found = {name: why for name in self._leftovers for pattern, why in reasons.items() if re.search(pattern, name)}
        return {**self.source.dropped, **found, **(self.addon.dropped if self.addon else {})}

    @cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Where the tensors are not the ones that the config describes."""
        missing, misshapen, mistyped = [], [], []
        for usual_name, (module, shape) in self._expected.items() if self.headers else ():
            if (name := self.source_name(usual_name)) is None:
                missing.append(usual_name)
                continue
            header = self.headers[name]
            if header.shape != shape:
                misshapen.append(f"{name} (is {list(header.shape)}, not {list(shape)})")
            if header.dtype not in (DTYPE_BYTES if module.kept_type else _FLOAT_TYPES):
                mistyped.append(f"{name} ({header.dtype})")
        same_model = "Check that config.json and the weight files come from the same model, and are complete."
        unplaced = [name for name in self._leftovers if name not in self.dropped]
        findings = (
            (missing, "The weight files lack", same_model),
            (misshapen, "These shapes disagree with config.json:", same_model),
            (mistyped, "These weights are not plain floats:", "Convert the unquantized original instead."),
            (unplaced, f"{self.family.title} has no place for", same_model),
        )
        found = (Problem(f"{what} {listed(names, 'and', most=3)}.", fix) for names, what, fix in findings if names)
        return (*found, *self.base_problems)

    def described_by(self, config: Mapping[str, Any]) -> Architecture:
        """This model as another config has it, such as the one that was written with its converted weights.

        A traced model is never padded, so its config changes nothing that it computes.
        """
        if not self.architecture.stands_alone:
            return self.architecture
        family = detect(
            config, self.family.variant if config.get("model_type") == self.config.get("model_type") else None
        )
        return describe(family, config) if family else self.architecture


def describe(family: Family, config: Mapping[str, Any]) -> Architecture:
    return family.describe(Config(with_model_type(family, config)))


def with_model_type(family: Family, config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "model_type": config.get("model_type") or family.model_types[0]}
