"""Models that are not decoders of text, told from their configs alone."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import Problem, Refused
from .family import class_name_of

DECODERS_ONLY = (
    "weightsmith converts decoders such as Llama or Qwen, and the embedding and scoring models made from them."
)
_ENCODERS = ("bert", "electra", "mpnet", "longformer", "xlm", "clip", "vit", "dinov2", "wav2vec2", "resnet")
_ENCODER_DECODERS = ("t5", "mt5", "bart", "mbart", "marian", "pegasus", "whisper", "m2m_100", "vision-encoder-decoder")
_OTHER_TASKS = re.compile(r"For((?!Sequence)\w*Classification|QuestionAnswering|MultipleChoice|RewardModel\w*)$")


def refuse_other_kinds(name: str, config: Mapping[str, Any]) -> None:
    model_type, class_name = str(config.get("model_type", "")), class_name_of(config) or ""
    generates = class_name.endswith(("CausalLM", "LMHeadModel"))
    kinds = {
        "a diffusion model": "_diffusers_version" in config,
        "an encoder-decoder model": config.get("is_encoder_decoder", model_type in _ENCODER_DECODERS),
        "an encoder": class_name.endswith("MaskedLM")
        or (not generates and any(kind in model_type for kind in _ENCODERS)),
        "a classifier or scoring model": _OTHER_TASKS.search(class_name),
    }
    if kind := next((kind for kind, holds in kinds.items() if holds), None):
        label = class_name or model_type or config.get("_class_name")
        raise Refused(f"{name} is {kind}{f' ({label})' if label else ''}.", DECODERS_ONLY)


def cannot_be_run(obstacle: str) -> Problem:
    """The problem of a job that has to run a model whose class cannot be run in pieces."""
    cause = f"This model cannot be run one layer at a time, which calibration and verification need: {obstacle}."
    return Problem(cause, "Use a format that needs no calibration, such as fp8_dynamic or int4_wo.")
