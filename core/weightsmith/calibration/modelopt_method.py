"""NVIDIA ModelOpt's own calibration, given one block instead of the whole model. Every ModelOpt import is here."""

import copy
import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..architecture import Role
from ..formats.catalogue import Format
from .runner import LoadedBlock


@dataclass(frozen=True)
class Calibrated:
    pre_scale: Tensor | None
    input_peak: Tensor | None  # after the pre-scale


def import_modelopt() -> Any:
    """Takes ten seconds, so only a job that uses it pays."""
    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        import modelopt.torch.quantization

    return modelopt.torch.quantization


def calibrate_with_modelopt(
    loaded: LoadedBlock,
    groups: Mapping[Role, int | None],
    format: Format,
    alpha: float | None,
    run_samples: Callable[[], None],
) -> dict[Role, Calibrated]:
    """Calibrate the linears named in `groups`. The first call of `run_samples` sees the block still unquantized."""
    quantization = import_modelopt()
    preset = copy.deepcopy(getattr(quantization, format.modelopt_preset))
    for rule in preset["quant_cfg"]:
        stages = rule.get("cfg") or []
        for stage in stages if isinstance(stages, list) else [stages]:
            if stage.get("num_bits") == 4:
                stage["block_sizes"][-1] = next(iter(groups.values()))
    if alpha is not None and "alpha" in format.options:
        preset["algorithm"] = {"method": preset["algorithm"], "alpha": alpha}
    paths = {module: path for path, module in loaded.named_modules()}
    for role, linear in loaded.linears.items():
        if role not in groups:
            preset["quant_cfg"].append({"quantizer_name": f"{paths[linear]}.*", "enable": False})
        elif format.scheme and format.scheme.smoothed:
            linear.weight.data = linear.weight.data.clone()  # ModelOpt smooths it in place

    with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        quantization.quantize(loaded, preset, lambda _: run_samples())
    quantizers: dict[Role, Any] = {role: loaded.linears[role].input_quantizer for role in groups}
    found = {role: Calibrated(q.pre_quant_scale, q.amax if q.is_enabled else None) for role, q in quantizers.items()}
    loaded.to_empty(device="meta")  # ModelOpt leaves reference cycles, which would keep the weights in memory
    return found
