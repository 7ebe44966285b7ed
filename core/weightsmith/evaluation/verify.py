"""Verifies one of our outputs: it reads the written files back, and measures them against the source."""

from math import isfinite
from pathlib import Path

import torch
from torch import Tensor

from ..compute.snapshots import Snapshots
from ..data.samples import Packer, Samples
from ..data.tokenizer import load_tokenizer
from ..errors import Failed
from ..events import Listener, Progress
from ..pipeline.checksums import checked_inputs
from ..pipeline.device import computing_on
from ..pipeline.failures import explained_failures
from ..pipeline.sampling import verification_samples
from ..pipeline.speculative import base_steps
from ..pipeline.stream import Step, open_weights
from ..planning.plan import OutputSpec
from ..report import BROKEN_KL, Continuation, Quality
from ..sources.hub.access import HubAccess
from .continuation import continuation
from .verifier import Verifier


def is_broken(quality: Quality) -> bool:
    return not isfinite(quality.kl) or quality.kl > BROKEN_KL


def broken(quality: Quality, fix: str) -> Failed:
    cause = f"The checkpoint is broken: its KL from the source is {quality.kl:.3g}, and the limit is {BROKEN_KL:g}."
    return Failed(cause, fix)


def measure(
    spec: OutputSpec,
    folder: Path,
    samples: Samples,
    text: str,
    device: torch.device,
    access: HubAccess,
    listen: Listener,
    sample_seconds: float = 0,
    *,
    source_states: Tensor | None = None,
    snapshots: Snapshots | None = None,
) -> tuple[Quality, Continuation | None]:
    """The quality of the files in `folder`, and what both models write within `sample_seconds`, if that is given."""
    model, recipe, base = spec.model, spec.recipe, base_steps(spec.model)
    steps = base + Step.of_blocks(model, (layout.block for layout in spec.layout.blocks), len(base))
    if source_states is not None:  # so its layers need not be downloaded again
        steps = [step for step in steps if step.block.kind not in ("embeddings", "layer")]
    with open_weights(model, steps, listen, discard=recipe.discard_shards) as source:
        verifier = Verifier.of_folder(model, source, spec.layout, folder, device)
        verifier.source_states, verifier.snapshots = source_states, snapshots
        verifier.largest_batch = min([recipe.calibration.batch_size or 2**31, *recipe.smaller_batches.values()])
        with explained_failures(or_else="Or add --no-verify, which keeps the finished layers."):
            quality = verifier.quality(samples, text, listen)
        if not sample_seconds or recipe.discard_shards:
            return quality, None
        tokenizer = load_tokenizer(model, trust_remote_code=access.trust_remote_code)
        return quality, continuation(verifier, tokenizer, sample_seconds)


def verify_folder(spec: OutputSpec, folder: Path, text: Path | None, access: HubAccess, listen: Listener) -> Quality:
    with computing_on(spec.recipe.device, spec.recipe.max_memory, listen) as device:
        checked_inputs(spec.recipe, spec.model, listen)
        samples = verification_samples(Packer(spec.model, access), spec.model, text, access, spec.recipe, listen)
        listen(Progress("prepare", 1, 1))
        return measure(spec, folder, samples, str(text or "builtin"), device, access, listen)[0]
