"""Whatever a config says reaches the output or is refused. transformers is the judge of what a setting means."""

import copy
import json
from contextlib import suppress

import pytest
import torch
import transformers

from support.checkpoints import convert, distance, our_logits, plan
from support.families import IN_TRANSFORMERS, LLAMA, TOKENS, load_whole, model_class, save_whole, whole_logits
from support.models import save_config
from weightsmith import Refused
from weightsmith.models.declared.rope import in_both_spellings

RANKS = {"target": "trtllm-ranks", "format": "full_prec"}
# One case of each class. Those with vision parts hand their text_config to one of these.
TEXT_MODELS = {kind: settings for kind, settings in IN_TRANSFORMERS.values() if "text_config" not in settings}
TEXT_MODELS |= {"llama": LLAMA, "falcon": IN_TRANSFORMERS["falcon-7b"][1], "phi3": LLAMA}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
ALTERNATING = ["full_attention", "sliding_attention"]
OTHER_SETTINGS = [
    {"rope_theta": 50.0, "rope_parameters": None},
    {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_parameters": None},
    {"rope_parameters": LINEAR | {"rope_theta": 50.0}},
    {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": LINEAR}},
    {"partial_rotary_factor": 0.25, "rope_parameters": None},
    {"sliding_window": 3, "use_sliding_window": True, "max_window_layers": 1, "layer_types": None},
    {"sliding_window": 3, "use_sliding_window": True, "layer_types": ALTERNATING},
    {"is_causal": False},
]
_NOT_ABOUT_THE_FUNCTION = (
    "_token_id",
    "dropout",
    "pdrop",
    "summary_",
    "output_",
    "return_dict",
    "initializer",
    "id2label",
)


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [0.3]
    return ["relu"] if isinstance(value, str) else [max(value // 2, 1)] if isinstance(value, int) else []


def built(config):
    """As transformers would load it, on the meta device."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        return model_class(config)._from_config(config, attn_implementation="eager")


def logits_with(config, state):
    """None where transformers rejects the config, or the weights no longer fit it."""
    with suppress(Exception), torch.no_grad():
        model = built(config).to_empty(device="cpu")
        for module in model.modules():
            if list(module.buffers(recurse=False)):
                model._init_weights(module)
        model.load_state_dict(state)
        return whole_logits(model, TOKENS[:1, :8])
    return None


def said_to_rank_files(folder, config):
    """None where it is refused."""
    with suppress(Refused):
        planned = plan(save_config(folder, config), **RANKS)
        return (planned.layout.documents, planned.warnings) if planned.ok else None
    return None


@pytest.mark.parametrize("kind", TEXT_MODELS)
def test_a_setting_that_changes_the_logits_changes_the_rank_config_or_is_refused(kind, tmp_path):
    settings = TEXT_MODELS[kind] | {"mlp_only_layers": []}
    config = json.loads(
        transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings)).to_json_string(use_diff=False)
    )
    torch.manual_seed(0)
    state = {name: 0.2 * torch.randn(value.shape) for name, value in built(config).state_dict().items()}
    expected, usual = logits_with(config, state), said_to_rank_files(tmp_path, config)
    assert expected.isfinite().all()
    assert usual

    keys = [key for key in config if not any(word in key for word in _NOT_ABOUT_THE_FUNCTION)]
    changes = [{key: value} for key in keys for value in other_values(config[key])] + OTHER_SETTINGS
    unnoticed = [change for change in changes if said_to_rank_files(tmp_path, config | change) == usual]
    assert len(unnoticed) < len(changes)
    found = ((change, logits_with(config | change, state)) for change in unnoticed)
    assert not [change for change, logits in found if logits is not None and not distance(logits, expected) < 1e-5]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"rope_scaling": {"type": "ntk", "factor": 2.0}}, "rope_type = 'ntk'"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "without low_freq_factor and high_freq"),
        ("llama", {"rope_scaling": LINEAR | {"factor": "4"}}, "factor = '4'"),
        ("llama", {"rope_scaling": LINEAR, "partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("llama", {"rope_theta": None, "rope_parameters": {"rope_theta": None}}, "rope_theta = None"),
        ("llama", {"head_dim": 33}, "no whole pairs"),
        ("llama", {"hidden_size": 130, "head_dim": 32}, "do not divide its hidden size 130"),
        ("llama", {"hidden_act": "swiglu"}, "activation = 'swiglu'"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps = None"),
        ("llama", {"torch_dtype": "bf16"}, "torch_dtype = 'bf16'"),
        ("llama", {"eos_token_id": "</s>"}, "eos_token_id = '</s>'"),
        ("llama", {"attention_dropout": "0.1"}, "attention_dropout = '0.1'"),
        ("qwen2", {"layer_types": ["full_attention"]}, "for each of the 2 layers"),
        ("qwen2", {"layer_types": ALTERNATING}, "no sliding window is in use"),
        ("gemma2", {"sliding_window": None}, "sliding_window = None"),
        ("phi3", {"rope_scaling": LINEAR}, "rope_type = 'linear'"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "a list of 16 numbers"),
        ("mixtral", {"num_experts_per_tok": 5}, "at most the 4 experts"),
        ("starcoder2", {"use_bias": None}, "use_bias = None"),
        ("gptj", {"rotary_dim": 64}, "at most the head size of 32"),
        ("gpt2", {"num_attention_heads": 3}, "do not divide its hidden size"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_transformers_would_fail_on_later_is_refused_by_the_plan(kind, settings, message, tmp_path):
    config = TEXT_MODELS[kind] | {"model_type": kind} | settings
    with pytest.raises(Exception):  # noqa: B017 (each in its own way)
        whole_logits(built(config).to_empty(device="cpu"))
    with pytest.raises(Refused, match=message):
        plan(save_config(tmp_path, config))


def test_scaling_that_would_hide_the_base_of_a_newer_config_is_refused(tmp_path):
    """What one gets by following a model card's advice on long contexts."""
    config = LLAMA | {"model_type": "qwen2", "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}
    assert built(config).config.rope_parameters["rope_theta"] == 10000
    with pytest.raises(Refused, match="Move what rope_scaling says into rope_parameters"):
        plan(save_config(tmp_path, config))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.0}}, "YaRN with an attention_factor"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "YaRN without truncate"),
        ("llama", {"hidden_act": "quick_gelu"}, "the activation 'quick_gelu'"),
        ("falcon", {"rope_scaling": LINEAR}, "Falcon's rope scaling"),
        ("gemma3_text", {"rope_parameters": {"full_attention": {}, "sliding_attention": LINEAR}}, "sliding layers"),
        ("phi3", {"rope_scaling": IN_TRANSFORMERS["phi3"][1]["rope_parameters"] | {"factor": 9.0}}, "LongRoPE"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_rank_files_cannot_say_is_refused_for_them_alone(kind, settings, message, tmp_path):
    folder = save_config(tmp_path, TEXT_MODELS[kind] | {"model_type": kind} | settings)
    assert message in str(*plan(folder, **RANKS).problems)
    assert plan(folder, format="full_prec", target="compressed-tensors").ok


def test_yarn_reaches_rank_files_with_the_defaults_of_transformers(tmp_path):
    """TensorRT-LLM would take 4096 for the original length, and read an mscale that stands alone."""
    config = LLAMA | {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0, "mscale": 0.7}}
    length = built(config).config.rope_parameters["original_max_position_embeddings"]
    scaling = said_to_rank_files(tmp_path, config)[0]["config.json"]["rotary_scaling"]
    assert scaling == YARN | {"type": "yarn", "original_max_position_embeddings": length}


def test_a_mistral_with_layer_types_slides_only_on_those_layers(tmp_path, out):
    settings = LLAMA | {"head_dim": 32, "sliding_window": 3, "layer_types": ALTERNATING}
    case = save_whole(tmp_path / "model", "mistral", settings)
    report = convert(case.folder, out, dtype="float32", **RANKS)
    assert type(load_whole(case.folder)).__name__ == "MinistralForCausalLM"
    assert distance(our_logits(out, TOKENS)[0], case.expected) < 2e-5
    assert "window of 3 tokens on layers 1;" in " ".join(report.warnings)


@pytest.mark.parametrize("name", ["llama3", "qwen2", "phi3", "gemma3", "nemotron", "gemma3-vision", "qwen2-vl"])
def test_the_older_spelling_alone_says_what_the_newer_one_did(name):
    kind, settings = IN_TRANSFORMERS[name]
    theirs = transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))
    rope = theirs.get_text_config().rope_parameters
    for number, part in enumerate(rope.values() if "full_attention" in rope else [rope]):
        part["rope_theta"] = 123.0 + number
    both = in_both_spellings(json.loads(theirs.to_json_string()))
    older = copy.deepcopy(both)
    del older.get("text_config", older)["rope_parameters"]
    for config in (both, older):
        assert transformers.AutoConfig.for_model(**config).get_text_config().rope_parameters == rope
