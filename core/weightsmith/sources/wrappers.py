"""Takes off the names that FSDP, activation checkpointing, DDP and `torch.compile` leave in a saved model."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import Refused
from .repository import TensorHeader

_WRAPPER = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
_DATA_PARALLEL = "module."
_FSDP_CLASS = re.compile(r"^FSDP(?=[A-Z])")


def unwrapped_headers(headers: Mapping[str, TensorHeader], owner: str) -> dict[str, TensorHeader]:
    """The headers under the model's own names. Each one that is renamed remembers the name in its file."""
    names = {stored: _WRAPPER.sub("", stored) for stored in headers}
    while names and all(name.startswith(_DATA_PARALLEL) for name in names.values()):
        names = {stored: name.removeprefix(_DATA_PARALLEL) for stored, name in names.items()}
    found: dict[str, TensorHeader] = {}
    for stored, name in names.items():
        if name in found:
            cause = f"{owner} has {name} twice: as {found[name].stored_name or name} and as {stored}."
            raise Refused(cause, "Keep the files of one checkpoint only, or save the model again.")
        found[name] = headers[stored] if name == stored else replace(headers[stored], stored_name=stored)
    return found


def unwrapped_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config with the model's own class, where FSDP saved the subclass that it makes."""
    if not isinstance(classes := config.get("architectures"), list):
        return config
    return config | {"architectures": [_FSDP_CLASS.sub("", c) if isinstance(c, str) else c for c in classes]}
