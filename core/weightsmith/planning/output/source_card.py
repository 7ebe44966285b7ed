"""The settings of the source's model card that hold for a quantized copy too."""

import re
from contextlib import suppress

import yaml

from ... import limits
from ...errors import Refused
from ...files import read_text
from ...sources.model import Model
from ...sources.repository import Repository

_CARD = "README.md"
_LICENCE_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"(?s)\s*---\n(.*?)\n---")

Metadata = dict[str, str | list[str]]


def inherited_metadata(model: Model) -> Metadata:
    """The licence, the languages and the pipeline tag. An adapter that states no licence has its base model's."""
    own = _metadata(model.outer or model.repository)
    base = _metadata(model.source.merged_into.repository) if model.source.merged_into else {}
    if "license" in own:
        base = {key: value for key, value in base.items() if key not in _LICENCE_KEYS}
    architecture = model.architecture
    writes_text = architecture.output == "logits" and architecture.stands_alone and not model.outer
    usual: Metadata = {"pipeline_tag": "text-generation"} if writes_text else {}
    return usual | base | own


def _metadata(repository: Repository) -> Metadata:
    found = None
    with suppress(Refused, yaml.YAMLError, ValueError, RecursionError):
        if repository.files.get(_CARD, limits.CONFIG_BYTES) < limits.CONFIG_BYTES:
            text = read_text(repository.local_path(_CARD) or repository.fetch(_CARD))
            # The base loader leaves every scalar a string, such as the language "no".
            found = yaml.load(matter[1], yaml.BaseLoader) if (matter := _FRONT_MATTER.match(text)) else None
    values = found if isinstance(found, dict) else {}
    return {key: values[key] for key in (*_LICENCE_KEYS, "language", "pipeline_tag") if _is_plain(values.get(key))}


def _is_plain(value: object) -> bool:
    return bool(value) and all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
