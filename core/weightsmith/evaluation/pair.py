"""Opens a checkpoint beside its source, for the commands that run both."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import Refused
from ..events import Listener
from ..pipeline.checksums import checked_inputs
from ..pipeline.stream import Step, open_weights
from ..planning.pairing import Pair
from ..planning.plan import OutputSpec
from ..sources.hub.downloads import Downloads
from ..sources.model import Model
from ..sources.tensors import SourceWeights
from .foreign import ForeignReader
from .generation import why_no_text
from .verifier import Verifier


def text_model_of(found: Pair | OutputSpec) -> Model:
    """The source model. It raises `Refused` if that does not continue texts."""
    model = found.source if isinstance(found, Pair) else found.model
    if reason := why_no_text(model.architecture):
        cause = f"{model.repository.name} cannot be asked for text here: {reason}."
        raise Refused(cause, "Try it in its runtime, with 'weightsmith serve'.")
    return model


@contextmanager
def open_pair(found: Pair | OutputSpec, folder: Path, device: torch.device, listen: Listener) -> Iterator[Verifier]:
    """Both models, ready to be read a block at a time."""
    if isinstance(found, Pair):
        with Downloads({0: [*found.written.stored_files, *found.source.stored_files]}, listen) as downloads:
            for file in found.written.stored_files:
                downloads.path(file)
            weights, written = SourceWeights(found.source, downloads), found.written.architecture
            yield Verifier(found.source, weights, found.layout, ForeignReader(found), written, device)
        return
    checked_inputs(found.recipe, found.model, listen)
    steps = Step.of_blocks(found.model, (layout.block for layout in found.layout.blocks))
    with open_weights(found.model, steps, listen) as weights:
        yield Verifier.of_folder(found.model, weights, found.layout, folder, device)
