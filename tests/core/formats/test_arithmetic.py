import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import REFERENCE, digest, read_json
from support.models import procedural
from weightsmith.formats import packing
from weightsmith.formats.catalogue import FORMATS
from weightsmith.formats.quantize import dequantize, fake_quantize, nearest, quantize_rtn
from weightsmith.formats.spec import BITS, QuantScheme, QuantSpec


def test_fp8_rounding_is_torchs_cast_for_every_float16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float()
    values = values[values.isfinite()]
    assert torch.equal(nearest("fp8", values), values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_fp4_rounds_ties_to_even_codes_and_saturates():
    values = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01, -99.0])
    assert nearest("fp4", values).tolist() == [0, 0.5, 1, 1, 2, 2, 4, 4, 6, -6]


@pytest.mark.parametrize(
    "vector", read_json(REFERENCE / "weight-only-vectors.json"), ids=lambda v: f"{v['kind']}-{v['shape']}"
)
def test_weight_only_packing_is_tensorrt_llms(vector):
    weight = torch.from_numpy(procedural(vector["name"], vector["shape"])).half()
    rounded = quantize_rtn(QuantScheme(QuantSpec(vector["kind"], scale_type="float16", like_trtllm=True)), weight)
    assert digest(rounded["scale"].half()) == vector["scale"]
    for order, expected in vector["layouts"].items():
        packed = packing.pack_for_kernel(rounded["weight"], BITS[vector["kind"]], order)
        assert digest(packed) == expected
        assert torch.equal(packing.unpack_from_kernel(packed, BITS[vector["kind"]], order), rounded["weight"])


@given(st.sampled_from([4, 8]), st.integers(1, 5), st.integers(1, 40), st.integers(0, 99))
def test_words_are_the_compressed_tensors_librarys(bits, height, width, seed):
    reach = 2 ** (bits - 1)
    codes = torch.randint(-reach, reach, (height, width), generator=torch.Generator().manual_seed(seed))
    packed = packing.pack_words(codes.float(), bits)
    assert torch.equal(packed, pack_to_int32(codes.to(torch.int8), bits))
    assert torch.equal(packing.unpack_words(packed, bits, width), codes.float())


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 99))
def test_unpacking_undoes_nibble_packing(height, width, seed):
    values = 5 * torch.randn(2 * height, 2 * width, generator=torch.Generator().manual_seed(seed))
    floats, integers = nearest("fp4", values), nearest("int4", values)
    assert torch.equal(packing.unpack_fp4(packing.pack_fp4(floats)), floats)
    assert torch.equal(packing.unpack_row_pairs(packing.pack_row_pairs(integers)), integers)


@pytest.mark.parametrize("format", [format for format in FORMATS.values() if format.scheme], ids=lambda f: f.name)
def test_zero_weights_stay_zero_with_usable_scales(format):
    scheme = format.with_group(32)
    rounded = quantize_rtn(scheme, torch.zeros(4, 128))
    assert (rounded["scale"] > 0).all()
    assert (dequantize(scheme, rounded) == 0).all()


def test_an_nvfp4_block_far_beyond_the_calibrated_range_saturates():
    rounded = fake_quantize(FORMATS["nvfp4"].scheme.inputs, torch.full((1, 16), 1e6), torch.tensor(1 / (6 * 448)))
    torch.testing.assert_close(rounded, torch.ones(1, 16))
