"""Takes the held-out tokens through the source during a conversion, while each float layer is in memory anyway."""

import torch
from torch import Tensor

from ..compute.activations import ActivationCache, OffloadPolicy
from ..data.samples import Samples
from ..models.runners import runner_for
from ..pipeline.stream import Layer
from ..planning.estimates.workload import default_batch_size
from ..planning.plan import OutputSpec


class SourceSide:
    """The source's hidden states for verification. They are given up whenever a layer cannot be taken as it is."""

    def __init__(self, spec: OutputSpec, samples: Samples, device: torch.device) -> None:
        self._architecture, self._tokens = spec.model.architecture, torch.tensor(samples.windows)
        self._runner, self._policy = (
            runner_for(self._architecture, device),
            OffloadPolicy(device=device, on_device=float("inf")),
        )
        self._batch_size = min(default_batch_size(self._tokens.shape[1]), spec.recipe.calibration.batch_size or 2**31)
        self.name = f"held out {samples.sha256}"  # in a resume file
        self.states: ActivationCache | None = None

    def advance(self, layer: Layer, batch_size: int) -> None:
        """`batch_size` is what calibration has found to fit."""
        block, count = layer.step.block, len(self._tokens)
        if block.kind == "embeddings":
            tables = layer.source.embedding_parts(self._runner.device)
            self.states = self._policy.keep(self._runner.embed(*tables, self._tokens), count)
        elif block.layer is not None and self.states:
            own = self._architecture.layer_block(block.layer)
            # A padded layer sums in another order, and `verify` would not give the same figure later.
            if all(m.key in layer.tensors and m.shape == block.module(m.key).shape for m in own.modules):
                batches = self.states.batches(min(batch_size, self._batch_size))
                self.states = self._policy.keep(map(self._runner.load(own, layer.tensors), batches), count)
            else:
                self.states = None

    @property
    def final_states(self) -> Tensor | None:
        return self.states.whole() if self.states else None
