"""Finds the base model's parameters by the names that an adapter uses, which are those of transformers' classes."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...errors import Refused
from ...models.family import Config
from ..source import Source
from .changes import Place
from .settings import MERGE_IN_PEFT

# The modules that only hold others. Classes, and releases of transformers, nest them in different ways.
_HOLDERS = frozenset(("model", "language_model", "transformer", "vision_model"))
_HEADS = ("lm_head.weight", "embed_out.weight")
_EMBEDDINGS = ("embed_tokens", "wte", "word_embeddings", "embed_in", "embeddings", "tok_embeddings", "embed")


@dataclass(frozen=True)
class Parameter:
    """One parameter of the loaded model."""

    shape: tuple[int, ...]
    places: tuple[Place, ...]  # none, if transformers makes it in a way that cannot be followed
    is_transposed: bool = False  # its module says that it is a stack of [in, out]


def bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _HOLDERS)


def is_head(name: str) -> bool:
    return bare(name) in _HEADS


class BaseParameters:
    """Most names lead straight to a stored tensor. transformers, which is slow to start, is asked about the rest."""

    def __init__(self, base: Source) -> None:
        self._base = base
        self._stored = _by_bare_name(base.headers)

    def find(self, name: str) -> Parameter | None:
        if stored := self._stored_name(name):
            return Parameter(self._base.headers[stored].shape, (Place(stored),))
        if is_head(name) and self.embedding and not self.head:
            return Parameter(self._base.headers[self.embedding].shape, (Place(self.embedding),))
        return self._loaded.get(bare(name))

    def of_module(self, path: str) -> dict[str, Parameter]:
        """A module's own parameters by their last names, in the module's order."""
        return self._by_module.get(bare(path), {})

    @cached_property
    def embedding(self) -> str | None:
        """The stored name of the token embedding."""
        found = (name for name in self._base.headers if name.endswith(".weight") and name.split(".")[-2] in _EMBEDDINGS)
        return min(found, key=lambda name: len(bare(name)), default=None)

    @cached_property
    def head(self) -> str | None:
        """The stored name of the head, which a tied model may not have."""
        return next((name for name in self._base.headers if bare(name) in (*_HEADS, "head.weight")), None)

    @cached_property
    def is_tied(self) -> bool:
        if not (self.embedding and self.head):
            return self.embedding is not None
        config, headers = Config(self._base.config), self._base.headers
        stated = {**config.section("text_config"), **config.values}.get("tie_word_embeddings")
        place = headers[self.head].place
        return bool(stated or (stated is None and place is not None and place == headers[self.embedding].place))

    def _stored_name(self, name: str) -> str | None:
        return name if name in self._base.headers else self._stored.get(bare(name))

    @cached_property
    def _by_module(self) -> dict[str, dict[str, Parameter]]:
        modules: dict[str, dict[str, Parameter]] = defaultdict(dict)
        for name, parameter in self._loaded.items():
            path, _, last = name.rpartition(".")
            modules[path][last] = parameter
        return modules

    @cached_property
    def _loaded(self) -> dict[str, Parameter]:
        shapes = {name: header.shape for name, header in self._base.headers.items()}
        answer = _ask_transformers(self._base.config, shapes)
        return {
            short: Parameter(tuple(shape), tuple(Place(*place) for place in places), is_transposed)
            for short, name in _by_bare_name(answer).items()
            for shape, places, is_transposed in [answer[name]]
        }


def _by_bare_name(names: Iterable[str]) -> dict[str, str]:
    """Those names that are still told apart without their holders."""
    found: dict[str, list[str]] = defaultdict(list)
    for name in names:
        found[bare(name)].append(name)
    return {short: full[0] for short, full in found.items() if len(full) == 1}


def _ask_transformers(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """The answer of `loaded_parameters`, from a process of its own unless transformers is already imported."""
    if "transformers" in sys.modules:
        from .loading import loaded_parameters

        answer = loaded_parameters(config, shapes)
    else:
        result = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}.loading"],
            input=json.dumps([config, shapes]),
            capture_output=True,
            text=True,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        )
        last_line = (result.stderr.strip().splitlines() or ["no message"])[-1]
        answer = last_line if result.returncode else json.loads(result.stdout)
    if isinstance(answer, str):
        raise Refused(f"transformers could not build the adapter's base model ({answer}).", MERGE_IN_PEFT)
    return answer
