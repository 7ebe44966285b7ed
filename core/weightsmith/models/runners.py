"""Chooses the runner for an architecture."""

import torch

from ..architecture import Architecture
from .declared.own_decoder import OwnDecoder
from .meta_model import build_on_meta
from .runner import DecoderRunner, Runner
from .speculative.eagle import DraftArchitecture
from .speculative.eagle_runner import DraftRunner


def runner_for(architecture: Architecture, device: torch.device, dtype: torch.dtype = torch.float32) -> Runner:
    """A runner whose linears multiply in `dtype`. It raises `Refused` if transformers rejects the config."""
    if isinstance(architecture, DraftArchitecture):
        return DraftRunner(architecture, device, dtype)
    model = OwnDecoder(architecture) if architecture.runnable.is_own else build_on_meta(architecture.runnable, device)
    return DecoderRunner(architecture, model, device, dtype)
