"""Works out which stored tensors transformers would load into each parameter of a model. No weights are read."""

import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from copy import deepcopy
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.models.auto import modeling_auto as auto

from ...errors import first_line

Shapes = Mapping[str, Sequence[int]]
_Place = tuple[str, int | None, int, bool]  # the fields of `Place`


def loaded_parameters(config: Mapping[str, Any], shapes: Shapes) -> dict[str, Any] | str:
    """The shape, places and orientation of each parameter, as JSON values; or else what went wrong."""
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return {}
    try:
        model = _on_meta(deepcopy(dict(config)))
    except Exception as error:  # any class may fail in its own way
        return f"{type(error).__name__}: {first_line(error)}"
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stored in sorted(shapes, key=dot_natural_key):
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        sources[name][pattern].append(stored)
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    found = {}
    for name, tensor in state.items():
        own = sources.get(name, {})
        converter = next((by_pattern[pattern] for pattern in own if pattern), None)
        module = model.get_submodule(name.rpartition(".")[0])
        places = _places(own, converter, shapes, list(tensor.shape))
        found[name] = (list(tensor.shape), places, bool(getattr(module, "is_transposed", False)))
    return found


def _on_meta(config: dict[str, Any]) -> Any:
    model_type = config.pop("model_type")
    stated = (getattr(transformers, str(name), None) for name in config.get("architectures") or ())
    model_class = next(filter(None, stated), None) or getattr(
        transformers, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
    )
    config_class = transformers.CONFIG_MAPPING[model_type]
    with torch.device("meta"):  # a saved config spells an infinity as an object
        return model_class(config_class(**config_class._decode_special_floats(config)))


def _places(sources: Mapping[str | None, list[str]], converter: Any, shapes: Shapes, shape: list[int]) -> list[_Place]:
    """Follows stacking, joining of rows and transposing. After any other step there are no places."""
    if None in sources or converter is None:
        return [(stored, None, 0, False) for stored in sources.get(None, ())]
    if len(converter.target_patterns) > 1:
        return []
    groups = [sources.get(pattern, []) for pattern in converter.source_patterns]
    is_stacked = is_transposed = False
    for step in converter.operations:
        kind = type(step).__name__
        if kind == "MergeModulelist" and step.dim == 0:
            is_stacked = True
        elif kind == "Transpose" and len(groups) == 1 and _swaps_last_two(step, len(shape)):
            is_transposed = not (step.check_dims and not is_stacked and list(shapes[groups[0][0]]) == shape)
        elif not (kind == "Concatenate" and step.dim == int(is_stacked) and len(shape) <= 2 + is_stacked):
            return []
    places: list[_Place] = []
    first_row = 0
    for group in filter(None, groups):
        places += [(name, n if is_stacked else None, first_row, is_transposed) for n, name in enumerate(group)]
        first_row += shapes[group[0]][0]
    return places


def _swaps_last_two(step: Any, axes: int) -> bool:
    return {step.dim0 % axes, step.dim1 % axes} == {axes - 2, axes - 1}


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        reply = loaded_parameters(*json.load(sys.stdin))
    json.dump(reply, sys.stdout)
