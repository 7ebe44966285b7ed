import shutil
from fnmatch import fnmatch

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import GENERAL_TARGETS, convert, distance, our_logits, plan, read_json
from support.families import IN_TRANSFORMERS, NAMES, VOCABULARY, build_case, load_whole, whole_logits
from support.models import random_tokens, save_tokens
from support.tensors import edited
from weightsmith.algorithms.rtn import RoundToNearest
from weightsmith.conversion.writer import CheckpointWriter
from weightsmith.models.declared import FAMILIES


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    return {name: build_case(name, tmp_path_factory.mktemp(name)) for name in NAMES}


@pytest.fixture(scope="session")
def calibration(tmp_path_factory):
    return save_tokens(tmp_path_factory.mktemp("text") / "tokens.jsonl", random_tokens(24, 32, VOCABULARY))


def widest(case, **settings):
    """The settings with as much TP and PP as the plan allows, or None where it allows no layout at all."""
    trials = (case.settings | settings | {"tp": tp, "pp": pp} for tp, pp in ((2, 2), (2, 1), (1, 2), (1, 1)))
    return next((trial for trial in trials if plan(case.folder, **trial).ok), None)


def error(case, logits, source):
    expected = source if case.expected is None else case.expected
    return distance(logits[:, -expected.shape[1] :], expected)


@pytest.mark.parametrize("name", NAMES)
def test_every_target_gives_the_logits_and_a_calibrated_format_stays_near(name, cases, calibration, tmp_path):
    case = cases[name]
    trials = [(target, {"format": "full_prec", "dtype": "float32"}, case.tolerance) for target in GENERAL_TARGETS]
    trials += [
        ("compressed-tensors", {"format": "int8_sq", "calibration": calibration}, 0.12),  # folds wherever it can
        ("modelopt", {"format": "int4_awq", "calibration": calibration, "kv_cache": "fp8"}, 0.5),
        ("trtllm-ranks", {"format": "fp8", "calibration": calibration, "kv_cache": "int8"}, 0.25),
    ]
    for number, (target, choices, limit) in enumerate(trials):
        settings, out = widest(case, target=target, **choices), tmp_path / str(number)
        if settings is None:
            assert (name, target) in {("qwen2.5-vl", "trtllm-ranks"), ("qwen3-moe-mixed", "trtllm-ranks")}
            continue
        report = convert(case.folder, out, **settings)
        source, written = our_logits(out, case.tokens)
        assert error(case, source, source) < case.tolerance
        assert error(case, written, source) < limit, (target, choices)
        assert report.files == {file: (out / file).stat().st_size for file in report.files}
        has_odd_width = name == "jais" and target != "trtllm-ranks" and choices["format"] != "int4_awq"  # unpadded
        assert settings["tp"] == (1 if has_odd_width or (name, target) == ("kosmos-2", "trtllm-ranks") else 2)
        if name in IN_TRANSFORMERS and number == 1:
            assert error(case, whole_logits(load_whole(out)), source) < case.tolerance


@pytest.mark.parametrize("name", NAMES)
def test_smoothing_alone_leaves_the_logits_unchanged(name, cases, calibration, tmp_path, monkeypatch):
    """LC#2102. The rescaled floats are put into a copy of the source's own files."""
    case, smoothed = cases[name], {}
    settings = case.settings | {"dtype": "float32", "target": "compressed-tensors"}
    model, copy = plan(case.folder, **settings).model, shutil.copytree(case.folder, tmp_path / "copy")

    def keep_floats(writer, layout, tensors):
        for module in layout.block.modules if layout.block.kind == "layer" else ():
            for content, stored in zip(("weight", "bias"), layout.block.stored_shapes(module), strict=False):
                value = tensors[module.key][content]
                smoothed[model.source_name(stored)] = value.t().contiguous() if module.transposed else value

    with monkeypatch.context() as patch:
        patch.setattr(RoundToNearest, "store", lambda *arguments: None)
        patch.setattr(CheckpointWriter, "write", keep_floats)
        convert(
            case.folder, tmp_path / "unused", format="int8_sq", calibration=calibration | {"samples": 2}, **settings
        )
    with edited(copy / "llm" if name == "vila" else copy) as tensors:
        assert sum(distance(value, tensors[stored]) > 0.02 for stored, value in smoothed.items()) >= 4
        tensors |= smoothed

    def logits(folder):
        if name in IN_TRANSFORMERS:
            return whole_logits(load_whole(folder))
        convert(folder, tmp_path / "out", format="full_prec", overwrite=True, **settings)
        return our_logits(tmp_path / "out", case.tokens)[1]

    assert distance(logits(copy), case.expected if name in IN_TRANSFORMERS else logits(case.folder)) < 2e-5


