"""Keeps a model's multi-token-prediction (MTP) layers, which transformers skips and the servers use to speculate."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..architecture import Architecture, Module
from .family import Config

_OWN_FOLDER = re.compile(r"((?:\w+\.)*?mtp(?:_layers)?)\.")
_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def with_mtp_layers(
    architecture: Architecture, config: Mapping[str, Any], stored: Mapping[str, tuple[str, tuple[int, ...]]]
) -> Architecture:
    """The architecture with the stored MTP tensors passing through unchanged.

    They are named `mtp.*`, or are layers beyond the last in a model whose config promises them.
    """
    settings = {**config, **Config(config).section("text_config")}
    is_promised = any(settings.get(key) for key in _COUNT_KEYS)
    numbered = re.compile(rf"({re.escape(architecture.layers_path)}\.(\d+))\.")
    known, modules, paths = {module.path for module in architecture.passthrough}, [], []
    for name, (dtype, shape) in stored.items():
        further = numbered.match(name) if is_promised else None
        if found := _OWN_FOLDER.match(name) or (further and int(further[2]) >= architecture.layers and further):
            paths.append(found[1])
            if name not in known:
                modules.append(Module("other", name, "tensor", dimensions=shape, kept_type=dtype))
    if not paths:
        return architecture
    return replace(
        architecture, passthrough=(*architecture.passthrough, *modules), mtp_paths=tuple(dict.fromkeys(paths))
    )
