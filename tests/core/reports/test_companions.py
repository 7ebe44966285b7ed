"""Public reports about what comes with a model, or is taken for one."""

import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

import weightsmith
from support.checkpoints import QUICK, convert, distance, plan, read_json, recipe_for, weight_bytes
from support.families import build_case, load_whole, whole_logits
from support.models import edit_config, save_config, tiny_tokenizer
from support.tensors import edited
from weightsmith import HubAccess, Refused, load_recipe

BASE = '{"base_model_name_or_path": "owner/base"}'
GGUF = "GGUF.*Give the original"


def same_bytes(names, *folders):
    return all(len({(folder / name).read_bytes() for folder in folders}) == 1 for name in names)


@pytest.mark.parametrize("special", [{}, {"eos_token": None, "bos_token": None}], ids=["no pad", "no eos either"])
def test_a_tokenizer_needs_no_padding_token_and_is_shipped_as_it_is(special, own_llama, out):
    """TRT#1953"""
    tiny_tokenizer(**special).save_pretrained(own_llama)
    report = convert(own_llama, out, format="fp8", calibration=QUICK)
    assert report.calibration_tokens == QUICK["samples"] * QUICK["length"]
    assert same_bytes(("tokenizer.json", "tokenizer_config.json"), own_llama, out)
    assert AutoTokenizer.from_pretrained(out).pad_token is None


@pytest.mark.parametrize(
    ("files", "named", "message"),
    [
        (["Adapter_Config.JSON"], "", "an adapter without its adapter_model"),
        (["adapter_config.json", "config.json"], "adapter_config.json", "an adapter without its adapter_model"),
        (["ADAPTER_MODEL.bin"], "", "an adapter without its adapter_config"),
        (["x.Q4_K_M.GGUF"], "", GGUF),
        (["x.gguf", "config.json"], "", GGUF),
        (["x.gguf", "config.json", "model.safetensors"], "x.gguf", GGUF),
        (["model.onnx", "config.json"], "", "an ONNX export"),
    ],
    ids=str,
)
def test_an_adapter_or_another_runtimes_file_is_called_what_it_is(files, named, message, tmp_path):
    """unslothai/unsloth#913, vllm#8401"""
    for file in files:
        (tmp_path / file).write_text('{"model_type": "llama"}' if file == "config.json" else BASE)
    with pytest.raises(Refused, match=message):
        weightsmith.inspect(tmp_path / named)


def test_an_adapter_is_never_left_out_in_silence(own_llama):
    (own_llama / "adapter_config.json").write_text(BASE)
    with edited(own_llama) as tensors:
        tensors["model.layers.0.self_attn.q_proj.lora_A.default.weight"] = torch.ones(8, 256)
    with pytest.raises(Refused, match="adapter's layers still in it"):
        plan(own_llama)


def test_the_default_calibration_needs_no_network_and_other_data_is_checked_first(llama, out, monkeypatch):
    """AutoAWQ#204"""
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: pytest.fail("it went online"))
    offline, events = HubAccess(offline=True), []
    with pytest.raises(Refused, match="Use --calib builtin"):
        recipe = recipe_for(llama, calibration={"data": "cnn_dailymail"})
        weightsmith.convert(recipe, out, access=offline, on_event=events.append)
    assert {getattr(event, "stage", "prepare") for event in events} == {"prepare"}
    assert weightsmith.convert(recipe_for(llama), out, access=offline).calibration_tokens == 32 * 64
    assert len(load_recipe(out).calibration.sha256) == 64


def test_a_models_own_code_travels_with_it_and_never_runs(own_llama, tmp_path, out, monkeypatch):
    """MO PR#351"""
    monkeypatch.setattr("builtins.input", lambda *prompt: pytest.fail("it asked a question"))
    for file in ("modeling_own.py", "helpers.py"):
        (own_llama / file).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nfrom .helpers import x")
    classes = {name: f"modeling_own.{name}" for name in ("AutoConfig", "AutoModelForCausalLM")}
    convert(edit_config(own_llama, auto_map=classes), out, format="fp8", calibration=QUICK, verify=True)
    assert not (tmp_path / "ran").exists()
    assert same_bytes(("modeling_own.py", "helpers.py"), own_llama, out)
    assert read_json(out / "config.json")["auto_map"] == classes


def test_a_vision_model_keeps_its_side_files_and_the_names_of_its_vision_tensors(tmp_path, out):
    """LC#1305, LC#2641"""
    case = build_case("qwen2.5-vl", tmp_path / "m")
    source = load_whole(case.folder).state_dict()
    save_file(source, case.folder / "model.safetensors")
    side_files = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
    side_files += ["chat_template.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "licence.md"]
    (case.folder / "additional_chat_templates").mkdir()
    for name in side_files:
        (case.folder / name).write_bytes(b'{"of":  "%s"}\r\n' % name.encode())
    convert(case.folder, out, format="int8_wo", group_size=32, dtype="float32", runtime="transformers")

    assert same_bytes([*side_files, "generation_config.json"], case.folder, out)
    written, vision = load_file(out / "model.safetensors"), [n for n in source if n.startswith("model.visual.")]
    assert len(vision) > 10
    assert {name.rpartition(".")[0] for name in written} <= {name.rpartition(".")[0] for name in source}
    assert all(torch.equal(written[name], source[name]) for name in vision)
    assert distance(whole_logits(load_whole(out)), case.expected) < 0.05


@pytest.mark.parametrize("target", ["modelopt", "compressed-tensors"])
def test_rope_scaling_is_written_where_older_and_newer_runtimes_look(target, tmp_path):
    """TRT#1676"""
    rope = {"rope_type": "linear", "factor": 4.0}
    source = save_config(tmp_path, {"model_type": "llama", "rope_parameters": rope | {"rope_theta": 5e5}})
    config = plan(source, dtype="bfloat16", target=target).layout.documents["config.json"]
    assert (config["rope_scaling"], config["rope_theta"], config["torch_dtype"]) == (rope, 5e5, "bfloat16")
    assert config["rope_parameters"] == rope | {"rope_theta": 5e5}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_model_that_went_through_a_windows_editor_gives_an_output_that_loads(encoding, llama, own_llama, tmp_path):
    source, out = own_llama.rename(tmp_path / "~my módel [1]"), tmp_path / "$out 'put' [2]"
    for path in source.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    report = convert(source, out, format="fp8", calibration=QUICK)
    convert(llama, "clean", format="fp8", calibration=QUICK)
    assert weight_bytes(out) == weight_bytes("clean")
    assert report.files == {name: (out / name).stat().st_size for name in report.files}
    assert AutoTokenizer.from_pretrained(out).encode("Café au lait") == tiny_tokenizer().encode("Café au lait")
    assert AutoConfig.from_pretrained(out).hidden_size == 256
    assert GenerationConfig.from_pretrained(out).eos_token_id == 1
