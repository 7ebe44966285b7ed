"""Choosing a device, checking its memory, and the settings under which a GPU computes."""

import warnings
from contextlib import nullcontext, suppress
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import QUICK, convert, plan
from support.pretend_gpu import GPU, pretend_gpu
from support.simulated import GIB, install_gpus
from weightsmith import Refused, hardware
from weightsmith.models.runner import LoadedBlock
from weightsmith.pipeline.device import choose_device, require_memory, working_on

PRODUCTS = torch.backends.cuda.matmul


@pytest.fixture
def driver(monkeypatch):
    """NVML with three cards, of which the last is the freest."""
    install_gpus(monkeypatch, 3, "NVIDIA H100", 80 * 1024)[:] = [70 * GIB, 30 * GIB, 10 * GIB]


def test_the_freest_card_is_matched_by_uuid_and_not_by_position(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=["card0", "card2"][i]))
    monkeypatch.setattr("weightsmith.pipeline.device._why_unusable", lambda device: None)
    assert choose_device(None, print) == torch.device("cuda:1")
    with pytest.raises(Refused, match="torch sees 2"):
        choose_device("cuda:2", print)


@pytest.mark.parametrize(
    ("cuda", "visible", "message"),
    [(None, "0", "built without CUDA"), ("13.0", "", "hides it"), ("13.0", "0", "update the driver")],
)
def test_a_gpu_that_torch_cannot_use_is_explained(cuda, visible, message, driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    events = []
    assert choose_device(None, events.append).type == "cpu"
    assert message in events[0].text
    with pytest.raises(Refused, match=message):
        choose_device("cuda:0", print)


def test_visible_gpus_follow_the_environment(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-card0")
    found = [(card.name, card.free // GIB) for card in hardware.visible_gpus()]
    assert found == [("GPU 2 H100", 70), ("GPU 0 H100", 10)]


def test_an_integrated_gpu_has_the_available_ram_whatever_cuda_calls_free(llama, monkeypatch):
    planned = plan(llama, calibration=QUICK)
    monkeypatch.setattr(hardware, "host_memory", lambda: hardware.Memory("RAM", GIB, 121 * GIB))
    with pretend_gpu(free=1024, is_integrated=True):
        require_memory(planned.recipe, planned.model, GPU)
    with pretend_gpu(free=1024), pytest.raises(Refused, match="cuda:0 has"):
        require_memory(planned.recipe, planned.model, GPU)
    monkeypatch.setattr(hardware, "host_memory", lambda: hardware.Memory("RAM", 121 * GIB - 1024, 121 * GIB))
    with pretend_gpu(is_integrated=True), pytest.raises(Refused, match="cuda:0 has"):
        require_memory(planned.recipe, planned.model, GPU)


@pytest.mark.parametrize(("on_gpu", "expected"), [(False, ["tf32"]), (True, ["tf32", "ieee"] * 2)])
def test_a_caller_may_have_asked_for_tf32_and_a_gpu_still_verifies_without(on_gpu, expected, llama, out, monkeypatch):
    """Each of the two layers is calibrated, and then run on the held-out tokens."""
    run, seen = LoadedBlock.__call__, []
    monkeypatch.setattr(LoadedBlock, "__call__", lambda *given: seen.append(PRODUCTS.fp32_precision) or run(*given))
    monkeypatch.setattr(PRODUCTS, "fp32_precision", "tf32")
    with pretend_gpu() if on_gpu else nullcontext():
        convert(llama, out, format="fp8", calibration=QUICK, verify=True)
    assert [precision for precision, _ in groupby(seen)] == expected
    assert PRODUCTS.fp32_precision == "tf32"


def arithmetic():
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "fills memory": torch.utils.deterministic.fill_uninitialized_memory,
        "times kernels": torch.backends.cudnn.benchmark,
        "float32": PRODUCTS.fp32_precision,
        "bfloat16 sums": PRODUCTS.allow_bf16_reduced_precision_reduction,
        "float16 sums": PRODUCTS.allow_fp16_reduced_precision_reduction,
    }


def test_a_gpu_computes_repeatably_and_the_callers_settings_return_even_after_a_failure(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = arithmetic()
    with pretend_gpu(), suppress(InterruptedError), working_on(GPU, None):
        during = arithmetic()
        raise InterruptedError
    assert {name: value for name, value in during.items() if value} == {"deterministic": True, "float32": "ieee"}
    assert arithmetic() == before != during


def test_an_operation_without_a_deterministic_kernel_runs_in_silence():
    with pretend_gpu(), warnings.catch_warnings(action="error"), working_on(GPU, None):
        assert torch.zeros(2).put_(torch.tensor([1]), torch.ones(1)).tolist() == [0, 1]
