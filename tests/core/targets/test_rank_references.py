"""Rank files against what TensorRT-LLM's converters and ModelOpt's exporter wrote."""

import pytest

from support.checkpoints import REFERENCE, convert, described, our_logits, read_json
from support.models import random_tokens, save_procedural, save_tokens

ALGORITHMS = {
    None: {"format": "full_prec"},
    "FP8": {"format": "fp8"},
    "FP8_PER_CHANNEL_PER_TOKEN": {"format": "fp8_dynamic"},
    "NVFP4": {"format": "nvfp4", "method": "modelopt"},
    "W8A16": {"format": "int8_wo"},
    "W4A16": {"format": "int4_wo"},
    "W4A16_AWQ": {"format": "int4_awq"},
    "W4A8_AWQ": {"format": "w4a8_awq"},
    "W8A8_SQ_PER_CHANNEL": {"format": "int8_sq"},
    "W8A8_SQ_PER_TENSOR_PLUGIN": {"format": "int8_sq", "smoothquant_form": "per_tensor"},
    "W8A8_SQ_PER_CHANNEL_PER_TENSOR_PLUGIN": {"format": "int8_sq", "smoothquant_form": "per_channel"},
    "W8A8_SQ_PER_TENSOR_PER_TOKEN_PLUGIN": {"format": "int8_sq", "smoothquant_form": "per_tensor_per_token"},
    "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN": {"format": "int8_sq", "smoothquant_form": "per_channel_per_token"},
}


def cases(folder, key):
    for path in sorted((REFERENCE / folder).glob("*.json")):
        content = read_json(path)
        marks = [pytest.mark.hub] if "hub" in content.get("source", ()) else []
        for number, case in enumerate(content[key]):
            yield pytest.param(path.stem, content, case, id=f"{path.stem}-{number}", marks=marks)


@pytest.mark.parametrize(("name", "content", "layout"), cases("ranks", "layouts"))
def test_unquantized_ranks_match_byte_for_byte(name, content, layout, tmp_path, out):
    source = content["source"]
    model = source.get("hub") or save_procedural(tmp_path / "model", source)
    convert(model, out, revision=source.get("revision"), format="full_prec", target="trtllm-ranks", **layout["options"])

    assert [described(out / f"rank{rank}.safetensors") for rank in range(len(layout["ranks"]))] == layout["ranks"]
    config, expected = read_json(out / "config.json"), dict(layout["config"])
    if config["position_embedding_type"] == "learned_absolute":
        expected = {key: value for key, value in expected.items() if key not in ("rotary_base", "rotary_scaling")}
    if scaling := expected.get("rotary_scaling"):
        expected["rotary_scaling"] = scaling | dict.fromkeys(
            ("type", "rope_type"), scaling.get("rope_type") or scaling["type"]
        )
    assert {key: config.get(key) for key in expected} == expected


@pytest.mark.parametrize(("name", "content", "case"), cases("ranks-quantized", "cases"))
def test_quantized_ranks_match(name, content, case, tmp_path, out):
    source, quantization = content["sources"][case["model"]], case["quantization"]
    settings = ALGORITHMS[quantization["quant_algo"]] | {
        "tp": case["tp"],
        "ep": case.get("ep", 1),
        "parallel_embedding": case["parallel_embedding"],
        "kv_cache": quantization["kv_cache_quant_algo"],
        "int8_embedding": name == "int8-embedding",
        "calibration": save_tokens(tmp_path / "tokens.jsonl", random_tokens(16, 64, source["config"]["vocab_size"])),
    }
    settings |= {80: {"gpu": "A100"}, 90: {"weight_order": "plain"}, None: {}}[case["sm"]]
    if name == "lm-head":
        settings["lm_head"] = settings["format"]
    convert(save_procedural(tmp_path / "model", source), out, target="trtllm-ranks", **settings)

    for rank, expected in enumerate(case["ranks"]):
        written = described(out / f"rank{rank}.safetensors")
        assert written.keys() == expected.keys()
        for tensor, (dtype, shape, digest) in expected.items():
            # Upstream's GPT-2 converter writes single scales as scalars, which the loader takes for any one value.
            single = not shape and set(written[tensor][1]) <= {1} and case["model"] == "gpt2"
            assert written[tensor] == [dtype, written[tensor][1] if single else shape, digest or written[tensor][2]], (
                tensor
            )

    config = read_json(out / "config.json")
    assert config["intermediate_size"] == case["intermediate_size"]
    assert all(quantization[key] == value for key, value in config["quantization"].items() if key != "exclude_modules")
    expected_logits, logits = our_logits(out, random_tokens(2, 32, source["config"]["vocab_size"], seed=1))
    # The slightest change can send a token to another expert, which then moves all the tokens after it.
    errors = (logits - expected_logits).norm(dim=-1) / expected_logits.norm(dim=-1)
    assert 0 < errors.quantile(0.25 if name.startswith("moe") else 0.5) < 1.25 * case["logit_error"]
