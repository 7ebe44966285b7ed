"""What a NeMo model computes, from the settings of NeMo 1 or NeMo 2, and the Hugging Face config that does the same."""

import re
from dataclasses import dataclass
from typing import Any

from .... import limits
from ..placing import within_limit
from ..settings import Settings

# Settings whose other values make a model that no family here computes.
_ONLY = {
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "headscale", "rotary_interleaved"), False),
    **dict.fromkeys(("multi_latent_attention", "qk_l2_norm", "is_hybrid_model", "heterogeneous_block_specs"), False),
    **dict.fromkeys(("softmax_scale", "mrope_section", "no_rope_freq", "attention_chunk_size"), None),
    **dict.fromkeys(("mtp_num_layers", "activation_func_clamp_value", "window_attn_skip_freq"), None),
    "transformer_block_type": "pre_ln",
    "attention_type": "multihead",
    "softmax_type": "vanilla",
}
_ONLY_WITH_EXPERTS = {
    **dict.fromkeys(("moe_router_enable_expert_bias", "moe_apply_probs_on_input"), False),
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "moe_router_topk_scaling_factor"), None),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk"), None),
    **dict.fromkeys(("moe_layer_freq", "moe_frequency"), 1),
    "moe_router_score_function": "softmax",
}
# NeMo 2's other classes change the arithmetic in code, where no setting shows it.
_CLASSES = re.compile(
    r"(GPT|Transformer|(Code)?Llama(2|3|31|32)?|Mistral(NeMo)?|Mixtral|Nemotron[34]?|(Code)?Gemma2?|Starcoder2?"
    r"|Qwen(2|25|3))Config"
)
# The defaults of the Llama-like classes, for the settings that a file leaves out.
_LIKE_LLAMA = re.compile("Llama|Mistral|Mixtral|Qwen")
_LLAMA_DEFAULTS: dict[str, Any] = {
    "normalization": "RMSNorm",
    "position_embedding_type": "rope",
    "gated_linear_unit": True,
}
_LLAMA_DEFAULTS |= {"activation_func": "silu", "share_embeddings_and_output_weights": False}
_ZERO_IS_UNSET = ("num_query_groups", "num_moe_experts")
_OTHER_LAYERS = ("megatron_falcon_gpt", "te_gpt_hyena", "mamba")
_USUAL_EPSILON, _USUAL_BASE = 1e-5, 10000
_TANH_GELU = "gelu_pytorch_tanh"
_FUNCTIONS = {"gelu": "gelu", "erf_gelu": "gelu", "openai_gelu": _TANH_GELU, "fast_gelu": _TANH_GELU}
_FUNCTIONS |= {"silu": "silu", "relu": "relu", "squared_relu": "relu2"}
_ACTIVATIONS = {"gelu": "gelu", "approx-gelu": _TANH_GELU, "squared-relu": "relu2"}
_GATED = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_NORMS = ("layernorm", "layernorm1p", "low_precision_layernorm", "rmsnorm")
_CLASS_NAMES = {"gpt2": "GPT2LMHeadModel", "gpt_bigcode": "GPTBigCodeForCausalLM", "stablelm": "StableLmForCausalLM"}
_CLASS_NAMES |= {"megatron_gpt": "MegatronGPTForCausalLM"}
_BIAS, _QKV_BIAS = "bias add_bias_linear", "qkv_bias add_qkv_bias"
_ROTARY_SHARE, _FUNCTION = "rotary_percentage rotary_percent", "activation_func activation"


