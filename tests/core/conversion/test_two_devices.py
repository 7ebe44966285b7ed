"""The CUDA path's placement of tensors, checked without a GPU."""

from itertools import product
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import weightsmith
from support.checkpoints import QUICK, convert, plan, recipe_for, weight_bytes
from support.families import LLAMA, VOCABULARY, build_case, save_whole
from support.models import random_tokens, save_tiny, save_tokens, tiny_tokenizer
from support.pretend_gpu import GPU, PretendGpu, pretend_gpu
from weightsmith import Refused
from weightsmith.algorithms import gptq_solver
from weightsmith.conversion.resume import ResumeWriter
from weightsmith.data.samples import Samples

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

    monkeypatch.setattr("weightsmith.conversion.convert.verification_samples", lambda *_: Samples(case.tokens.tolist()))
    monkeypatch.setitem(gptq_solver._COLUMNS_AT_A_TIME, "cuda", gptq_solver._COLUMNS_AT_A_TIME["cpu"])
    with pretend_gpu() as device:
        report = convert(case.folder, "gpu", verify=True, **settings)
    assert (report.device, device.operations > 100, report.quality.kl < 0.5) == ("cuda:0", True, True)
    assert weight_bytes("gpu") == weight_bytes("cpu")


@pytest.mark.parametrize("method", ["gptq", "fisher"])
def test_the_host_waits_for_the_gpu_no_more_often_with_more_samples_or_wider_layers(method, tmp_path):
    def waits_in_a_layer(samples, inner):
        model, so_far = (
            save_tiny(tmp_path / f"model{inner}", hidden_size=64, intermediate_size=inner, num_hidden_layers=3),
            {},
        )
        settings = {"format": "w4a8_awq", "target": "modelopt", "group_size": 32, "kv_cache": "fp8", "method": method}
        with pretend_gpu() as device:
            settings["on_event"] = lambda event: so_far.update({getattr(event, "detail", ""): device.waits})
            convert(model, str(inner), calibration={"samples": samples, "batch_size": 1}, **settings)
        return so_far["layer 3 of 3"] - so_far["layer 2 of 3"]

    assert waits_in_a_layer(2, 64) == waits_in_a_layer(8, 192) == 2


@pytest.mark.parametrize("method", ["gptq", "fisher"])
def test_hidden_states_and_experts_cross_the_bus_only_where_the_card_is_full(method, tmp_path):
    model, moved, files = build_case("mixtral", tmp_path / "model").folder, {}, []
    for free, samples in product((2**36, 2**29), (4, 12)):
        calibration = save_tokens(tmp_path / "t.jsonl", random_tokens(samples, 32, VOCABULARY)) | {"batch_size": 2}
        # Saving for a resume, and the backward pass, write the states to disk in any case.
        with pretend_gpu(free=free) as device, mock.patch.object(ResumeWriter, "reached"):
            so_far = {}

            def note(event, so_far=so_far, device=device):
                if getattr(event, "stage", "") == "convert":
                    so_far[event.done] = device.bytes_moved

            convert(
                model, f"{free}-{samples}", format="int4_awq", method=method, calibration=calibration, on_event=note
            )
        moved[free, samples] = so_far[3] - so_far[2]
        files.append(weight_bytes(f"{free}-{samples}"))
    states = 8 * 32 * plan(model).model.architecture.hidden * 4  # of the eight further samples
    assert moved[2**36, 12] - moved[2**36, 4] < 0.2 * states < 2 * states < moved[2**29, 12] - moved[2**29, 4]
    assert files[:2] == files[2:]


def test_a_card_with_bfloat16_calibrates_in_it_and_loses_next_to_nothing(tmp_path):
    model = save_tiny(tmp_path / "model", dtype=torch.bfloat16)
    convert(model, "cpu", calibration=QUICK, dtype="float32")
    with pretend_gpu(capability=(9, 0)):
        convert(model, "gpu", calibration=QUICK)
    exact, quick = (load_file(f"{name}/model.safetensors") for name in ("cpu", "gpu"))
    ratios = torch.stack([quick[name] / exact[name] for name in exact if name.endswith("input_scale")])
    assert 0 < (ratios - 1).abs().max() < 0.03


def test_a_card_too_full_for_one_layer_is_refused_with_both_figures(llama, out):
    with pretend_gpu(free=2**19), pytest.raises(Refused, match=r"needs about \d+ MiB, and cuda:0 has 512 KiB free"):
        convert(llama, out, calibration=QUICK)


def test_a_budget_caps_torchs_allocator_and_is_lifted_afterwards(llama, out):
    with pretend_gpu():
        assert convert(llama, out, calibration=QUICK, max_memory="16GiB", verify=True).continuation.converted
        shares = [call.args[0] for call in torch.cuda.set_per_process_memory_fraction.call_args_list]
    assert shares == [pytest.approx(0.24, abs=0.005), 1]


def test_comparing_and_searching_mix_no_devices(llama, out):
    recipe = recipe_for(llama, lm_head="fp8", runtime="vllm", calibration={"samples": 2, "length": 16})
    with pretend_gpu():
        rows = weightsmith.compare(recipe, ["fp8", "int8_wo"])
        report = weightsmith.convert(recipe.changed(format="auto", max_size="1.2MB"), out)
    assert (0 < rows[1].quality.kl < rows[0].quality.kl, len(set(report.layer_formats.values())) > 1) == (True, True)
