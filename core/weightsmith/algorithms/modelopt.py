"""NVIDIA ModelOpt's own calibration, run on one block at a time. Every import of ModelOpt is in this file.

Its presets search the pre-quant scales of AWQ (Lin et al. 2023, arXiv:2306.00978) and SmoothQuant (Xiao et al. 2022,
arXiv:2211.10438). For FP8 and NVFP4 it only takes each input's amax, which needs no library.
"""

import copy
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..architecture import Key
from ..errors import Failed
from ..formats.catalogue import Format
from ..formats.quantize import static_scale
from ..formats.spec import QuantSpec
from .calibration_pass import Calibrated, LayerStats, StatsRequest
from .folding import Smoother
from .rtn import GroupJob, RoundToNearest


class ModelOpt(RoundToNearest):
    @cached_property
    def needs(self) -> StatsRequest:
        needs = super().needs
        if not (groups := [group for group in needs.inputs if self.format_of(group).modelopt_preset]):
            return needs
        keys = [key for group in groups for key in group.linears if key in self.layout.schemes]
        settings = self.format_of(groups[0]), self.schemes[groups[0]].weights.group, self.recipe.alpha
        return replace(needs, library=partial(_calibrate, keys, *settings))

    def pre_quant_scale(self, job: GroupJob, smoother: Smoother) -> Tensor | None:
        """ModelOpt finds one for each linear, and its exporter gives fused linears their mean."""
        found = [scale for own in _results(job.stats, job.keys) if (scale := own.pre_quant_scale) is not None]
        return torch.stack(found).mean(0).flatten() if found else None

    def input_scale(self, job: GroupJob, spec: QuantSpec, pre_quant_scale: Tensor) -> Tensor:
        """ModelOpt measures under each linear's own pre-quant scale. The range also has to cover the stored one."""
        results = _results(job.stats, job.keys)
        is_smoothed = bool(results) and bool((pre_quant_scale != 1).any())
        alike = (own for own in results if is_smoothed == (own.pre_quant_scale is not None))
        theirs = [own.input_amax for own in alike if own.input_amax is not None]
        ours = (job.stats.inputs[job.group].amax * pre_quant_scale).amax()
        return static_scale(spec, torch.stack([ours, *theirs]).amax())


def _results(stats: LayerStats, keys: list[Key]) -> list[Calibrated]:
    return [stats.from_library[key] for key in keys if key in stats.from_library]


def import_modelopt() -> Any:
    """Imports ModelOpt without its messages. That takes ten seconds, so only a job that uses it does so."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        import modelopt.torch.quantization

    return modelopt.torch.quantization


def _calibrate(
    keys: list[Key],
    format: Format,
    group: int | None,
    alpha: float | None,
    loaded: Mapping[Key, nn.Module],
    run_samples: Callable[[], None],
) -> dict[Key, Calibrated]:
    """Runs a preset on some linears, which it spoils. Only the first call of `run_samples` sees them unquantized."""
    quantization = import_modelopt()
    preset = copy.deepcopy(getattr(quantization, format.modelopt_preset))
    for rule in preset["quant_cfg"]:
        stages = rule.get("cfg") or []
        for stage in stages if isinstance(stages, list) else [stages]:
            if stage.get("num_bits") == 4:
                stage["block_sizes"][-1] = group
    if alpha is not None and "alpha" in format.options:
        preset["algorithm"] = {"method": preset["algorithm"], "alpha": alpha}
    linears = {key: loaded[key] for key in keys}
    # In a list of their own, they escape the presets' rules about names such as lm_head.
    chosen = nn.ModuleList(linears.values())
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        try:
            quantization.quantize(chosen, preset, lambda _: run_samples())
        except IndexError as error:
            cause = "ModelOpt's SmoothQuant fails on a dead or huge channel of this model."
            raise Failed(cause, "Use --method gptq.") from error
    quantizers: dict[Key, Any] = {key: linear.input_quantizer for key, linear in linears.items()}
    found = {key: Calibrated(q.pre_quant_scale, q.amax if q.is_enabled else None) for key, q in quantizers.items()}
    chosen.to_empty(device="meta")  # ModelOpt leaves reference cycles, which would keep the weights in memory
    return found
