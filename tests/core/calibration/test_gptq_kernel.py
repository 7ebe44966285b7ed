"""The Triton kernel without a GPU: compiled for real ones, and run by Triton's interpreter against torch."""

import os
import subprocess
import sys

import pytest
import torch

from weightsmith.algorithms import gptq_solver
from weightsmith.formats.catalogue import FORMATS
from weightsmith.formats.quantize import steps, weight_scales

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton is made for Linux only")


def codes(scheme, experts, round_few, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    weight, inputs = (torch.randn(*experts, rows, 48, generator=generator).to(device) for rows in (70, 200))
    scales = weight_scales(scheme, weight, weight.abs().amax((-2, -1), keepdim=bool(experts)))
    grid = steps(scheme.weights, scales["scale"], scales.get("global_scale"))
    groups = (torch.arange(48, device=device) // (48 // grid.shape[-1])).repeat(*experts, 1)
    ldl_factor, values = gptq_solver.ldl_factor(inputs.mT @ inputs)[0], weight.mT.contiguous()
    zeros = scales["zero_point"].mT.contiguous() if "zero_point" in scales else None
    columns = gptq_solver.Columns(
        scheme, values, values.clone(), ldl_factor, grid.mT.contiguous(), groups, scales.get("global_scale"), zeros
    )
    gptq_solver._round_stretch(columns, 0, 48, 32, round_few)
    return columns.targets


def least_agreement(device):
    from weightsmith.algorithms.gptq_kernel import round_fused

    schemes = [FORMATS[name].with_group(16) for name in ("int4_awq", "w4a8_awq", "nvfp4", "int8_sq")]
    schemes.append(FORMATS["int4_awq"].with_group(16, zero_point=True))
    cases = [*((scheme, ()) for scheme in schemes), (schemes[1], (2,)), (schemes[-1], (2,))]
    pairs = ([codes(*case, way, device) for way in (round_fused, gptq_solver.round_one_by_one)] for case in cases)
    return min(float((found == expected).float().mean()) for found, expected in pairs)


def test_the_kernel_rounds_as_torch_does():
    """Triton decides whether to interpret as it is first imported."""
    printed = subprocess.check_output([sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"})
    assert float(printed) > 0.995


@pytest.mark.parametrize(("capability", "spacing"), [(80, 0.0), (90, 0.5)])
def test_the_kernel_compiles(capability, spacing, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from weightsmith.algorithms import gptq_kernel as kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"LARGEST": 7.0, "SMALLEST_NORMAL": 1.0, "SPACING": spacing, "THROUGH_FP8": not spacing}
    constants |= {"HAS_ZERO_POINTS": not spacing, "COLUMNS": kernel.COLUMNS, "ROWS": kernel.ROWS}
    types = ["*fp32"] * 4 + ["*i64", "*fp32", "*fp32"] + ["i32"] * 5 + ["constexpr"] * len(constants)
    source = triton.compiler.ASTSource(
        kernel.round_columns, dict(zip(kernel.round_columns.arg_names, types, strict=True)), constants
    )
    assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


def test_a_kernel_that_cannot_run_here_gives_way_to_torch():
    round_few, why = gptq_solver._kernel.__wrapped__(torch.device("cpu"))
    assert (round_few, bool(why)) == (gptq_solver.round_one_by_one, True)


@pytest.mark.gpu
def test_the_kernel_rounds_as_torch_does_on_a_gpu():
    assert least_agreement("cuda") > 0.995


if __name__ == "__main__":
    assert gptq_solver._kernel(torch.device("cpu"))[1] is None
    print(least_agreement("cpu"))
