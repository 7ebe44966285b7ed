"""Vision-language models. Text passes only through the language model, so that alone is run and quantized."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...architecture import Layer, Module
from ...wording import listed
from ..config_checks import bad_value
from ..family import NOT_PACKED_IN_TRANSFORMERS, Config, Family, runtimes
from .gemma import describe_gemma
from .gpt2 import gpt_terms, layer_norm
from .llama import LLAMA, MISTRAL
from .parts import Sizes, layer
from .qwen import QWEN2, QWEN3, describe_dense
from .rank_form import DeclaredArchitecture, RankForm
from .rank_terms import activation, cannot_say
from .rope import rope_settings
from .rotary_gpt import describe_persimmon

_LANGUAGE_MODELS = {family.model_types[0]: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3)}
_INSIDE_LANGUAGE_MODEL = (("language_model.model.", "model.language_model."), ("language_model.", ""))
_TOWER = ("vision_tower.", "multi_modal_projector.")


def _text(config: Config, model_type: str, section: str = "text_config") -> Config:
    """The language model's settings. Older configs keep them at the top level."""
    text = config.section(section) or {key: value for key, value in config.values.items() if key != "vision_config"}
    tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings", False) else {}
    return Config(text | tied | {"model_type": model_type, "architectures": None})


def _within(model: DeclaredArchitecture, config: Config, prefix: str = "language_model.") -> DeclaredArchitecture:
    def moved(modules: tuple[Module, ...]) -> tuple[Module, ...]:
        return tuple(replace(module, path=prefix + module.path, runs_as=module.places) for module in modules)

    section = ("text_config",) if config.section("text_config") else ()
    return replace(
        model,
        embeddings=moved(model.embeddings),
        layers_path=prefix + model.layers_path,
        tail=Layer(moved(model.tail.modules), model.tail.input_groups),
        intermediate_key=model.intermediate_key and (*section, *model.intermediate_key),
    )


def _language_model(kind: str, text: Config) -> DeclaredArchitecture:
    architecture = _LANGUAGE_MODELS[kind].describe(text)
    assert isinstance(architecture, DeclaredArchitecture)
    return architecture


def _kind_of_text(config: Config) -> str:
    return Config(config.section("text_config")).text("model_type", "llama")


def _describe_llava(config: Config) -> DeclaredArchitecture:
    kind = _kind_of_text(config)
    text = _text(config, kind) if config.section("text_config") else Config({"model_type": kind})
    return _within(_language_model(kind, text), config)


def _describe_vila(config: Config) -> DeclaredArchitecture:
    """Declares VILA. Its `llm_cfg` is what the folder llm/ holds as its own config.json."""
    text = Config(config.section("llm_cfg"))
    if (kind := text.text("model_type", "llama")) not in _LANGUAGE_MODELS:
        raise bad_value("model_type", kind, f"{listed(_LANGUAGE_MODELS)} for VILA's language model")
    return _language_model(kind, text)


def _describe_qwen_vl(kind: str, config: Config) -> DeclaredArchitecture:
    """Declares Qwen's vision models. Text has one position on all three RoPE axes, which is Qwen2's plain RoPE."""
    defaults = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "num_attention_heads": 64}
    text = _text(config, "qwen2").with_defaults(**defaults, num_key_value_heads=8, vocab_size=152064, rms_norm_eps=1e-5)
    rope = dict(rope_settings(text.with_defaults(rope_theta=1e6)).values)
    sections, scaling = rope.pop("mrope_section", None), Config(rope).text("rope_type type", "default")
    rope |= dict.fromkeys(("type", "rope_type"), "default" if scaling == "mrope" else scaling)
    model = describe_dense(2, Config({**text.values, "rope_scaling": None, "rope_parameters": rope}))
    pairs = model.head_size // 2
    sections = sections or [16, 24, 24]
    if not (isinstance(sections, list) and all(type(n) is int for n in sections) and sum(sections) == pairs):
        raise bad_value("mrope_section", sections, f"a list of whole numbers that add up to {pairs}")
    terms: Mapping[str, Any] = {
        **model.ranks.config,
        "architecture": "Qwen2VLForConditionalGeneration",
        "qwen_type": "qwen2_vl",
        "position_embedding_type": "mrope",
        "rotary_scaling": {"type": "mrope", "rope_type": "mrope", "mrope_section": sections},
        **cannot_say("Qwen2.5-VL", kind != "qwen2_vl"),
        **cannot_say("further rope scaling beside mrope", rope["type"] != "default"),
    }
    return _within(replace(model, ranks=replace(model.ranks, config=terms, has_plain_layers=False)), config, "")


