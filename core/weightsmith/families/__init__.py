"""Model families, one declaration each, and how one is recognised."""

from collections.abc import Mapping
from typing import Any

from ..errors import Refused, nearest
from ..wording import listed
from .family import Family
from .gpt2 import GPT2
from .llama import LLAMA

FAMILIES = (LLAMA, GPT2)


def detect(config: Mapping[str, Any]) -> Family:
    """By exact name, never by resemblance. The source's tensors then have to confirm it."""
    model_type, classes = config.get("model_type"), config.get("architectures")
    class_name = classes[0] if isinstance(classes, list) and classes else None
    for family in FAMILIES:
        if (
            model_type in (family.model_type, None)
            and class_name in (*family.classes, None)
            and (model_type or class_name)
        ):
            return family
    supported = f"Choose a {listed(family.title for family in FAMILIES)} language model."
    if not model_type and not class_name:
        raise Refused("config.json has neither 'model_type' nor 'architectures'.", supported)
    close = nearest(str(model_type), (family.model_type for family in FAMILIES))
    resemblance = f" The nearest family is {close}, which does not compute the same thing." if close else ""
    raise Refused(f"This model is a {class_name or model_type}, which is not supported.{resemblance}", supported)
