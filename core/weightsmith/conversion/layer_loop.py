"""For each block: read, measure, quantize, write, free."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..architecture import Module
from ..calibration.quantizer import BlockQuantizer, Measurements
from ..errors import Failed
from ..events import Listener, Progress
from ..formats.rounding import BlockTensors
from ..planning.plan import Plan
from ..running.runner import Runner
from ..sources.tensors import SourceWeights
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

    def run(self, staging: Staging, start: Bookmark, listen: Listener) -> dict[str, list[int]]:
        """Returns the experts that too few tokens chose, by layer."""
        blocks, hidden, starved = self.layout.blocks, start.hidden, dict(start.starved_experts)
        writer = CheckpointWriter(staging.folder, self.layout)
        for index in range(start.block, len(blocks)):
            layout = blocks[index]
            listen(Progress("convert", index, len(blocks), layout.block.name))
            hidden, experts = self._convert(layout, hidden, writer)
            starved |= {layout.block.prefix.rstrip("."): experts} if experts else {}
            if index == len(blocks) - 1 or staging.bookmark_due:
                staging.save(Bookmark(index + 1, hidden, starved))
        listen(Progress("convert", len(blocks), len(blocks)))
        return starved

    def _convert(
        self, layout: BlockLayout, hidden: Tensor | None, writer: CheckpointWriter
    ) -> tuple[Tensor | None, list[int]]:
        recipe, block = self.plan.recipe, layout.block
        tensors, measured = self._read(layout), Measurements()
        quantizer = BlockQuantizer(layout, recipe, self.plan.model.architecture)
        if self.runner and self.tokens is not None:
            assert recipe.calibration.batch_size
            if block.kind == "embeddings":
                hidden = self.runner.embed(block, tensors, self.tokens)
            elif hidden is not None and (block.kind == "layer" or quantizer.method):
                measured, hidden = quantizer.measure(self.runner, tensors, hidden, recipe.calibration.batch_size)
            if hidden is not None and not is_finite(hidden):
                raise Failed(f"The source model's activations overflow in {block.name}.", "Check its weights.")
        quantizer.quantize(tensors, measured)
        writer.write(layout, tensors)
        return None if block.kind == "head" else hidden, measured.starved_experts

    def _read(self, layout: BlockLayout) -> BlockTensors:
        """Padded with zeros to the layout's sizes, and still in the source's type, so that nothing is rounded twice."""
        block, dtype = layout.block, getattr(torch, layout.dtype)
        stored = {piece.key for entry in layout.entries for piece in entry.pieces}
        modules = [module for module in block.modules if module.key in stored]
        tensors = self.source.read(block, self.device, modules, dtype)
        for module in (module for module in modules if not module.kept_type):
            for (content, value), name in zip(tensors[module.key].items(), block.stored_shapes(module), strict=True):
                if not is_finite(value.to(dtype)):
                    if is_finite(value):
                        raise Failed(f"{name} has values too large for {layout.dtype}.", "Use --dtype bfloat16.")
                    raise Failed(
                        f"The source's {name} holds NaN or infinity.", "Get the model again, or another revision."
                    )
                tensors[module.key][content] = _padded(value, module)
        return tensors


def _padded(value: Tensor, module: Module) -> Tensor:
    wanted = module.shape[: value.ndim]
    if value.shape == wanted:
        return value
    spans = len(module.rows) if module.groups == 1 and len(value) != wanted[0] else 1  # each gets its own zeros
    padded = value.new_zeros(spans, wanted[0] // spans, *wanted[1:])
    parts = torch.unflatten(value, 0, (spans, -1))
    padded[tuple(map(slice, parts.shape))] = parts
    return padded.flatten(0, 1)
