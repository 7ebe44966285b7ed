import pytest
import torch
from transformers import AutoConfig

import weightsmith
from support.checkpoints import plan
from support.families import EXPERTS, LLAMA, model_class
from support.models import save_config
from weightsmith.models.declared import FAMILIES

NATIVE = [f.model_types[0] for f in FAMILIES if "transformers" in f.runtimes and f.name not in ("nemotron", "gemma3")]
CHATGLM = {"model_type": "chatglm", "architectures": ["ChatGLMModel"]}
BAICHUAN = {"model_type": "baichuan"}
RANKS = {"target": "trtllm-ranks"}


@pytest.fixture
def folder(tmp_path):
    """Named after another family, which must not matter."""
    return lambda config: save_config(tmp_path / "chatglm2-6b-baichuan-13b", config)


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": model_type} for model_type in (*NATIVE, "gemma3_text", "gemma3")),
        {"model_type": "nemotron", "num_key_value_heads": 8},
    ],
    ids=lambda config: config["model_type"],
)
def test_the_defaults_are_those_of_transformers_config_class(config, folder):
    model, theirs = plan(folder(config)).model, AutoConfig.for_model(**config)
    with torch.device("meta"):
        assert model.architecture.parameters == model_class(theirs)._from_config(theirs).num_parameters()
    text, terms = theirs.get_text_config(), model.architecture.ranks.config
    assert not model.family.is_traced
    assert model.architecture.positions == getattr(text, "max_position_embeddings", 2048)
    names = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps")
    assert terms["norm_epsilon"] == next(getattr(text, name) for name in names if hasattr(text, name))
    if (rope := getattr(text, "rope_parameters", None)) and config["model_type"] != "fuyu":
        assert terms["rotary_base"] == rope.get("full_attention", rope)["rope_theta"]
        assert terms.get("rotary_pct", 1) == rope.get("partial_rotary_factor", 1)


def test_fuyus_top_level_settings_count_where_its_text_config_is_silent(folder):
    config = {
        "model_type": "fuyu",
        "rope_theta": 25000.0,
        "num_hidden_layers": 2,
        "text_config": {"model_type": "persimmon"},
    }
    architecture = plan(folder(config)).model.architecture
    assert (architecture.layers, architecture.ranks.config["rotary_base"]) == (2, 25000)


@pytest.mark.parametrize(
    ("config", "variant"),
    [
        ({"model_type": "glm", "num_layers": 48, "block_position_encoding": True}, "glm"),
        ({"model_type": "glm", "num_hidden_layers": 40}, None),
        (CHATGLM | {"position_encoding_2d": True}, "chatglm"),
        (CHATGLM | {"seq_length": 32768}, "chatglm2"),
        (CHATGLM | {"seq_length": 32768, "rope_ratio": 16}, "chatglm2"),
        (CHATGLM | {"seq_length": 8192}, "chatglm3"),
        (CHATGLM | {"seq_length": 32768, "rope_ratio": 50}, "chatglm3"),
        (CHATGLM | {"padded_vocab_size": 151552, "rope_ratio": 500}, "glm4"),
        (BAICHUAN | {"vocab_size": 64000, "max_position_embeddings": 4096}, "v1_7b"),
        (BAICHUAN | {"vocab_size": 64000, "hidden_size": 5120}, "v1_13b"),
        (BAICHUAN | {"vocab_size": 125696, "max_position_embeddings": 4096}, "v2_7b"),
        (BAICHUAN | {"vocab_size": 125696, "model_max_length": 4096}, "v2_13b"),
    ],
)
def test_the_variant_comes_from_the_config_and_is_saved_in_the_recipe(config, variant, folder):
    assert plan(folder(config)).recipe.variant == variant


