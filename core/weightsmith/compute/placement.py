"""Says where a job computes, and where each kind of tensor waits in the meantime."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..architecture import Module
from .activations import OffloadPolicy
from .transfer import HOST, upload


@dataclass(frozen=True)
class Placement:
    """The device that computes, and what is offloaded from it."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # that calibration's linears multiply in
    activations: OffloadPolicy = field(default_factory=OffloadPolicy)
    keeps_experts: bool = False  # a layer's experts fit on the device, with their codes

    def offloads(self, module: Module) -> bool:
        """Whether a module's weight and codes stay in host memory, and visit the device a piece at a time."""
        return module.can_offload and not (module.is_routed and self.keeps_experts)

    def place(self, module: Module, tensor: Tensor) -> Tensor:
        """Moves one of a module's tensors from the host to where it is kept."""
        return tensor if self.offloads(module) else upload(tensor, self.device)


ON_HOST = Placement(HOST)
