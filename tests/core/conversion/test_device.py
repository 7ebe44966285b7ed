from types import SimpleNamespace

import pynvml
import pytest
import torch

from weightsmith import Refused, hardware
from weightsmith.conversion.device import choose_device


@pytest.fixture
def driver(monkeypatch):
    """NVML with three cards, of which the last is the freest."""
    used = [70, 30, 10]
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(used),
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetMemoryInfo": lambda index: SimpleNamespace(used=used[index], total=80),
        "nvmlDeviceGetName": lambda index: "NVIDIA H100",
        "nvmlDeviceGetUUID": lambda index: f"GPU-card{index}",
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_the_freest_card_is_matched_by_uuid_and_not_by_position(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=["card0", "card2"][i]))
    monkeypatch.setattr("weightsmith.conversion.device._why_unusable", lambda device: None)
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
    assert [(card.name, card.free) for card in hardware.visible_gpus()] == [("GPU 2 H100", 70), ("GPU 0 H100", 10)]
