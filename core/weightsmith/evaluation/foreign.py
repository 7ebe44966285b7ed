"""Verifies a checkpoint from its own files, whoever wrote them, against the model that it was made from."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from ..compute.placement import Placement
from ..data.samples import Packer
from ..events import Listener, Progress
from ..formats.quantize import BlockTensors
from ..formats.spec import QuantSpec
from ..pipeline.checksums import input_checksums
from ..pipeline.device import computing_on, peak_memory
from ..pipeline.sampling import verification_samples
from ..planning.pairing import Pair
from ..recipe import Recipe
from ..report import Quality, Report
from ..sources.hub.access import HubAccess
from ..sources.hub.downloads import Downloads
from ..sources.quantized.named_tensors import NamedTensors
from ..sources.quantized.reading import open_reader
from ..sources.tensors import SourceWeights
from ..targets.layout import BlockLayout, Layout
from .reader import multiplied
from .verifier import Verifier


class ForeignReader:
    def __init__(self, pair: Pair) -> None:
        self._written, self._reader = pair.written, open_reader(pair.checkpoint)
        self._blocks = {layout.block.name: layout for layout in pair.layout.blocks}

    def read(self, block: BlockLayout, placement: Placement) -> BlockTensors:
        tensors = multiplied(block, self._reader.codes(self._written, self._blocks[block.block.name]), placement)
        for key in (module.key for module in block.block.modules if module.unit_rows):
            tensors[key]["weight"] = torch.nn.functional.normalize(tensors[key]["weight"].float())
        return tensors


def is_recorded_source(pair: Pair) -> bool:
    """Whether the checkpoint is a local output of ours, and the pair's source is the one that its recipe names."""
    if pair.earlier is None or pair.written.repository.commit:
        return False
    first, repository = pair.earlier.first_recipe, pair.source.repository
    if checksum := first.checksums.get("model"):
        return checksum == input_checksums(Recipe(model=repository.name), pair.source).get("model")
    return (first.model, first.revision) == (repository.name, repository.commit)


def verify_pair(pair: Pair, text: Path | None, asked: Recipe, access: HubAccess, listen: Listener) -> Report:
    """Measures a checkpoint against a source that the user names. `asked` has the device and the number of tokens."""
    started, source = time.monotonic(), pair.source
    with computing_on(asked.device, None, listen) as device:
        samples = verification_samples(Packer(source, access), source, text, access, asked, listen)
        listen(Progress("prepare", 1, 1))
        with Downloads({0: [*pair.written.stored_files, *source.stored_files]}, listen) as downloads:
            for file in pair.written.stored_files:
                downloads.path(file)
            weights, written = SourceWeights(source, downloads), pair.written.architecture
            verifier = Verifier(source, weights, _as_in_source(pair), ForeignReader(pair), written, device)
            quality = verifier.quality(samples, str(text or "builtin"), listen)
    names = {"model": source.repository.name, "revision": source.repository.commit}
    report = pair.earlier.report if pair.earlier else _report(pair, quality, device, time.monotonic() - started)
    return report.model_copy(update=names | {"output": pair.written.repository.name, "command": None}).with_quality(
        quality
    )


def _as_in_source(pair: Pair) -> Layout:
    """The checkpoint's layout, with each module where the source stores it. Only one of them may stack its experts."""
    blocks = []
    for layout in pair.layout.blocks:
        if (block := layout.block).layer is not None:
            own = pair.source.architecture.layer_block(block.layer)
            block = block.with_modules(tuple(replace(m, stored_in=own.module(m.key).stored_in) for m in block.modules))
        blocks.append(replace(layout, block=block))
    return replace(pair.layout, blocks=tuple(blocks))


def _report(pair: Pair, quality: Quality, device: torch.device, seconds: float) -> Report:
    source, written, checkpoint = pair.source, pair.written, pair.checkpoint
    weights: Counter[str] = Counter()
    for layout in pair.layout.blocks:
        for key, scheme in layout.schemes.items():
            rows, columns = layout.block.module(key).shape
            weights[f"{_name(scheme.weights)} weights, {_name(scheme.inputs)} activations"] += rows * columns
    if isinstance(checkpoint, NamedTensors):
        target, tp, pp = checkpoint.marks.method or "Hugging Face", 1, 1
    else:
        target, tp, pp = str(checkpoint.recipe.target), checkpoint.recipe.tp, checkpoint.recipe.pp
    peak_ram, peak_gpu = peak_memory(device)
    return Report(
        model=source.repository.name,
        revision=source.repository.commit,
        family=source.family.name,
        output=written.repository.name,
        format="; ".join(name for name, _ in weights.most_common()) or "full_prec",
        method=None,
        dtype=pair.layout.blocks[0].dtype,
        target=target,
        runtime=None,
        tp=tp,
        pp=pp,
        files=checkpoint.files,
        source_bytes=source.size,
        weight_bytes=sum(checkpoint.files.values()),
        parameters=source.architecture.parameters,
        quantized_parameters=weights.total(),
        dropped={},
        calibration_tokens=0,
        device=str(device),
        seconds=round(seconds, 2),
        peak_ram_bytes=peak_ram,
        peak_gpu_bytes=peak_gpu,
        quality=quality,
        command=None,
        warnings=[],
        notes=[],
    )


def _name(spec: QuantSpec | None) -> str:
    if spec is None:
        return "float"
    return {"e4m3": "nv", "e8m0": "mx"}.get(spec.scale_type, "") + spec.element
