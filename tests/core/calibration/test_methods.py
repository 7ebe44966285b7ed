from itertools import product

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import QUICK, convert, distance, our_logits, transformers_logits
from support.models import random_tokens, save_tokens
from weightsmith import Failed
from weightsmith.algorithms import fisher, rtn
from weightsmith.algorithms.gptq_solver import gptq_solve, ldl_factor
from weightsmith.algorithms.observers import InputObserver
from weightsmith.conversion import writer
from weightsmith.formats.quantize import nearest
from weightsmith.formats.spec import QuantScheme, QuantSpec


def correlated_inputs(tokens=400, width=300):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(tokens, width, generator=generator) @ torch.randn(width, width, generator=generator) / 10


def test_the_hessian_is_that_of_all_batches_together():
    inputs = correlated_inputs()
    observer = InputObserver(300, torch.device("cpu"), 500, with_hessian=True)
    for batch in inputs.view(4, 100, 300).split(3):
        observer.add(batch)
    for order in (torch.randperm(300), torch.arange(300)):
        torch.testing.assert_close(observer.hessian(order), inputs[:, order].T @ inputs[:, order] / 400)
    torch.testing.assert_close(observer.hessian_diag, inputs.square().mean(0))
    assert torch.equal(observer.amax, inputs.abs().amax(0))


@pytest.mark.parametrize("tokens", [100, 400, 3000])
def test_the_sample_is_evenly_spread_whether_fewer_or_more_tokens_come_than_expected(tokens):
    inputs = correlated_inputs(tokens)
    observer = InputObserver(300, torch.device("cpu"), 400, with_hessian=False)
    for batch in inputs.split(70):
        observer.add(batch)
    assert torch.equal(observer.sample, inputs[::3])


def test_bfloat16_products_stay_close_however_many_batches_are_added():
    inputs = correlated_inputs(tokens=4000)
    observer = InputObserver(300, torch.device("cpu"), 4000, with_hessian=True, dtype=torch.bfloat16)
    for batch in inputs.split(10):
        observer.add(batch)
    exact = inputs.T @ inputs / 4000
    gap = (observer.hessian(torch.arange(300)) - exact).abs().max() / exact.diagonal().mean()
    assert 1e-5 < gap < 1e-3


def test_the_solver_gives_the_papers_update_by_the_inverse_hessian():
    """Frantar et al. 2022, equations 2 and 3, with no blocks and no Cholesky factor."""
    inputs, weight = correlated_inputs(width=96).double(), torch.randn(8, 96, generator=torch.manual_seed(1)).double()
    hessian, steps = inputs.T @ inputs / 400 + 0.1 * torch.eye(96), torch.rand(8, 3).double() + 0.3
    order = hessian.diagonal().argsort(descending=True)

    remaining, inverse, expected = weight.clone(), hessian.inverse(), torch.zeros_like(weight)
    for column in order.tolist():
        step = steps[:, column // 32]
        expected[:, column] = nearest("int4", remaining[:, column] / step)
        error = remaining[:, column] - expected[:, column] * step
        remaining -= torch.outer(error, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]

    order = order.flip(0)
    found = gptq_solve(
        QuantScheme(QuantSpec("int4")), weight, steps, None, order, ldl_factor(hessian[order][:, order])[0]
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("format", "method"), [*product(["int4_awq", "int8_sq"], ["gptq", "modelopt"]), ("int4_awq", "fisher")]
)
def test_smoothing_alone_leaves_the_logits_unchanged(format, method, model, tmp_path, out, monkeypatch):
    """The rescaled floats are put into the source's own files, and transformers computes them."""
    source = {name: tensor.float() for name, tensor in load_file(model / "model.safetensors").items()}
    smoothed = dict(source)

    def keep_floats(self, layout, tensors):
        for module in (module for module in layout.block.modules if module.role in tensors):
            for content, value in tensors[module.role].items():
                turned = value.T if module.transposed and content == "weight" else value
                smoothed[f"{layout.block.path(module)}.{content}"] = turned.float().contiguous()

    monkeypatch.setattr(rtn.RoundToNearest, "store", lambda *arguments: None)
    monkeypatch.setattr(fisher.Fisher, "_install", lambda *arguments: None)
    monkeypatch.setattr(writer.CheckpointWriter, "write", keep_floats)
    convert(model, out, format=format, method=method, target="compressed-tensors", calibration=QUICK)
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    save_file(smoothed, tmp_path / "model.safetensors")

    assert sum(distance(smoothed[name], source[name]) > 0.02 for name in source) >= 4
    assert distance(transformers_logits(tmp_path, random_tokens()), transformers_logits(model, random_tokens())) < 1e-5


@pytest.mark.parametrize("format", ["int4_awq", "w4a8_awq", "nvfp4", "int8_sq"])
def test_gptq_loses_less_than_modelopt_on_unseen_tokens(format, llama, tmp_path):
    calibration, unseen = save_tokens(tmp_path / "tokens.jsonl", random_tokens(32)), random_tokens(8, seed=1)
    errors = {}
    for method in ("gptq", "modelopt"):
        convert(llama, tmp_path / method, format=format, method=method, target="modelopt", calibration=calibration)
        errors[method] = distance(*reversed(our_logits(tmp_path / method, unseen)))
    assert errors["gptq"] < 0.95 * errors["modelopt"]


def test_a_given_alpha_is_used(llama, tmp_path):
    spreads = []
    for alpha in (0.1, 0.9):
        convert(llama, tmp_path / str(alpha), format="int8_sq", alpha=alpha, target="modelopt", calibration=QUICK)
        tensors = load_file(tmp_path / str(alpha) / "model.safetensors")
        pre_quant_scale = tensors["model.layers.0.self_attn.q_proj.pre_quant_scale"].float()
        spreads.append(pre_quant_scale[::50].mean() / pre_quant_scale.median())  # the tiny model's loud channels
    assert spreads[1] < 0.7 * spreads[0]


def test_a_hessian_that_overflows_fails_the_job_instead_of_giving_noise(own_llama, out):
    tensors = {name: t.float() for name, t in load_file(own_llama / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"] *= 1e22
    save_file(tensors, own_llama / "model.safetensors")
    with pytest.raises(Failed, match="layer 2 of 2 are too large"):
        convert(own_llama, out, format="int4_awq", dtype="bfloat16", runtime="vllm", calibration=QUICK)
