"""Repacks the codes and scales of one of our outputs into another layout, without quantizing again."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..architecture import CACHE, InputGroup, Module
from ..errors import Failed
from ..events import Listener, Notice, Progress
from ..formats.quantize import BlockTensors, ModuleTensors, quantize_rtn, storable
from ..formats.spec import QuantScheme
from ..pipeline.stream import Step, open_weights, stream_layers
from ..planning.repack import Repack
from ..planning.repack_rules import must_fold, old_groups
from ..report import Quality
from ..sources.model import Model
from ..sources.quantized.decoding import with_rows_of
from ..sources.quantized.reading import open_reader
from ..sources.tensors import TensorFiles
from ..targets.codec import decode
from ..targets.layout import BlockLayout, Layout
from .resume import ResumeState, ResumeWriter
from .staging import Staging
from .writer import CheckpointWriter


class Repacker:
    """Reads the old files block by block. It only moves numbers, so it works in host memory."""

    def __init__(self, repack: Repack, model: Model) -> None:
        self._repack, self._model = repack, model
        self._reader = open_reader(repack.source.checkpoint)

    def write(self, layout: Layout, start: ResumeState, staging: Staging, listen: Listener) -> None:
        """Writes the new layout's blocks from `start` on."""
        steps = Step.of_blocks(self._model, (new.block for new in layout.blocks))

        def announce(step: Step) -> None:
            listen(Progress("convert", step.number, len(steps), step.block.name))

        if start.step:
            listen(Notice(f"Resuming after {steps[start.step - 1].block.name}."))
        with (
            open_weights(self._model, steps[start.step :], listen) as source,
            ResumeWriter(staging.resume_file) as saver,
            CheckpointWriter(staging.folder, layout) as writer,
        ):
            for layer in stream_layers(
                source, steps[start.step :], lambda step: self.read(layout.blocks[step.number]), announce
            ):
                writer.write(layout.blocks[layer.step.number], layer.tensors)
                saver.reached(ResumeState(layer.step.number + 1), writer.so_far())
        listen(Progress("convert", len(steps), len(steps)))

    def read(self, new: BlockLayout) -> BlockTensors:
        """The block as the new layout's writer takes it."""
        old = self._repack.old_block(new)
        tensors = self._reader.codes(self._model, old)
        for input_group in new.block.input_groups:
            if must_fold(old, new, input_group):
                _fold(old, input_group, tensors)
        for module in (module for module in new.block.modules if module.kind != "tensor"):
            held, scheme = old.block.module(module.key), new.schemes.get(module.key)
            if scheme and not scheme.at_load:
                tensors[module.key] |= _scales(module, scheme, held, old.schemes[module.key], tensors[module.key])
            for content in tensors[module.key].keys() & {"weight", "bias"}:
                value = with_rows_of(module, held, tensors[module.key][content])
                tensors[module.key][content] = _as_wide(value, module.shape[1], 0) if value.ndim == 2 else value
        if cache := tensors.get(CACHE):
            shared = torch.stack(list(cache.values())).amax()
            tensors[CACHE] = {"key_scale": shared, "value_scale": shared, "cache_scale": shared, **cache}
        return tensors

    def quality(self, layout: Layout, folder: Path, listen: Listener) -> Quality | None:
        """Checks that the new files hold the old numbers. Returns the quality of the old ones, where it still holds."""
        files = TensorFiles({name: folder / name for name in layout.files})
        for done, block in enumerate(layout.blocks):
            listen(Progress("verify", done, len(layout.blocks), block.block.name))
            meant = self.read(block)
            for key, contents in decode(block, lambda stored: files.read(stored.file, stored.name)).items():
                for content, value in contents.items():
                    is_codes = content == "weight" and key in block.schemes and not block.schemes[key].at_load
                    if not _agree(value, meant[key][content], exactly=is_codes):
                        cause = f"The {content.replace('_', ' ')} of {key} ({block.block.name}) is not the source's."
                        raise Failed(cause, "Convert the original model to this layout instead.")
        listen(Progress("verify", len(layout.blocks), len(layout.blocks)))
        return self._repack.earlier.report.quality if self._repack.is_exact else None


def _agree(found: Tensor, meant: Tensor, *, exactly: bool) -> bool:
    """Whether two tensors agree. Floats may have been cast, and an offset of 1 added before that."""
    if exactly:
        return torch.equal(found, meant.float())
    step = torch.finfo(torch.bfloat16).eps
    return torch.allclose(
        found.float(), meant.float(), rtol=step, atol=step if found.ndim == 1 else 1e-7, equal_nan=True
    )


def _as_wide(value: Tensor, width: int, fill: float) -> Tensor:
    if value.shape[-1] >= width:
        return value[..., :width]
    return torch.nn.functional.pad(value, (0, width - value.shape[-1]), value=fill)


def _scales(module: Module, new: QuantScheme, held: Module, old: QuantScheme, tensors: ModuleTensors) -> ModuleTensors:
    scale, numbers = tensors["scale"], new.weights
    scales: ModuleTensors = {}
    if new.stores_pre_quant_scale:
        pre_quant_scale = tensors["pre_quant_scale"] if old.stores_pre_quant_scale else torch.ones(1)
        scales["pre_quant_scale"] = _as_wide(pre_quant_scale, module.shape[1], 1)
    if numbers.scale_type not in (old.weights.scale_type, "float32"):
        scale = storable(numbers, scale)
    if numbers.per_tensor:
        return scales | {"scale": scale[:1].expand(module.shape[0], 1)}
    # Padding gets the scale that rounding gives to zeros.
    blank = float(quantize_rtn(replace(new, through_fp8=False), torch.zeros(1, numbers.group or 1))["scale"])
    groups = old_groups(old, new, held.shape[1], module.shape[1]) or []
    scale = _as_wide(scale, scale.shape[1] + 1, blank)[:, [-1 if group is None else group for group in groups]]
    return scales | {"scale": with_rows_of(module, held, scale, blank)}


def _fold(old: BlockLayout, input_group: InputGroup, tensors: BlockTensors) -> None:
    """Lets the module that produces an input absorb its pre-quant scale. No code changes."""
    assert input_group.prev_op
    pre_quant_scale = next(tensors[key]["pre_quant_scale"] for key in input_group.linears if key in old.schemes)
    for key in (key for key in input_group.linears if key not in old.schemes):
        tensors[key]["weight"] = tensors[key]["weight"].float() / pre_quant_scale
    module, prev_op = old.block.module(input_group.prev_op), tensors[input_group.prev_op]
    factors = torch.ones(module.shape[0])
    factors[[row for rows in module.stored_rows(len(module.rows) - 1) for row in rows]] = pre_quant_scale
    if module.bias:
        prev_op["bias"] = prev_op["bias"].float() * factors
    if module.kind == "norm":
        prev_op["weight"] = (prev_op["weight"].float() + module.offset) * factors - module.offset
    elif input_group.prev_op in old.schemes:
        prev_op["scale"] = prev_op["scale"] * factors[:, None]
    else:
        prev_op["weight"] = prev_op["weight"].float() * factors[:, None]
