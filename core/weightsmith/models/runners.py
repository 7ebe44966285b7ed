"""Chooses the runner for an architecture."""

import torch

from ..architecture import Architecture
from ..errors import Refused
from .declared.own_decoder import OwnDecoder
from .meta_model import build_on_meta
from .other_kinds import cannot_be_run
from .runner import DecoderRunner, Runner
from .speculative.eagle import DraftArchitecture
from .speculative.eagle_runner import DraftRunner


def runner_for(architecture: Architecture, device: torch.device, dtype: torch.dtype = torch.float32) -> Runner:
    """A runner whose linears multiply in `dtype`. It raises `Refused` if the model cannot be run."""
    if obstacle := architecture.runnable.obstacle:
        raise Refused.because([cannot_be_run(obstacle)])
    if isinstance(architecture, DraftArchitecture):
        return DraftRunner(architecture, device, dtype)
    model = OwnDecoder(architecture) if architecture.runnable.is_own else build_on_meta(architecture.runnable, device)
    return DecoderRunner(architecture, model, device, dtype)
