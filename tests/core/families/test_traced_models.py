"""Models that no family declares."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import convert, distance, our_logits, plan, read_json
from support.command import weightsmith as command
from support.families import CLIP, COMMON, EXPERTS, LLAMA, TOKENS, VOCABULARY, load_whole, save_whole, whole_logits
from support.models import character_tokenizer, edit_config, random_tokens, save_config, save_tokens

LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
GEMMA4 = LLAMA | {"head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
HYBRID = {key: EXPERTS[key] for key in ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads")}
HYBRID |= {"layers_block_type": ["attention", "moe"], "n_routed_experts": 4, "moe_intermediate_size": 64}
HYBRID |= {"moe_shared_expert_intermediate_size": 64, "head_dim": 32}
MISTRAL4 = EXPERTS | LATENT | ROUTING | {"model_type": "mistral4", "num_key_value_heads": 4}
UNDECLARED = {
    "olmo2": LLAMA,  # its norms follow the linears
    "gpt_neox": COMMON | {"intermediate_size": 192},  # its head is renamed as it is loaded
    "opt": COMMON | {"ffn_dim": 192, "word_embed_proj_dim": 64, "do_layer_norm_before": False},
    "cohere": LLAMA | {"logit_scale": 0.5},  # one norm feeds attention and MLP
    "granite": LLAMA | {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "deepseek_v3": EXPERTS | LATENT | ROUTING | {"num_key_value_heads": 4},
    "nemotron_h": HYBRID,  # its experts have no gate
    "phimoe": LLAMA | {"num_local_experts": 4},  # its router is a linear, and is renamed as it is loaded
    "mamba": {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2},
    "mistral3": {"text_config": LLAMA | {"model_type": "mistral"}, "vision_config": CLIP | {"model_type": "pixtral"}},
}


@pytest.mark.parametrize("model_type", UNDECLARED)
def test_it_converts_calibrates_and_gives_transformers_logits(model_type, tmp_path):
    case = save_whole(tmp_path / "model", model_type, UNDECLARED[model_type])
    calibration = save_tokens(tmp_path / "tokens.jsonl", random_tokens(24, 32, VOCABULARY))
    for format, limit in (("full_prec", 2e-5), ("int8_sq", 0.05), ("int4_awq", 0.4)):
        out = tmp_path / format
        report = convert(case.folder, out, format=format, dtype="float32", calibration=calibration)
        source, written = our_logits(out, TOKENS)
        assert distance(source, case.expected) < 2e-5
        errors = (written - case.expected).norm(dim=-1) / case.expected.norm(dim=-1)
        assert errors.median() < limit
    assert report.runtime == ("transformers" if model_type == "mamba" else "vllm")
    routing_buffer = 4 * (model_type in ("deepseek_v3", "nemotron_h"))
    assert report.parameters == load_whole(case.folder).num_parameters() + routing_buffer
    assert report.quantized_parameters > 0.5 * report.parameters
    assert torch.equal(whole_logits(load_whole(tmp_path / "full_prec")), case.expected)
    assert model_type in ("mamba", "nemotron_h") or distance(whole_logits(load_whole(out)), written) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "settings", "producers"),
    [
        ("cohere", LLAMA, {"input_layernorm"}),
        ("olmo2", LLAMA, set()),
        ("opt", UNDECLARED["opt"], set()),  # its norms' outputs are residuals too
        ("vaultgemma", LLAMA | {"head_dim": 32}, {"input_layernorm", "pre_feedforward_layernorm"}),  # gain minus 1
        ("gemma4_text", GEMMA4, {"input_layernorm", "pre_feedforward_layernorm"}),  # a norm follows every linear
    ],
)
def test_only_a_norm_that_can_absorb_smoothing_gets_it(model_type, settings, producers, tmp_path):
    folder = save_config(tmp_path / "m", settings | {"model_type": model_type})
    layer = plan(folder).model.architecture.stack[0]
    absorbing = {layer.by_key[group.prev_op] for group in layer.input_groups if group.prev_op}
    assert {module.key for module in absorbing if module.kind == "norm"} == producers
    assert {layer.by_key[key].offset for key in producers} <= {model_type == "vaultgemma"}


def test_what_it_cannot_do_is_said(tmp_path):
    def planned(model_type, settings, **choices):
        return plan(save_config(tmp_path / "m", settings | {"model_type": model_type}), **choices)

    assert "this model has none" in str(planned("olmo2", LLAMA, target="trtllm-ranks").problems)
    assert "plain keys and values" in str(planned("mamba2", {"num_hidden_layers": 1}, kv_cache="fp8").problems)
    assert planned("olmo2", LLAMA, kv_cache="fp8").ok
    assert "not known to have" in str(planned("mistral3", {"text_config": MISTRAL4}, format="fp8_dynamic").warnings)


def test_a_model_that_cannot_be_run_in_pieces_converts_where_that_is_not_needed(tmp_path, out):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "context_length": 64}
    character_tokenizer().save_pretrained(folder := save_whole(tmp_path / "model", "rwkv", sizes).folder)
    assert "cannot be run one layer at a time" in str(plan(folder, format="int4_awq").problems)
    report = convert(folder, out, format="fp8_dynamic", verify=True)
    assert (report.quality, report.quantized_share > 0.9) == (None, True)
    assert any("will not be verified" in warning for warning in report.warnings)


def test_a_tensor_kept_in_float32_stays_so_and_an_unused_layer_is_reported(tmp_path, out):
    folder = save_whole(tmp_path / "model", "deepseek_v3", UNDECLARED["deepseek_v3"]).folder
    name, spare = "model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.61.enorm.weight"
    tensors = {key: t if key == name else t.bfloat16() for key, t in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {spare: torch.ones(2)}, tmp_path / "new")
    (tmp_path / "new").replace(folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=0)  # or else that layer would be kept, for speculative decoding
    report = convert(folder, out, format="int8_wo")
    assert load_file(out / "model.safetensors")[name].dtype == torch.float32
    assert (report.dtype, list(report.dropped)) == ("bfloat16", [spare])
    assert "model.layers.1.mlp.gate" in read_json(out / "config.json")["quantization_config"]["ignore"]


def test_the_command_asks_transformers_in_another_process(tmp_path):
    found = json.loads(command("inspect", save_config(tmp_path / "m", {"model_type": "olmo2"}), "--json").stdout)
    assert (found["family"], found["general"], found["layers"]) == ("olmo2", True, 32)
    refusal = command("inspect", save_config(tmp_path / "m", {"model_type": "home_made"}), exit_code=2).stderr
    assert "Neither weightsmith nor transformers" in refusal