def _describe_kosmos(config: Config) -> DeclaredArchitecture:
    text = Config(config.section("text_config") | {"model_type": "kosmos_2_text_model"})
    text.require("Kosmos-2", add_cross_attention=False, pad_token_id=1)
    width, heads = text.count("embed_dim", 2048), text.count("attention_heads", 32)
    sizes = Sizes(
        width=width,
        layers=text.count("layers", 24),
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        intermediate_size=text.count("ffn_dim", 8192),
        vocabulary=text.count("vocab_size", 65037),
        positions=text.count("max_position_embeddings", 2048),
        tied=text.flag("tie_word_embeddings", True),
    ).even()
    intermediate = sizes.intermediate._replace(
        kind="fixed_intermediate"
    )  # a norm spans it, so zeros would change the result
    stack = layer(
        layer_norm("attention_norm", "self_attn_layer_norm", width),
        *sizes.attention("self_attn", "q_proj k_proj v_proj out_proj", bias=True),
        layer_norm("attention_inner_norm", "self_attn.inner_attn_ln", width),
        layer_norm("mlp_norm", "final_layer_norm", width),
        *sizes.mlp("ffn", "fc1 fc2", intermediate=intermediate, bias=True),
        layer_norm("mlp_inner_norm", "ffn.ffn_layernorm", intermediate.size),
    )
    terms = gpt_terms("kosmos-2", text.number("layer_norm_eps", 1e-5)) | activation(
        text.text("activation_function", "gelu")
    )
    terms |= {"position_embedding_type": "learned_absolute", "inner_layernorm": True, "norm_before_bmm1": True}
    terms |= {"embedding_scale": width**0.5 if text.flag("scale_embedding", True) else None}
    ranks = RankForm(terms, splits=False, has_plain_layers=False, sinusoids=True)
    final_norm = layer_norm("final_norm", "model.layer_norm", width)
    model = sizes.architecture(
        text, (sizes.embedding("model.embed_tokens"),), "model.layers", stack, final_norm, ranks, intermediate_key=None
    )
    return _within(
        replace(model, runnable=replace(model.runnable, class_name="kosmos2.Kosmos2TextForCausalLM")),
        config,
        "text_model.",
    )


def _describe_fuyu(config: Config) -> DeclaredArchitecture:
    """Declares Fuyu. The published config has its settings at the top level, and an almost empty text_config."""
    top = {key: value for key, value in config.values.items() if key != "text_config"}
    text = _text(config, "persimmon").with_defaults(**{"rope_theta": 25000.0} | top)
    return _within(describe_persimmon(text), config)


def _describe_gemma3(config: Config) -> DeclaredArchitecture:
    return _within(describe_gemma(3, _text(config, "gemma3_text")), config)


def _qwen_vl(kind: str, title: str, class_name: str, served_by: str) -> Family:
    return Family(
        kind,
        title,
        (kind,),
        (class_name,),
        partial(_describe_qwen_vl, kind),
        runtimes(served_by),
        spellings=(("model.", "model.language_model."),),
        passthrough_prefixes=("visual.",),
        has_rank_reference=False,
    )


VISION_FAMILIES = (
    Family(
        "llava",
        "LLaVA",
        ("llava",),
        ("LlavaForConditionalGeneration",),
        _describe_llava,
        runtimes("vllm sglang engine transformers"),
        recognises=lambda config: _kind_of_text(config) in _LANGUAGE_MODELS,
        spellings=_INSIDE_LANGUAGE_MODEL,
        passthrough_prefixes=_TOWER,
    ),
    Family(
        "llava",
        "LLaVA (original form)",
        ("llava", "llava_llama"),
        ("LlavaLlamaForCausalLM",),
        lambda config: LLAMA.describe(_text(config, "llama")),
        runtimes("sglang engine"),
        recognises=lambda config: not config.has("llm_cfg"),
        passthrough_prefixes=("vision_tower.", "mm_projector.", "image_newline"),
    ),
    Family(
        "vila",
        "VILA",
        ("llava_llama", "vila"),
        ("LlavaLlamaModel", "LlavaLlamaForCausalLM", "VILAForCausalLM", "VILAForCasualLM"),
        _describe_vila,
        runtimes("trtllm engine"),
        recognises=lambda config: Config(config.section("llm_cfg")).text("model_type", "") in _LANGUAGE_MODELS,
        subfolder=("llm", "llm_cfg"),
    ),
    _qwen_vl("qwen2_vl", "Qwen2-VL", "Qwen2VLForConditionalGeneration", "trtllm vllm engine sglang edge transformers"),
    _qwen_vl("qwen2_5_vl", "Qwen2.5-VL", "Qwen2_5_VLForConditionalGeneration", "trtllm vllm sglang edge transformers"),
    Family(
        "gemma3",
        "Gemma 3 with vision",
        ("gemma3",),
        ("Gemma3ForConditionalGeneration",),
        _describe_gemma3,
        runtimes("trtllm vllm engine sglang transformers"),
        spellings=_INSIDE_LANGUAGE_MODEL,
        passthrough_prefixes=_TOWER,
        plain_head=True,
        has_rank_reference=False,
    ),
    Family(
        "fuyu",
        "Fuyu",
        ("fuyu",),
        ("FuyuForCausalLM",),
        _describe_fuyu,
        runtimes("engine transformers"),
        spellings=_INSIDE_LANGUAGE_MODEL,
        passthrough_prefixes=("vision_embed_tokens.",),
    ),
    Family(
        "kosmos-2",
        "Kosmos-2",
        ("kosmos-2",),
        ("Kosmos2ForConditionalGeneration",),
        _describe_kosmos,
        runtimes("engine transformers"),
        dropped={"embed_positions.weights": "a table of sines, which every runtime rebuilds"},
        unloadable={"transformers": (*NOT_PACKED_IN_TRANSFORMERS["transformers"], "kv_cache")},
        passthrough_prefixes=("vision_model.", "image_to_text_projection."),
    ),
)
