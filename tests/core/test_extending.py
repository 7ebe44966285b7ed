"""What it takes to add a format or a method, and what a spec and a reference to a weight can say."""

import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file

import weightsmith
from support.checkpoints import QUICK, convert, distance, our_logits, recipe_for, transformers_logits, weight_bytes
from support.models import random_tokens
from weightsmith.algorithms.rtn import RoundToNearest
from weightsmith.architecture import WeightRef
from weightsmith.compute.placement import ON_HOST
from weightsmith.formats.catalogue import FORMATS, Format
from weightsmith.formats.methods import METHODS, Method
from weightsmith.formats.quantize import dequantize, quantize_rtn
from weightsmith.formats.spec import PER_ROW, PER_TENSOR, QuantScheme, QuantSpec
from weightsmith.sources.opening import open_model
from weightsmith.sources.tensors import SourceWeights
from weightsmith.targets.compressed_tensors import STORAGE

NEW_FORMATS = {
    "asymmetric": (QuantSpec("int4", (1, 64), symmetric=False), STORAGE["int4_wo"]),
    "tiles": (QuantSpec("fp8", (128, 128)), STORAGE["fp8_dynamic"]),
}


@pytest.mark.parametrize("name", NEW_FORMATS)
def test_a_new_format_is_its_spec_and_a_row_for_the_target(name, llama, out, monkeypatch):
    spec, row = NEW_FORMATS[name]
    monkeypatch.setitem(FORMATS, name, Format(name, name, "", QuantScheme(spec)))
    assert "cannot hold" in str(weightsmith.plan(recipe_for(llama, format=name, target="compressed-tensors")).problems)
    monkeypatch.setitem(STORAGE, name, row)
    convert(llama, out, format=name, target="compressed-tensors", dtype="float32")
    source, written = our_logits(out, random_tokens())
    assert distance(written, transformers_logits(out, random_tokens())) < 1e-5
    assert 1e-3 < distance(written, source) < 0.4


def test_a_new_method_is_one_file_and_one_row(llama, tmp_path, monkeypatch):
    class RootScaling(RoundToNearest):
        def pre_quant_scale(self, job, smoother):
            return job.inputs.amax.rsqrt()

    file = ModuleType("weightsmith.algorithms.root")
    file.RootScaling = RootScaling
    monkeypatch.setitem(sys.modules, file.__name__, file)
    monkeypatch.setitem(METHODS, "root", Method("root", "", "root.RootScaling", lambda scheme: scheme.smoothed))
    settings = {"format": "int4_awq", "method": "root", "calibration": QUICK, "verify": True}
    report = convert(llama, tmp_path / "root", **settings)
    convert(llama, tmp_path / "plain", format="int4_wo")
    assert report.method == "root"
    assert weight_bytes(tmp_path / "root") != weight_bytes(tmp_path / "plain")
    assert weightsmith.compare(recipe_for(llama, **settings), ["int4_awq"])[0].quality.kl == report.quality.kl


def test_gram_is_another_spelling_of_gptq():
    assert weightsmith.Recipe.of({"model": "a/b", "version": 1, "method": "Gram"}).method == "gptq"


@pytest.mark.parametrize(
    ("block", "shape"), [(PER_TENSOR, (1, 1)), (PER_ROW, (576, 1)), ((1, 64), (576, 4)), ((128, 128), (5, 2))]
)
def test_the_shape_of_the_scales(block, shape):
    assert QuantSpec("fp8", block).scale_shape(576, 256) == shape


def test_zero_points_are_those_of_compressed_tensors():
    weight = torch.randn(16, 128, generator=torch.manual_seed(0)) + torch.linspace(-3, 3, 16)[:, None]
    scheme = QuantScheme(QuantSpec("int4", (1, 32), symmetric=False))
    theirs = QuantizationArgs(num_bits=4, symmetric=False, strategy="group", group_size=32)
    scale, zero_point = calculate_qparams(*weight.view(16, 4, 32).aminmax(dim=-1), theirs)
    ours = quantize_rtn(scheme, weight)
    assert torch.equal(ours["zero_point"], zero_point.float())
    torch.testing.assert_close(dequantize(scheme, ours), fake_quantize(weight, scale, zero_point, theirs))


def test_a_reference_picks_one_expert_out_of_a_transposed_stack_with_alternating_rows(own_llama):
    stack = torch.randn(3, 256, 1024)
    save_file(
        load_file(own_llama / "model.safetensors") | {"model.layers.0.stack": stack}, own_llama / "model.safetensors"
    )
    model = open_model(recipe_for(own_llama))
    block = model.architecture.layer_block(0)
    ref = WeightRef("stack", (3, 256, 1024), expert=2, rows=range(1, 1024, 2), transposed=True)
    found = SourceWeights(model).read(block, ON_HOST, [replace(block.module("up_proj"), stored_in=(ref,))])
    assert torch.equal(found["up_proj"]["weight"], stack[2, :, 1::2].T)