def test_a_variant_can_be_overridden_but_only_by_one_of_its_own_kin(folder):
    model = folder(CHATGLM | {"rope_ratio": 16})
    assert plan(model, variant="ChatGLM3", **RANKS).layout.documents["config.json"]["rotary_base"] == 160000
    with pytest.raises(weightsmith.Refused, match="Use --variant glm, chatglm, chatglm2, chatglm3 or glm4"):
        plan(model, variant="v1_7b")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "is an encoder "),
        ({"model_type": "roberta"}, "is an encoder "),
        ({"model_type": "t5"}, "is an encoder-decoder model"),
        ({"model_type": "new", "is_encoder_decoder": True}, "is an encoder-decoder model"),
        ({"_class_name": "UNet2DConditionModel", "_diffusers_version": "0.6"}, "is a diffusion model"),
        ({"model_type": "llama", "architectures": ["LlamaForTokenClassification"]}, "is a classifier"),
        ({"model_type": "llama", "architectures": ["HomeMadeLlama"]}, "no decoder that transformers has"),
        ({"model_type": "convnext"}, "no decoder that transformers has"),
        ({"model_type": "mpt", "attn_config": {"qk_ln": True}}, "qk_ln = True, and MPT is supported only with False"),
        (CHATGLM | {"quantization_bit": 4}, "already quantized"),
    ],
)
def test_what_is_no_supported_decoder_is_called_what_it_is(config, message, folder):
    with pytest.raises(weightsmith.Refused, match=message):
        weightsmith.inspect(folder(config))


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "phi3"}, {"pp": 2, **RANKS}, "cannot be pipelined. Use --pp 1"),
        ({"model_type": "kosmos-2"}, {"tp": 2, **RANKS}, "TP sizes that work: 1."),
        ({"model_type": "qwen3"}, {"format": "int8_sq", "smoothquant_form": "per_tensor", **RANKS}, "plugins do not"),
        ({"model_type": "qwen3"}, {"format": "fp8_dynamic", **RANKS}, "FP8_PER_CHANNEL_PER_TOKEN do not compute"),
        ({"model_type": "mixtral"}, {"format": "int8_sq", **RANKS}, "cannot hold experts in int8_sq"),
        ({"model_type": "mixtral"}, {"format": "int4_awq", "runtime": "trtllm"}, "not load experts in int4_awq"),
        ({"model_type": "mixtral"}, {"ep": 2, **RANKS}, "TP sizes that work: 2, 4,"),
        ({"model_type": "mixtral"}, {"exclude": "layers.0", **RANKS}, "cannot leave experts unquantized"),
        ({"model_type": "mixtral"}, {"exclude": "layers.0", "runtime": "transformers"}, "experts in floats beside"),
        ({"model_type": "gptj"}, {"kv_cache": "fp8", "runtime": "transformers"}, "Use --kv-cache none"),
        ({"model_type": "mixtral"}, {"tp": 4, "ep": 3, **RANKS}, "Use --ep 1, 2 or 4"),
        (EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, RANKS, "layers without experts"),
        ({"model_type": "bloom", "hidden_size": 1024}, {"format": "fp8", "runtime": "vllm"}, "not load Bloom in fp8"),
        ({"model_type": "gemma2"}, {"lm_head": "fp8", "runtime": "vllm"}, "head only unquantized"),
        (LLAMA | {"model_type": "jais", "width_scale": 0.1}, {"lm_head": "fp8", **RANKS}, "rescaled and in floats"),
        ({"model_type": "xverse"}, {"runtime": "vllm"}, "Use --native, which writes it as Llama"),
        ({"model_type": "mpt"}, {"runtime": "vllm"}, "has no MPT architecture. Use --runtime trtllm-engine"),
    ],
)
def test_what_a_runtime_would_get_wrong_is_refused_with_a_way_that_works(config, settings, message, folder):
    assert message in " ".join(map(str, plan(folder(config), **settings).problems))


@pytest.mark.parametrize(
    ("config", "settings", "stated"),
    [
        ({"model_type": "llama"}, {}, 11008),  # the loader pads it to 11264
        ({"model_type": "llama"}, {"exclude": "layers.0"}, 11264),
        (CHATGLM, {}, 13824),
    ],
)
def test_the_rank_config_states_a_padded_size_where_the_loader_would_pad_otherwise(config, settings, stated, folder):
    planned = plan(folder(config), format="int4_awq", tp=4, **settings, **RANKS)
    assert planned.layout.documents["config.json"]["intermediate_size"] == stated


def test_a_sliding_window_that_rank_files_lose_is_warned_about(folder):
    assert any("sliding window of 4096" in text for text in plan(folder({"model_type": "mistral"}), **RANKS).warnings)
    assert not any("sliding" in text for text in plan(folder({"model_type": "qwen2"}), **RANKS).warnings)


@pytest.mark.parametrize("option", [{"variant": "glm4"}, {"native": True}, {"ep": 2}])
def test_a_familys_option_on_another_family_is_warned_about(option, llama):
    assert f"--{next(iter(option))} has no effect on Llama." in plan(llama, **option).warnings
