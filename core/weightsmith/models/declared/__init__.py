"""The families that are declared by hand. Every other model is traced.

A family is declared only for what tracing cannot know: the terms of TensorRT-LLM's rank files, the runtimes that have
the architecture, or a model that transformers has no class for.
"""

from collections.abc import Mapping
from typing import Any

from ...errors import Refused
from ...recipe import VariantName
from ...wording import listed
from ..family import Config, Family, class_name_of
from .alibi import BLOOM, MPT
from .baichuan import BAICHUANS
from .falcon import FALCON, REFINED_WEB
from .gemma import GEMMA, GEMMA2, GEMMA3
from .glm import GLMS
from .gpt2 import GPT2, GPTJ, JAIS, SANTACODER, STARCODER
from .llama import LLAMA, MISTRAL, XVERSE
from .megatron import MEGATRON_GPT
from .mixtral import ARCTIC, MIXTRAL
from .phi import PHI3, PHI3_SMALL
from .qwen import QWEN, QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE
from .rotary_gpt import NEMOTRON, PERSIMMON, STARCODER2
from .stablelm import STABLELM
from .vision import VISION_FAMILIES

FAMILIES = (
    *(LLAMA, MISTRAL, XVERSE, *BAICHUANS, QWEN, QWEN2, QWEN3, PHI3, PHI3_SMALL, GEMMA, GEMMA2, GEMMA3),
    *(GPT2, SANTACODER, STARCODER, STARCODER2, NEMOTRON, STABLELM, MEGATRON_GPT, PERSIMMON, JAIS, GPTJ),
    *(FALCON, REFINED_WEB, MPT, BLOOM, *GLMS, MIXTRAL, QWEN2_MOE, QWEN3_MOE, ARCTIC, *VISION_FAMILIES),
)


def detect(config: Mapping[str, Any], variant: VariantName | None = None) -> Family | None:
    """The declared family with exactly this config's names, or None. The tensors then have to confirm it."""
    model_type, class_name = config.get("model_type"), class_name_of(config)
    if not model_type and not class_name:
        raise Refused(
            "config.json has neither 'model_type' nor 'architectures'.", "Give a model in the Hugging Face layout."
        )
    kin = [f for f in FAMILIES if model_type in (*f.model_types, None) and class_name in (*f.classes, None)]
    if variant and (variants := {family.variant: family for family in kin if family.variant}):
        if variant not in variants:
            raise Refused(f"This model has no variant {variant}.", f"Use --variant {listed(variants)}.")
        return variants[variant]
    return next((family for family in kin if family.recognises(Config(config))), None)
