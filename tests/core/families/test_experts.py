import pytest
import torch
from compressed_tensors.utils import is_match
from safetensors.torch import load_file, save_file

from benchmarks.peers import run_modelopt
from support.checkpoints import convert, distance, our_logits, read_json, weight_bytes
from support.families import TOKENS, VOCABULARY, build_case, load_whole
from support.models import random_tokens, save_tokens
from weightsmith import Progress


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return build_case("mixtral", tmp_path_factory.mktemp("mixtral"))


@pytest.fixture
def calibration(tmp_path):
    return save_tokens(tmp_path / "tokens.jsonl", random_tokens(24, 32, VOCABULARY))


@pytest.mark.parametrize(("tp", "ep"), [(2, 2), (4, 2), (4, 4)])
def test_a_rank_holds_its_block_of_experts_and_its_slice_of_each(tp, ep, mixtral, out):
    convert(mixtral.folder, out, format="full_prec", dtype="float32", target="trtllm-ranks", tp=tp, ep=ep)
    source, width = load_file(mixtral.folder / "model.safetensors"), 192 * ep // tp
    for rank in range(tp):
        expert, rows = f"model.layers.0.block_sparse_moe.experts.{rank % ep * 4 // ep}", slice(rank // ep * width, None)
        expected = torch.cat([source[f"{expert}.{name}.weight"][rows][:width] for name in ("w3", "w1")])
        assert torch.equal(
            load_file(out / f"rank{rank}.safetensors")["transformer.layers.0.mlp.fc.weight"][0], expected
        )
    assert read_json(out / "config.json")["mapping"]["moe_tp_size"] == tp // ep
    assert distance(our_logits(out, TOKENS)[1], mixtral.expected) < 2e-5


def test_names_shapes_and_shared_scales_are_those_of_modelopts_export(mixtral, calibration, tmp_path, out):
    with torch.no_grad():
        run_modelopt(load_whole(mixtral.folder), "nvfp4", 16, random_tokens(24, 32, VOCABULARY), tmp_path / "theirs")
    convert(
        mixtral.folder,
        out,
        format="nvfp4",
        method="modelopt",
        dtype="float32",
        target="modelopt",
        calibration=calibration,
    )
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (out, tmp_path / "theirs"))
    assert {name: (t.shape, t.dtype) for name, t in ours.items()} == {
        name: (t.shape, t.dtype) for name, t in theirs.items()
    }
    for linear in ("w1", "w2"):
        names = [f"model.layers.1.block_sparse_moe.experts.{expert}.{linear}" for expert in range(4)]
        for name in names:
            torch.testing.assert_close(ours[f"{name}.weight_scale_2"], theirs[f"{name}.weight_scale_2"])
            torch.testing.assert_close(
                ours[f"{name}.input_scale"], max(theirs[f"{other}.input_scale"] for other in names)
            )
    excluded = (
        read_json(folder / "hf_quant_config.json")["quantization"]["exclude_modules"]
        for folder in (out, tmp_path / "theirs")
    )
    assert set(next(excluded)) == set(next(excluded))


@pytest.mark.parametrize(
    "settings", [{"format": "fp8"}, {"format": "w4a8_awq"}, {"format": "w4a8_awq", "method": "modelopt"}]
)
def test_an_expert_that_no_token_chooses_is_calibrated_on_others_and_reported(
    settings, calibration, tmp_path, out, monkeypatch
):
    folder = build_case("mixtral", tmp_path / "model").folder
    tensors = load_file(folder / "model.safetensors", backend="pread")
    router = tensors["model.layers.0.block_sparse_moe.gate.weight"]
    # Every token is large in one channel, which counts heavily against expert 3.
    tensors["model.embed_tokens.weight"][:, 1] = 1
    router[3, 1] = -50
    save_file(tensors, folder / "model.safetensors")

    def stop_after_that_layer(event):
        if isinstance(event, Progress) and (event.stage, event.done) == ("convert", 2):
            raise KeyboardInterrupt

    settings = settings | {"target": "modelopt", "calibration": calibration}
    with pytest.raises(KeyboardInterrupt):
        convert(folder, out, on_event=stop_after_that_layer, **settings)
    report, whole = convert(folder, out, **settings), convert(folder, tmp_path / "whole", **settings)
    assert 3 in report.starved_experts["model.layers.0"]
    assert (report.starved_experts, weight_bytes(out)) == (whole.starved_experts, weight_bytes(tmp_path / "whole"))
    assert any("fewer than 64 tokens" in warning for warning in report.warnings)


@pytest.mark.parametrize("format", ["fp8", "int4_awq"])
def test_four_tokens_are_enough_for_finite_scales(format, mixtral, tmp_path, out):
    calibration = save_tokens(tmp_path / "few.jsonl", random_tokens(1, 4, VOCABULARY))
    report = convert(mixtral.folder, out, format=format, runtime="vllm", calibration=calibration)
    assert report.starved_experts == {f"model.layers.{index}": [0, 1, 2, 3] for index in (0, 1)}
    assert [sum(counts) for counts in report.expert_tokens.values()] == [4 * 2] * 2  # each token picks two experts
    assert distance(our_logits(out, TOKENS)[1], mixtral.expected) < 0.7


def test_in_a_recipe_of_version_1_excluding_one_expert_excludes_all_of_its_layer(mixtral, out):
    settings = {"version": 1, "format": "int8_wo", "runtime": "vllm"}
    report = convert(mixtral.folder, out, exclude=["layers.0.block_sparse_moe.experts.2.w2"], **settings)
    packed = [name for name in load_file(out / "model.safetensors") if "experts" in name and "packed" in name]
    assert (len(packed), {name.split(".")[2] for name in packed}) == (12, {"1"})
    ignored = read_json(out / "config.json")["quantization_config"]["ignore"]
    assert is_match("model.layers.0.block_sparse_moe.experts.0.gate_proj", torch.nn.Identity(), ignored)  # vLLM's name
    assert not is_match("model.layers.1.block_sparse_moe.experts.0.gate_proj", torch.nn.Identity(), ignored)
    assert any("Also left unquantized" in warning for warning in report.warnings)