@dataclass(frozen=True)
class Decoder:
    """A NeMo decoder's settings. Where NeMo 1 and 2 spell one differently, NeMo 1's spelling comes first."""

    settings: Settings

    def __post_init__(self) -> None:
        settings = self.settings
        if self._class and not _CLASSES.match(self._class):
            raise settings.unsupported("_target_", "weightsmith does not know what that class computes")
        if not re.search("GPT|Neva", settings.text("target", "GPT").rpartition(".")[2]):
            raise settings.unsupported("target", "only GPT-style language models are read")
        if settings.values.get("name") in _OTHER_LAYERS:
            raise settings.unsupported("name", "weightsmith does not read such layers")
        if self._norm not in _NORMS:
            raise settings.unsupported("normalization", "weightsmith does not know that norm")
        settings.require("NeMo", **_ONLY, **_ONLY_WITH_EXPERTS if self.experts else {})
        within_limit(limits.LAYERS, self.layers, "layers", settings.origin)
        within_limit(limits.HEADS, self.heads, "heads", settings.origin)
        within_limit(limits.EXPERTS_IN_ALL, self.layers * self.experts, "experts", settings.origin)
        if self.heads % self.groups:
            raise settings.unsupported("num_query_groups", f"that does not divide its {self.heads} heads")

    @classmethod
    def of(cls, settings: Settings) -> "Decoder":
        stated = {key: value for key, value in settings.values.items() if value != 0 or key not in _ZERO_IS_UNSET}
        is_like_llama = _LIKE_LLAMA.search(settings.text("_target_", "").rpartition(".")[2])
        return cls(Settings((_LLAMA_DEFAULTS if is_like_llama else {}) | stated, settings.origin))

    def with_stored_biases(self, has_biases: bool) -> "Decoder":
        """Takes from the tensors whether the model has biases, if the settings do not say."""
        if any(map(self.settings.has, _BIAS.split())):
            return self
        return Decoder(Settings({**self.settings.values, "bias": has_biases}, self.settings.origin))

    @property
    def _class(self) -> str:
        return self.settings.text("_target_", "").rpartition(".")[2]

    @property
    def layers(self) -> int:
        return self.settings.needed("num_layers")

    @property
    def width(self) -> int:
        return self.settings.needed("hidden_size")

    @property
    def heads(self) -> int:
        return self.settings.needed("num_attention_heads")

    @property
    def groups(self) -> int:
        return self.settings.count("num_query_groups", self.heads)

    @property
    def head_size(self) -> int:
        return self.settings.count("kv_channels", self.width // self.heads)

    @property
    def experts(self) -> int:
        count = self.settings.count("num_moe_experts", 1)
        return count if count > 1 else 0

    @property
    def tied(self) -> bool:
        return self.settings.flag("share_embeddings_and_output_weights", True)

    @property
    def is_gated(self) -> bool:
        if self.settings.has("activation_func"):
            return self.settings.flag("gated_linear_unit", False)
        return self.settings.text("activation", "gelu").endswith("glu")

    @property
    def is_rotary(self) -> bool:
        kind = self.settings.text("position_embedding_type", "learned_absolute")
        if kind not in ("rope", "learned_absolute"):
            raise self.settings.unsupported("position_embedding_type", "only rope and learned_absolute are read")
        return kind == "rope"

    @property
    def _norm(self) -> str:
        return self.settings.text("normalization", "layernorm").lower()

    @property
    def norm_offset(self) -> int:
        return self._norm == "layernorm1p" or self.settings.flag("layernorm_zero_centered_gamma", False)

    @property
    def unbiased(self) -> tuple[str, ...]:
        if self.settings.flag(_BIAS, True):
            return ()
        return ("linear", "norm") if self._norm == "low_precision_layernorm" else ("linear",)

    @property
    def is_gemma2(self) -> bool:
        return "Gemma2" in self._class or self.settings.values.get("name") == "megatron_gemma2"

    @property
    def warnings(self) -> list[str]:
        usual = {"layernorm_epsilon": _USUAL_EPSILON} | ({"rotary_base": _USUAL_BASE} if self.is_rotary else {})
        assumed = " and ".join(f"{key} = {value}" for key, value in usual.items() if not self.settings.has(key))
        silence = f"{self.settings.origin} is read with {assumed}. Add the values if {self._class} has others."
        return [silence, *self._routing_warnings] if assumed and self._class else self._routing_warnings

    @property
    def _routing_warnings(self) -> list[str]:
        """Warns that `moe_router_pre_softmax` is dropped.

        NeMo sets it on importing a Mixtral, and ignores it on export.
        """
        if not (self.experts and self.settings.flag("moe_router_pre_softmax", False)):
            return []
        if "Mixtral" not in self._class:
            raise self.settings.unsupported("moe_router_pre_softmax", "Mixtral weighs its experts otherwise")
        return [
            "moe_router_pre_softmax is not kept: the chosen experts' weights will sum to 1, as in the original Mixtral "
            "and in NeMo's own export."
        ]

    def config(self, vocabulary: int, positions: int | None) -> dict[str, Any]:
        """Builds the Hugging Face config. `positions` is the number of rows in a learned position table."""
        settings = self.settings
        traits = _Traits(settings)
        inner = "moe_ffn_hidden_size ffn_hidden_size" if self.experts else "ffn_hidden_size"
        lengths = (settings.count(key, 0) for key in ("max_position_embeddings", "encoder_seq_length", "seq_length"))
        common = {
            "vocab_size": vocabulary,
            "hidden_size": self.width,
            "intermediate_size": settings.count(inner, 4 * self.width),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": positions or max(lengths) or 2048,
            "tie_word_embeddings": self.tied,
        }
        self._note(traits)
        if not (self.is_rotary or self.is_gated):
            model_type, own = self._with_learned_positions(traits, common)
        else:
            is_rms = self._norm == "rmsnorm" and self.is_rotary
            model_type, own = self._with_rms_norm(traits) if is_rms else self._with_layer_norm(traits)
            own |= {"num_key_value_heads": self.groups, "hidden_act": self._activation}
            own |= self._rope if self.is_rotary else {}
        traits.refuse_the_rest(model_type)
        name = _CLASS_NAMES.get(model_type, f"{model_type.capitalize()}ForCausalLM")
        return {"architectures": [name], "model_type": model_type, **common, **own}

    def _note(self, traits: "_Traits") -> None:
        settings = self.settings
        scales_embedding = "Gemma" in self._class or settings.flag("apply_embedding_scaling", False)
        traits.note(
            rms_norm=(self._norm == "rmsnorm", "normalization"),
            gate=(self.is_gated, f"gated_linear_unit {_FUNCTION}"),
            bias=(settings.flag(_BIAS, True), _BIAS),
            qkv_bias=(settings.flag(_QKV_BIAS, False) and not settings.flag(_BIAS, True), _QKV_BIAS),
            groups=(self.groups != self.heads, "num_query_groups"),
            head_size=(self.head_size * self.heads != self.width, "kv_channels"),
            head_norms=(settings.flag("qk_layernorm", False), "qk_layernorm"),
            experts=(self.experts > 0, "num_moe_experts"),
            window=(self._window is not None, "window_size"),
            partial_rotary=(self.is_rotary and settings.number(_ROTARY_SHARE, 1) != 1, _ROTARY_SHARE),
            scaled_embedding=(scales_embedding or self.is_gemma2, "apply_embedding_scaling _target_ name"),
            unscaled_scores=(not settings.flag("normalize_attention_scores", True), "normalize_attention_scores"),
        )

    def _with_rms_norm(self, traits: "_Traits") -> tuple[str, dict[str, Any]]:
        settings = self.settings
        traits.take("rms_norm", "groups", "head_size")
        if not traits.take("gate"):
            raise traits.refusal("gate", "no supported architecture has RMSNorm without a gated MLP")
        own: dict[str, Any] = {"rms_norm_eps": self._epsilon, "head_dim": self.head_size}
        if traits.take("scaled_embedding"):
            own["hidden_activation"] = self._activation
            if not self.is_gemma2:
                return "gemma", own
            traits.take("window")
            caps = {f"{kind}_logit_softcapping": cap for kind, cap in (("attn", 50.0), ("final", 30.0))}
            own |= {key: settings.number(key, 0) or None if key in settings.values else caps[key] for key in caps}
            own |= {"query_pre_attn_scalar": settings.count("query_pre_attn_scalar", self.head_size)}
            every_layer = {"layer_types": ["full_attention"] * self.layers}
            return "gemma2", own | ({"sliding_window": self._window} if self._window else every_layer)
        if traits.take("experts"):
            traits.take("window")
            if "sinkhorn" in settings.text("moe_router_load_balancing_type", ""):
                raise settings.unsupported("moe_router_load_balancing_type", "Mixtral weighs its experts otherwise")
            chosen = {"num_local_experts": self.experts, "num_experts_per_tok": settings.count("moe_router_topk", 2)}
            return "mixtral", own | chosen | {"sliding_window": self._window}
        if traits.take("head_norms"):
            return "qwen3", own
        if traits.take("qkv_bias"):
            return "qwen2", own
        if traits.take("window") or "Mistral" in self._class:
            return "mistral", own | {"sliding_window": self._window}
        return "llama", own | dict.fromkeys(("attention_bias", "mlp_bias"), traits.take("bias"))

    def _with_layer_norm(self, traits: "_Traits") -> tuple[str, dict[str, Any]]:
        traits.take("groups")
        is_partial = traits.take("partial_rotary")
        share = {"partial_rotary_factor": self.settings.number(_ROTARY_SHARE, 1.0)}
        if traits.take("gate"):
            gated: dict[str, Any] = {"layer_norm_eps": self._epsilon}
            if not self.is_rotary:
                return "megatron_gpt", gated | {"learned_positions": True, "use_bias": traits.take("bias", "qkv_bias")}
            if traits.take("bias"):
                return "megatron_gpt", gated | share | {"use_bias": True}
            return "stablelm", gated | share | {"use_qkv_bias": traits.take("qkv_bias")}
        traits.take("head_size")
        own = {"head_dim": self.head_size}
        has_bias = traits.take("bias", "qkv_bias")
        if is_partial or self.norm_offset:
            biases = dict.fromkeys(("attention_bias", "mlp_bias"), has_bias)
            return "nemotron", own | share | biases | {"norm_eps": self._epsilon}
        traits.take("window")
        settings = {"norm_epsilon": self._epsilon, "use_bias": has_bias, "sliding_window": self._window}
        return "starcoder2", own | settings

    def _with_learned_positions(self, traits: "_Traits", common: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Picks the architecture for a model with learned positions.

        GPT-2 has its own names for the sizes, which take the place of the common ones.
        """
        traits.take("bias", "qkv_bias")
        if (unscaled := traits.take("unscaled_scores")) and self.settings.flag("apply_query_key_layer_scaling", True):
            raise traits.refusal(
                "unscaled_scores", "with apply_query_key_layer_scaling each layer then has its own scale"
            )
        names = {"n_embd": "hidden_size", "n_inner": "intermediate_size", "n_layer": "num_hidden_layers"}
        names |= {"n_head": "num_attention_heads", "n_positions": "max_position_embeddings"}
        own = {name: common.pop(usual) for name, usual in names.items()}
        own |= {"activation_function": self._activation, "layer_norm_epsilon": self._epsilon}
        own |= {"scale_attn_weights": not unscaled}
        if self.groups == 1 and traits.take("groups"):
            return "gpt_bigcode", own | {"multi_query": True}
        return "gpt2", own

    @property
    def _epsilon(self) -> float:
        return self.settings.number("layernorm_epsilon", _USUAL_EPSILON)

    @property
    def _activation(self) -> str:
        settings, is_nemo2 = self.settings, self.settings.has("activation_func")
        if is_nemo2:
            named = settings.values["activation_func"]
            path = named if isinstance(named, str) else settings.part("activation_func").text("_target_", "")
            function = _FUNCTIONS.get(path.rpartition(".")[2])
        else:
            name = settings.text("activation", "gelu")
            function = _ACTIVATIONS.get(name) or _GATED.get(name.removeprefix("fast-"))
            function = _TANH_GELU if function and settings.flag("openai_gelu", False) else function
        if function is None:
            raise settings.unsupported("activation_func" if is_nemo2 else "activation", "that function is not known")
        is_fused = settings.flag("bias_activation_fusion bias_gelu_fusion", not is_nemo2)
        return _TANH_GELU if function == "gelu" and is_fused else function

    @property
    def _window(self) -> int | None:
        match self.settings.items("window_size"):
            case []:
                return None
            case [int(behind), 0] if behind > 0:
                return behind
        raise self.settings.unsupported("window_size", "only a window that looks back is read")

    @property
    def _rope(self) -> dict[str, Any]:
        """The RoPE settings in their older spelling, which transformers and every server read."""
        settings, scaling = self.settings, None
        if settings.flag(
            "scale_positional_embedding rope_scaling", settings.has("old_context_len") and bool(self._class)
        ):
            if settings.has("seq_len_interpolation_factor"):
                raise settings.unsupported("seq_len_interpolation_factor", "Llama 3.1's scaling is on as well")
            scaling = {
                "rope_type": "llama3",
                "factor": settings.number("scale_factor rope_scaling_factor", 8),
                "low_freq_factor": settings.number("low_freq_factor", 1),
                "high_freq_factor": settings.number("high_freq_factor", 4),
                "original_max_position_embeddings": settings.count("old_context_len", 8192),
            }
        elif (factor := settings.number("seq_len_interpolation_factor", 1)) != 1:
            scaling = {"rope_type": "linear", "factor": factor}
        return {"rope_theta": settings.number("rotary_base", _USUAL_BASE), "rope_scaling": scaling}


class _Traits:
    """The features in which a model differs from the plainest decoder.

    An architecture takes the features that it has. If any is left over, the model is refused.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys: dict[str, str] = {}
        self._left: list[str] = []

    def note(self, **traits: tuple[bool, str]) -> None:
        """Records, for each trait, whether the model has it and which keys may say so."""
        self._keys |= {trait: keys for trait, (_, keys) in traits.items()}
        self._left += [trait for trait, (holds, _) in traits.items() if holds]

    def take(self, *traits: str) -> bool:
        before, self._left = self._left, [trait for trait in self._left if trait not in traits]
        return before != self._left

    def refusal(self, trait: str, why: str) -> Exception:
        keys = self._keys[trait].split()
        return self._settings.unsupported(next(filter(self._settings.has, keys), keys[0]), why)

    def refuse_the_rest(self, model_type: str) -> None:
        if self._left:
            raise self.refusal(
                self._left[0], f"the architecture that its other settings make, {model_type}, lacks that"
            )
