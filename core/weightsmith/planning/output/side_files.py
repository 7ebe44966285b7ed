"""The files that go into the output beside the weights: only those that the model and its runtimes need."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ... import limits
from ...errors import Refused
from ...files import as_plain_utf8, json_bytes, read_text
from ...recipe import Recipe
from ...recipe_file import RECIPE_FILE
from ...report import REPORT_FILE
from ...sources.contents import STANDARD_TOKENIZER_FILES, TEMPLATES_FOLDER
from ...sources.model import Model
from ...sources.repository import Repository, matching, read_document
from ...sources.weight_files import weight_candidates
from ...targets.layout import Layout
from ...wording import listed
from .privacy import PrivateNote, without_origins

_GENERATION = "generation_config.json"
_PROCESSORS = ("*processor_config.json",)
_EMBEDDING_MODEL = ("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json")
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_VISION_FOLDERS = ("vision_tower", "mm_projector")
_LICENCE = re.compile(
    r"(?i)((model|code|weights|.* community)[-_ ])?(licen[cs]e|notice|copying|use_policy)"
    r"([-_. ](model|code|weights|agreement|apache[-.\d]*|mit))?(\.(txt|md|rst|pdf))?"
)
_PUBLISHED_LICENCE = re.compile(r"(?i).*licen[cs]e.*")  # the Hub's files are public already, so a looser match is safe
_RELATIVE_IMPORT = re.compile(r"(?m)^\s*from \.(\w*) import \(?\s*([\w, ]+)")
_REWRITTEN = ("config.json", "hf_quant_config.json", "*.index.json", "readme.md", RECIPE_FILE, REPORT_FILE)


class SideFile(NamedTuple):
    origin: Repository
    name: str

    @property
    def size(self) -> int:
        content = self.rewritten() if self.origin.local_path(self.name) else None
        return self.origin.files[self.name] if content is None else len(content)

    def fetch(self) -> Path:
        return self.origin.fetch(self.name)

    def rewritten(self) -> bytes | None:
        """The content in plain UTF-8 and without local paths, or None where the file is copied byte for byte."""
        if self.origin.commit is None and self.name.endswith("config.json"):
            with suppress(Refused):
                if (cleaned := without_origins(settings := read_document(self.origin, self.name))) != settings:
                    return json_bytes(cleaned)
        return as_plain_utf8(self.fetch())


def side_files(model: Model, recipe: Recipe, layout: Layout) -> dict[str, SideFile]:
    """The files by their paths in the output. A model's own code is copied for the runtimes that ask for it."""
    repository, tokenizer = model.repository, model.tokenizer_repository
    adapter: dict[str, SideFile] = {}
    if base := model.source.merged_into:  # the base model's files, except where the adapter has its own
        wanted = (_GENERATION, *(_PROCESSORS if layout.is_whole_model else ()))
        licences = _from(repository, _licences(repository))
        adapter = _from(repository, matching(repository, wanted))
        adapter |= {f"ADAPTER_{name}" if name in base.repository.files else name: f for name, f in licences.items()}
        repository = base.repository
    own = [*matching(repository, [_GENERATION]), *_licences(repository)]
    files = _from(repository, own) | _from(tokenizer, model.tokenizer_files)
    files |= _from(tokenizer, _model_code(tokenizer, _settings(tokenizer, ["tokenizer_config.json"])))
    if TEMPLATES_FOLDER in tokenizer.folders:
        files |= _inside(tokenizer, TEMPLATES_FOLDER, ("*.jinja",))
    if layout.is_whole_model:
        processors = matching(repository, _PROCESSORS)
        named = [*_settings(repository, processors), *([] if recipe.native else [model.config])]
        files |= _from(
            repository, [*processors, *_model_code(repository, named), *matching(repository, _EMBEDDING_MODEL)]
        )
        for folder in _pooling_folders(repository):
            files |= _inside(repository, folder, _MODULE_FILES)
    files = {layout.folder + name: file for name, file in (files | adapter).items()}
    if (outer := model.outer) and layout.is_whole_model:
        files |= _from(outer, [*matching(outer, ("config.json", _GENERATION)), *_licences(outer)])
        files |= _from(outer, _model_code(outer, _settings(outer, ["config.json"])))
        for folder in _VISION_FOLDERS:
            files |= _inside(
                outer, folder, ("*config.json", "*.index.json", "model*.safetensors", "pytorch_model*.bin")
            )
    return files


def side_file_notes(model: Model, files: dict[str, SideFile]) -> Iterator[str]:
    """Names what is copied beyond the standard files, and what stays behind."""
    usual = {*STANDARD_TOKENIZER_FILES, _GENERATION}
    names = (name for name, file in files.items() if file.name.lower() not in usual)
    if more := [name for name in names if not (name.endswith("processor_config.json") or _LICENCE.fullmatch(name))]:
        yield f"Also copied from the source: {listed(more, 'and', most=8)}."
    repository = model.outer or model.repository
    if repository.commit is None and not Path(repository.name).is_dir():
        return  # the user named one file, so its neighbours are not the model's
    taken = (*files, *model.weight_files, *weight_candidates(repository), *matching(repository, _REWRITTEN))
    used = {name.partition("/")[0] for name in taken}
    entries = (*repository.files, *repository.folders)
    if left := sorted(name for name in entries if name not in used and not name.startswith(".")):
        yield PrivateNote(f"Not copied, since serving does not need them: {listed(left, 'and', most=8)}.")


def _from(origin: Repository, names: list[str]) -> dict[str, SideFile]:
    return {name: SideFile(origin, name) for name in names}


def _inside(origin: Repository, folder: str, patterns: tuple[str, ...]) -> dict[str, SideFile]:
    inner = origin.inside(folder)
    return {f"{folder}/{name}": SideFile(inner, name) for name in matching(inner, patterns)}


def _licences(repository: Repository) -> list[str]:
    patterns = (_LICENCE, _PUBLISHED_LICENCE) if repository.commit else (_LICENCE,)
    return [name for name in repository.files if any(pattern.fullmatch(name) for pattern in patterns)]


def _settings(repository: Repository, names: list[str]) -> list[dict[str, Any]]:
    """Those of these JSON files that exist and can be read. Whoever needs a damaged one reports it."""
    found = []
    for name in (name for name in names if name in repository.files):
        with suppress(Refused):
            found.append(read_document(repository, name))
    return found


def _model_code(repository: Repository, configs: list[dict[str, Any]]) -> list[str]:
    """The Python files that these configs name under `auto_map`, and those that they import, as transformers finds
    them.
    """
    sections = [part for config in configs for part in (config, *config.values()) if isinstance(part, dict)]
    wanted = re.findall(r'"([\w-]+)\.\w+"', json.dumps([section.get("auto_map") for section in sections]))
    found: list[str] = []
    while wanted:
        name = f"{wanted.pop()}.py"
        if name not in found and repository.files.get(name, limits.CONFIG_BYTES) < limits.CONFIG_BYTES:
            found.append(name)
            for module, names in _RELATIVE_IMPORT.findall(repository.fetch(name).read_text(errors="replace")):
                wanted += [module] if module else re.findall(r"\w+", names)
    return sorted(found)


def _pooling_folders(repository: Repository) -> list[str]:
    """The folders in which a sentence-transformers model keeps its pooling and projection, by its modules.json."""
    if "modules.json" not in repository.files:
        return []
    text = read_text(repository.fetch("modules.json"), limits.CONFIG_BYTES)
    return [folder for folder in repository.folders if json.dumps(folder) in text]
