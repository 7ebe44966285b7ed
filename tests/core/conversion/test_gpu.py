"""The CUDA path, on synthetic models."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import QUICK, convert, distance, our_logits, weight_bytes
from support.families import NAMES, VOCABULARY, build_case
from support.models import random_tokens, save_tiny, save_tokens
from weightsmith import hardware
from weightsmith.formats.catalogue import FORMATS

pytestmark = pytest.mark.gpu


TARGETS = {name: ["modelopt", "compressed-tensors", "trtllm-ranks"] for name in FORMATS}
TARGETS |= {name: ["compressed-tensors"] for name in ("mxfp8", "mxfp4", "nvfp4_wo", "fp8_block")}


@pytest.mark.parametrize(("format", "target"), [(name, target) for name in TARGETS for target in TARGETS[name]])
def test_the_gpu_gives_the_quality_of_the_cpu_and_the_same_bytes_twice(format, target, model, tmp_path):
    settings = {"format": format, "target": target, "kv_cache": "fp8", "calibration": QUICK, "verify": True}
    settings["tp"] = 1 if format == "fp8_block" else 2
    on_cpu = convert(model, "cpu", **settings)
    on_gpu, _ = (convert(model, name, device=None, **settings) for name in ("first", "second"))
    assert on_gpu.device.startswith("cuda")
    assert on_gpu.quality.kl == pytest.approx(on_cpu.quality.kl, rel=0.2)
    assert weight_bytes("first") == weight_bytes("second")


def test_fp8_scales_agree_between_devices(llama):
    for device in ("cpu", "cuda"):
        convert(llama, device, format="fp8", calibration=QUICK, device=device)
    on_cpu, on_gpu = (load_file(f"{device}/model.safetensors") for device in ("cpu", "cuda"))
    for name in (name for name in on_cpu if name.endswith("_scale")):
        torch.testing.assert_close(on_gpu[name], on_cpu[name], rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_every_family_calibrates_on_the_gpu_as_on_the_cpu(name, tmp_path):
    case = build_case(name, tmp_path / "model")
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(24, 32, VOCABULARY))
    settings = {"format": "int8_sq", "target": "compressed-tensors", "kv_cache": "fp8", "calibration": calibration}
    errors = []
    for device in ("cpu", "cuda"):
        convert(case.folder, device, device=device, **settings, **case.settings)
        errors.append(distance(*reversed(our_logits(device, case.tokens))))
    assert errors[1] < 1.5 * errors[0]


def test_gpu_memory_does_not_grow_with_depth(tmp_path):
    peaks = []
    for layers in (2, 20):
        source = save_tiny(
            tmp_path / f"model{layers}", hidden_size=1024, intermediate_size=4096, num_hidden_layers=layers
        )
        peaks.append(convert(source, f"out{layers}", calibration=QUICK, device="cuda", verify=True).peak_gpu_bytes)
    assert peaks[1] < 1.15 * peaks[0]


def test_the_driver_and_torch_name_the_same_cards():
    uuids = {f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())}
    assert uuids == {card.uuid for card in hardware.visible_gpus()}
