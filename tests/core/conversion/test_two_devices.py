"""The CUDA path's placement of tensors, checked without a GPU."""

import pytest
import torch

from support.checkpoints import convert, weight_bytes
from support.families import LLAMA, VOCABULARY, build_case, save_whole
from support.models import random_tokens, save_tokens, tiny_tokenizer
from support.pretend_gpu import GPU, PretendGpu
from weightsmith.conversion import engine

RANKS = {"target": "trtllm-ranks"}


def test_the_pretend_gpu_refuses_what_cuda_would():
    with PretendGpu():
        there = torch.ones(2, device=GPU)
        assert (there * torch.tensor(2.0))[torch.tensor([0])].device == GPU
        for mistake in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()], there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama3", {"format": "nvfp4", "lm_head": "nvfp4", "kv_cache": "fp8"}),
        ("llama3", {"format": "w4a8_awq", "runtime": "transformers"}),
        ("llama3", {"format": "mxfp8"}),
        ("llama3", {"format": "int8_wo", "gpu": "A100", "int8_embedding": True, **RANKS}),
        ("gpt2", {"format": "int8_sq", "smoothquant_form": "per_channel", "tp": 2, "kv_cache": "int8", **RANKS}),
        ("gemma2", {"format": "int4_awq", "target": "modelopt", "tp": 2}),
        ("gptj", {"format": "int4_wo", "tp": 2, **RANKS}),
        ("bloom", {"format": "int8_sq", "kv_cache": "fp8"}),
        ("qwen2-moe", {"format": "nvfp4"}),
        ("kosmos-2", {"format": "int8_sq", **RANKS}),
        ("llava", {"format": "int8_sq"}),
        ("phi3-small", {"format": "int8_sq", **RANKS}),
        ("chatglm", {"format": "int8_sq", **RANKS}),
        ("baichuan-v2_13b", {"format": "int8_sq", **RANKS}),
        ("general", {"format": "int8_sq"}),
    ],
)
def test_no_operation_mixes_devices_and_the_bytes_are_the_cpus(name, settings, tmp_path, monkeypatch):
    case = (
        save_whole(tmp_path / "model", "cohere", LLAMA) if name == "general" else build_case(name, tmp_path / "model")
    )
    tiny_tokenizer().save_pretrained(case.folder)
    settings = (
        settings | case.settings | {"calibration": save_tokens(tmp_path / "t.jsonl", random_tokens(4, 16, VOCABULARY))}
    )
    convert(case.folder, "cpu", **settings)

    monkeypatch.setattr(engine, "choose_device", lambda *_: GPU)
    monkeypatch.setattr(engine, "verification_samples", lambda *_: engine.Samples(case.tokens.tolist()))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "pretend")
    with PretendGpu() as device:
        report = convert(case.folder, "gpu", verify=True, **settings)
    assert (report.device, device.operations > 100, report.quality.kl < 0.5) == ("cuda:0", True, True)
    assert weight_bytes("gpu") == weight_bytes("cpu")
