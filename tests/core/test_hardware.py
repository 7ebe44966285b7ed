"""What the plan learns of this machine: MIG slices, the order of unlike GPUs, and the limits of control groups."""

import ctypes
import runpy
import subprocess
from types import SimpleNamespace
from uuid import UUID

import pynvml
import pytest

from support.checkpoints import plan
from support.simulated import GIB, install_gpus
from weightsmith import hardware
from weightsmith.hardware import cuda_order, driver, memory
from weightsmith.planning.estimates.machine import check_machine, served_here
from weightsmith.sources.hub.access import HubAccess


def answer(monkeypatch, function, answers):
    """Makes an NVML function look its last argument up. What is not there, this process has no permission for."""

    def look_up(*arguments):
        if arguments[-1] not in answers:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return answers[arguments[-1]]

    monkeypatch.setattr(pynvml, function, look_up)


def describe(monkeypatch, devices):
    """`devices` has each handle's name, UUID and GiB."""
    answer(monkeypatch, "nvmlDeviceGetName", {handle: name for handle, (name, _, _) in devices.items()})
    answer(monkeypatch, "nvmlDeviceGetUUID", {handle: uuid for handle, (_, uuid, _) in devices.items()})
    sizes = {handle: SimpleNamespace(used=0, total=gib * GIB) for handle, (_, _, gib) in devices.items()}
    answer(monkeypatch, "nvmlDeviceGetMemoryInfo", sizes)


def cuda_shows(monkeypatch, uuids):
    monkeypatch.setattr(driver, "cuda_uuids", lambda *variables: uuids)


def gpu_check(model, device):
    return check_machine(plan(model, device=device), HubAccess()).checks[0]


@pytest.fixture
def slices(monkeypatch):
    """A container with two slices of a card, which may not ask for the card's own memory."""
    install_gpus(monkeypatch, 1)
    answer(monkeypatch, "nvmlDeviceGetMigMode", {0: [pynvml.NVML_DEVICE_MIG_ENABLE] * 2})
    answer(monkeypatch, "nvmlDeviceGetMaxMigDeviceCount", {0: 7})
    answer(monkeypatch, "nvmlDeviceGetMigDeviceHandleByIndex", {1: "small", 4: "large"})
    small, large = ("NVIDIA H100 MIG 1g.10gb", "MIG-aa", 10), ("NVIDIA H100 MIG 3g.40gb", "MIG-bb", 40)
    describe(monkeypatch, {"small": small, "large": large})


def test_a_mig_container_plans_for_the_slice_that_cuda_shows(slices, llama, monkeypatch):
    cuda_shows(monkeypatch, ("aa",))
    assert [(found.total // GIB, found.capability) for found in hardware.gpus()] == [(10, 90), (40, 90)]
    assert (gpu_check(llama, None).name, gpu_check(llama, None).available) == ("GPU", 10 * GIB)
    card = hardware.card_named(served_here(None)[0])
    assert (card.gib, card.capability) == (10, 90)


def test_a_mig_slice_can_be_named_in_the_environment(slices, monkeypatch):
    cuda_shows(monkeypatch, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-bb")
    assert [found.name for found in hardware.visible_gpus()] == ["GPU 0 H100 MIG 3g.40gb"]


def test_a_card_that_does_not_answer_hides_no_other(monkeypatch):
    install_gpus(monkeypatch, 2)
    describe(monkeypatch, {1: ("NVIDIA L4", "GPU-l4", 24)})
    assert [found.name for found in hardware.gpus()] == ["GPU 1 L4"]


@pytest.mark.parametrize(("shown", "first"), [(("fast", "slow"), "GPU 1 H100"), (None, "GPU 0 T4")])
def test_unlike_cards_are_numbered_as_cuda_numbers_them_if_it_starts(shown, first, llama, monkeypatch):
    install_gpus(monkeypatch, 2)
    describe(monkeypatch, {0: ("NVIDIA T4", "GPU-slow", 16), 1: ("NVIDIA H100", "GPU-fast", 80)})
    cuda_shows(monkeypatch, shown)
    assert gpu_check(llama, "cuda:0").remark == f"on {first}"


def test_like_cards_are_listed_without_starting_cuda(monkeypatch):
    install_gpus(monkeypatch, 4)
    monkeypatch.delattr(driver, "cuda_uuids")
    assert len(hardware.visible_gpus()) == 4


def test_the_script_gives_each_devices_uuid_in_cudas_order(monkeypatch, capsys):
    uuids = [UUID(int=7), UUID(int=2**127)]  # with zero bytes, which end a C string
    library = SimpleNamespace(
        cuInit=lambda flags: 0,
        cuDeviceGetCount=lambda count: setattr(count._obj, "value", 2),
        cuDeviceGet=lambda device, index: setattr(device._obj, "value", 1 - index),
        cuDeviceGetUuid_v2=lambda uuid, device: setattr(uuid, "raw", uuids[device.value].bytes),
    )

    def run_here(command, **settings):
        runpy.run_path(command[-1], run_name="__main__")
        return SimpleNamespace(stdout=capsys.readouterr().out)

    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(subprocess, "run", run_here)
    assert cuda_order.cuda_uuids.__wrapped__(None, None) == (str(uuids[1]), str(uuids[0]))


def test_cuda_that_does_not_start_gives_no_order(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cuda_order.cuda_uuids.__wrapped__("", None) is None


V1_COUNTS, V1_UNLIMITED = "rss 1\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 20\n", "9223372036854771712"


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        pytest.param("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000"}, id="v1 container"),
        pytest.param(
            "4:cpu,memory:/slurm/job/step\n0::/",
            {
                "memory/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/slurm/job/memory.limit_in_bytes": "1000",
                "memory/slurm/job/step/memory.limit_in_bytes": "5000",
            },
            id="v1 job",
        ),
        pytest.param("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}, id="v2 job"),
    ],
)
def test_the_tightest_control_group_is_the_ram_and_its_page_cache_is_free(own, limits, tmp_path, monkeypatch):
    (tmp_path / "own").write_text(f"{own}\n")
    for name, limit in limits.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
        counts = "anon 300\nfile 600\nshmem 20\n" if path.name == "memory.max" else V1_COUNTS
        path.with_name("memory.stat").write_text(counts)
    monkeypatch.setattr(memory, "_CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(memory, "_OWN_GROUPS", tmp_path / "own")
    assert hardware.host_memory() == hardware.Memory("RAM", 320, 1000)
