"""For each block: read, measure, quantize, write, free."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..calibration.quantizer import BlockQuantizer, Measurements
from ..calibration.runner import Runner
from ..errors import Failed
from ..events import Listener, Progress
from ..planning.plan import Plan
from ..sources.tensors import SourceWeights
from ..targets.codec import BlockTensors
from ..targets.layout import BlockLayout, Layout
from .checkpoint import CheckpointWriter, is_finite
from .staging import Bookmark, Staging


@dataclass(frozen=True)
class LayerLoop:
    plan: Plan
    layout: Layout
    source: SourceWeights
    device: torch.device
    # Formats without calibration have neither, and never run the model.
    runner: Runner | None
    tokens: Tensor | None

    def run(self, staging: Staging, start: Bookmark, listen: Listener) -> None:
        blocks, hidden = self.layout.blocks, start.hidden
        writer = CheckpointWriter(staging.folder, self.layout)
        for index in range(start.block, len(blocks)):
            listen(Progress("convert", index, len(blocks), blocks[index].block.name))
            hidden = self._convert(blocks[index], hidden, writer)
            if index == len(blocks) - 1:
                staging.save(Bookmark(index + 1))
            elif staging.bookmark_due:
                staging.save(Bookmark(index + 1, hidden))
        listen(Progress("convert", len(blocks), len(blocks)))

    def _convert(self, layout: BlockLayout, hidden: Tensor | None, writer: CheckpointWriter) -> Tensor | None:
        recipe = self.plan.recipe
        tensors, measured = self._read(layout), Measurements()
        quantizer = BlockQuantizer(layout, recipe, self.plan.model.architecture.head_size)
        if self.runner and self.tokens is not None:
            assert recipe.calibration.batch_size
            if hidden is None:
                hidden = self.runner.embed(tensors, self.tokens)
            elif layout.block.layer is not None or quantizer.method:
                measured, hidden = quantizer.measure(self.runner, tensors, hidden, recipe.calibration.batch_size)
            if not is_finite(hidden):
                raise Failed(f"The source model's activations overflow in {layout.block.name}.", "Check its weights.")
        quantizer.quantize(tensors, measured)
        writer.write(layout, tensors)
        return hidden

    def _read(self, layout: BlockLayout) -> BlockTensors:
        """Padded with zeros to the layout's sizes, and still in the source's type, so that nothing is rounded twice."""
        block, dtype = layout.block, getattr(torch, layout.dtype)
        stored = {piece.role for entry in layout.entries for piece in entry.pieces}
        modules = [module for module in block.modules if module.role in stored]
        tensors = self.source.read(block, self.device, modules)
        for module in modules:
            for content, value in tensors[module.role].items():
                if not is_finite(value.to(dtype)):
                    name = f"{block.path(module)}.{content}"
                    if is_finite(value):
                        raise Failed(f"{name} has values too large for {layout.dtype}.", "Use --dtype bfloat16.")
                    raise Failed(
                        f"The source's {name} holds NaN or infinity.", "Get the model again, or another revision."
                    )
                margins = [wanted - size for wanted, size in zip(module.shape, value.shape, strict=False)]
                padding = [side for margin in reversed(margins) for side in (0, margin)]
                tensors[module.role][content] = torch.nn.functional.pad(value, padding) if any(margins) else value
        return tensors