def test_every_declared_family_is_among_the_cases(cases):
    covered = {plan(case.folder, **case.settings).model.family.title for case in cases.values()}
    assert {family.title for family in FAMILIES} - covered == {"Baichuan 1 13B", "Baichuan 2 7B"}  # mixes of the others


@pytest.mark.parametrize("name", [name for name in IN_TRANSFORMERS if name != "gpt2"])
def test_transformers_computes_what_verification_does_from_quantized_files(name, cases, out):
    case = cases[name]
    settings = {"format": "int4_wo", "group_size": 32, "dtype": "float32"}
    convert(case.folder, out, target="compressed-tensors", **settings)
    if plan(case.folder, runtime="transformers", **settings).ok:
        assert distance(whole_logits(load_whole(out)), our_logits(out, case.tokens)[1]) < 1e-4
    else:
        with pytest.raises(AttributeError, match="weight"):
            load_whole(out)


@pytest.mark.parametrize("name", ["qwen1", "xverse", "baichuan-v1_7b", "refined-web", "santacoder", "chatglm2", "glm4"])
def test_transformers_loads_a_remote_code_model_written_as_native(name, cases, calibration, tmp_path):
    case = cases[name]
    assert "--native, which writes it as" in str(plan(case.folder, runtime="transformers", **case.settings).problems)
    for format, limit in (("full_prec", case.tolerance), ("int8_sq", 0.12)):
        settings = {"format": format, "dtype": "float32", "calibration": calibration} | case.settings
        convert(case.folder, tmp_path / format, runtime="transformers", native=True, **settings)
        assert error(case, whole_logits(load_whole(tmp_path / format), case.tokens), None) < limit
        assert error(case, our_logits(tmp_path / format, case.tokens)[1], None) < limit


@pytest.mark.parametrize("name", ["llava", "gemma3-vision", "qwen2.5-vl", "fuyu", "kosmos-2"])
def test_the_vision_parts_and_processor_files_pass_through_unchanged(name, cases, calibration, tmp_path):
    folder = cases[name].folder
    (folder / "preprocessor_config.json").write_text("{}")
    report = convert(folder, tmp_path / "out", format="fp8", target="modelopt", calibration=calibration)
    source, written = (load_file(path / "model.safetensors") for path in (folder, tmp_path / "out"))
    vision = [name for name in source if "vis" in name or "proj" in name.split(".")[0]]
    assert vision
    assert all(torch.equal(written[name], source[name]) and written[name].dtype == torch.float32 for name in vision)
    excluded = read_json(tmp_path / "out/hf_quant_config.json")["quantization"]["exclude_modules"]
    matrices = [name.removesuffix(".weight") for name, t in written.items() if name.endswith(".weight") and t.ndim == 2]
    for path in matrices:
        assert any(fnmatch(path, pattern) for pattern in excluded) == (f"{path}.weight_scale" not in written), path
    assert "preprocessor_config.json" in report.files
    assert report.parameters == load_whole(folder).num_parameters()
    if ranks := widest(cases[name], format="full_prec", target="trtllm-ranks"):
        assert convert(folder, tmp_path / "ranks", **ranks).dropped.keys() == set(vision)


def test_vila_keeps_its_folders(cases, out):
    convert(cases["vila"].folder, out, format="int8_wo", runtime="trtllm")
    assert {
        "config.json",
        "hf_quant_config.json",
        "llm/hf_quant_config.json",
        "llm/model.safetensors",
        "vision_tower/model.safetensors",
    } <= {str(path.relative_to(out)) for path in out.rglob("*")}


@pytest.mark.parametrize("name", ["phi3", "qwen1", "qwen2-moe", "llava", "chatglm3", "phi3-small"])
def test_padding_a_joined_or_nested_mlp_changes_nothing(name, cases, tmp_path):
    case, logits = cases[name], []
    for tp in (1, 2):
        settings = (
            {"target": "trtllm-ranks", "format": "int8_wo", "weight_order": "portable"}
            if name == "phi3-small"
            else {"target": "compressed-tensors", "format": "int4_wo", "group_size": 64}
        )
        report = convert(case.folder, tmp_path / str(tp), tp=tp, **settings, **case.settings)
        logits.append(our_logits(tmp_path / str(tp), case.tokens)[1])
    assert any("padded with zeros" in warning for warning in report.warnings)
    assert distance(*logits) < (0.02 if name == "phi3-small" else 1e-5)
    assert name not in IN_TRANSFORMERS or distance(whole_logits(load_whole(tmp_path / "2")), logits[0]) < 2e-3
