"""A useless result is no success, and nothing is narrowed or lost in silence."""

import errno
import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from support.checkpoints import convert, distance, plan, read_json, recipe_for, transformers_logits
from support.command import weightsmith as run
from support.models import edit_config, random_tokens, save_config, save_tiny
from support.tensors import edited
from weightsmith import HubAccess, Refused, jobs
from weightsmith.jobs import starting
from weightsmith_app.wizard.state import WizardState

SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def save_random(folder, model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=96, **SMALL | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_the_plan_and_the_summary_give_the_share_of_weights_that_the_files_hold_as_codes(llama, out):
    planned = run("plan", llama, "--format", "fp8_dynamic").stdout
    summary = run("convert", llama, "-o", out, "--format", "fp8_dynamic", "--no-verify").stdout
    codes = sum(t.numel() for t in load_file(out / "model.safetensors").values() if t.dtype == torch.float8_e4m3fn)
    share = codes / sum(tensor.numel() for tensor in load_file(llama / "model.safetensors").values())
    assert all(f"{share:.1%} of the weights" in text for text in (planned, summary, (out / "README.md").read_text()))


def test_a_model_that_would_stay_mostly_in_floats_is_refused_unless_that_is_asked_for(tmp_path, out):
    source = save_random(tmp_path / "m", "jetmoe", intermediate_size=64, kv_channels=16, num_local_experts=16)
    with pytest.raises(Refused, match=r"\d\d% of its weights would stay in floats") as refusal:
        convert(source, out, format="int8_wo")
    patterns = re.findall(r"--exclude (\S+?)\.?(?: |$)", str(refusal.value))
    assert convert(source, out, format="int8_wo", exclude=patterns).quantized_share < 0.1


def test_a_model_that_is_mostly_embeddings_converts_and_says_so(tmp_path):
    planned = plan(save_config(tmp_path, {"model_type": "llama", **SMALL, "intermediate_size": 64}), format="int8_wo")
    assert planned.ok
    assert any(note.startswith("Only 1% of the weights are quantized") for note in planned.notes)


def test_a_large_loss_is_a_warning_in_the_summary_the_report_and_the_card(tmp_path, out):
    source = save_tiny(tmp_path / "m", initializer_range=0.1)
    summary = run("convert", source, "-o", out, "--format", "int4_wo").stdout
    report = read_json(out / "weightsmith-report.json")
    assert 0.5 < report["quality"]["kl"] < 2
    (warning,) = report["warnings"]
    assert "loss is large" in warning and "more bits" in warning
    assert all(warning in text for text in (summary, (out / "README.md").read_text(), run("attach").stdout))
    assert warning in run("verify", out).stdout
    assert (out / "README.md").stat().st_size == report["files"]["README.md"]


def test_half_an_adapter_beside_the_weights_is_refused(own_llama):
    (own_llama / "adapter_model.safetensors").touch()
    with pytest.raises(Refused, match="adapter without its adapter_config"):
        plan(own_llama)


def test_detaching_prints_the_plans_warnings(llama, out):
    started = run("convert", llama, "-o", out, "--format", "int8_wo", "--alpha", "0.5", "--no-verify", "--detach")
    assert "warning: --alpha has no effect" in started.stderr
    run("attach")


@pytest.mark.parametrize("is_same", [False, True])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(is_same, own_llama, out):
    with edited(edit_config(own_llama, tie_word_embeddings=True)) as tensors:
        if is_same:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    report = convert(own_llama, out, format="int8_wo", verify=True)
    assert read_json(out / "config.json")["tie_word_embeddings"] is is_same
    assert (out / "config.json").stat().st_size == report.files["config.json"]
    assert distance(transformers_logits(out, random_tokens()), transformers_logits(own_llama, random_tokens())) < 0.05


def test_a_routers_float32_bias_is_not_narrowed(tmp_path, out):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "intermediate_size": 64}
    source, name = save_random(tmp_path / "m", "glm4_moe", **experts), "model.layers.1.mlp.gate.e_score_correction_bias"
    with edited(source) as tensors:
        tensors[name] = bias = torch.linspace(6.8, 7.05, 8)
    convert(source, out, format="fp8_dynamic")
    written = load_file(out / "model.safetensors")
    assert (written[name].dtype, written["model.norm.weight"].itemsize) == (torch.float32, 2)
    assert torch.equal(written[name], bias)


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("gemma2", "bfloat16"), ("gemma3_text", "bfloat16"), ("llama", "float16")]
)
def test_a_float32_model_that_overflows_float16_gets_bfloat16(model_type, dtype, tmp_path):
    assert plan(save_config(tmp_path, {"model_type": model_type, "dtype": "float32"})).recipe.dtype == dtype


def test_a_job_started_offline_is_resumed_offline(llama, out):
    job, _ = jobs.run_here(recipe_for(llama, format="int8_wo", output=str(out)), access=HubAccess(offline=True))
    assert WizardState.of_job(job, HubAccess()).access.offline


def test_a_report_of_another_release_opens(llama, out):
    job, _ = jobs.run_here(recipe_for(llama, format="int8_wo", output=str(out), verify=True))
    *lines, last = map(json.loads, job.events_path.read_text().splitlines())
    del last["report"]["peak_ram_bytes"], last["report"]["quality"]["top1"]
    last["report"]["from_the_future"] = 1
    job.events_path.write_text("".join(json.dumps(line) + "\n" for line in (*lines, last)))
    assert "KL" in run("attach", job.id).stdout
    assert json.loads(run("attach", job.id, "--json").stdout)["from_the_future"] == 1


@pytest.mark.parametrize("file", ["weightsmith.yaml", "job.json"])
def test_a_full_disk_under_the_job_records_names_the_variable_that_moves_them(file, llama, monkeypatch):
    def write(path, content):
        if path.name == file:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(starting, "write_atomically", write)
    with pytest.raises(Refused, match=r"No space left.*XDG_STATE_HOME"):
        jobs.run_here(recipe_for(llama))
