"""EAGLE-3 drafts: one Llama layer that reads three hidden states of a base model, and the next token's embedding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...architecture import InputGroup, Layer, Module, Span
from ...errors import Problem
from ..declared.llama import GATED_MLP, SEPARATE_QKV, llama_layer
from ..declared.parts import Sizes, linear, norm
from ..declared.rank_form import DeclaredArchitecture, RankForm
from ..family import Config, Family, runtimes

FUSION = "fc"
SGLANG_CLASS = "LlamaForCausalLMEagle3"
_NESTED = "transformer_layer_config"
_NO_RANKS = Problem("Rank files cannot hold an EAGLE-3 draft.", "Use --runtime vllm, sglang or edge-llm.")


@dataclass(frozen=True)
class Draft:
    """What an EAGLE-3 draft reads of its base model."""

    state_width: int
    named_layers: tuple[Any, ...]  # as its config has them; none for the usual three
    norms_residual: bool


@dataclass(frozen=True, kw_only=True)
class DraftArchitecture(DeclaredArchitecture):
    draft: Draft
    taps: tuple[int, ...] = ()  # the base model's layers whose inputs it reads, once that model is known


def is_eagle(config: Mapping[str, Any], names: Collection[str]) -> bool:
    """Its config may be a plain Llama's, so the tensors count too."""
    is_marked = "draft_vocab_size" in config or config.get("speculators_model_type") == "eagle3"
    return is_marked or any(name.endswith(".hidden_norm.weight") for name in names)


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """The speculators library nests the layer's sizes. Every runtime reads the flat form."""
    if _NESTED not in config:
        return dict(config)
    own = ("architectures", "auto_map", "speculators", _NESTED)
    outer = {key: value for key, value in config.items() if not key.startswith(own) and value is not None}
    return Config(config).section(_NESTED) | outer | {"architectures": [SGLANG_CLASS], "model_type": "llama"}


def named_base(config: Mapping[str, Any]) -> str | None:
    verifier = Config(Config(config).section("speculators_config")).section("verifier")
    return Config(verifier).text("name_or_path", "") or None


def _describe(names: Collection[str], config: Config) -> DeclaredArchitecture:
    config = config.with_defaults(**config.section("eagle_config"))
    config.require("EAGLE-3", num_hidden_layers=1, use_aux_hidden_state=True, tie_word_embeddings=False)
    config.require("EAGLE-3", model_type="llama", use_aux_norm=False, num_aux_hidden_states=3)
    sizes = replace(Sizes.of(config), layers=1)
    draft = Draft(
        config.count("target_hidden_size", sizes.width),
        tuple(config.items("eagle_aux_hidden_state_layer_ids")),
        config.flag("norm_before_residual", False),
    )
    stored = {name.removeprefix("model.") for name in names}
    tables = (sizes.embedding("embed_tokens"),) if "embed_tokens.weight" in stored else ()
    guesses = config.count("draft_vocab_size", sizes.vocabulary)
    head = linear("head", "lm_head", sizes.hidden, Span("vocabulary", guesses))
    stack = _layer(config, sizes, draft, fusion_bias=f"{FUSION}.bias" in stored)
    model = sizes.architecture(
        config, tables, "", stack, norm("final_norm", "norm", sizes.width), RankForm({"class": _NO_RANKS}), head
    )
    if guesses != sizes.vocabulary or "d2t" in stored:
        offsets = Module("other", "d2t", "tensor", dimensions=(guesses,), kept_type="I64")
        model = replace(model, tail=Layer((*model.tail.modules, offsets), model.tail.input_groups))
    return DraftArchitecture(**vars(replace(model, has_cache=False, stands_alone=False)), draft=draft)


def _layer(config: Config, sizes: Sizes, draft: Draft, *, fusion_bias: bool) -> Layer:
    """The block's paths are whole, since the linear that fuses the base model's states lies outside `layers.0`."""
    both = Span("whole", 2 * sizes.width)
    *inputs, output = sizes.attention("self_attn", SEPARATE_QKV, bias=config.flag("attention_bias", False))
    mlp = sizes.mlp("mlp", GATED_MLP, bias=config.flag("mlp_bias", False))
    llama = llama_layer(sizes, (replace(module, columns=both) for module in inputs), (output,), mlp)
    state_norm = norm("other", "layers.0.hidden_norm", sizes.width)
    states = Span("whole", 3 * draft.state_width)
    modules = [
        linear("other", FUSION, states, sizes.hidden, bias=fusion_bias),
        state_norm,
        *(replace(module, path=f"layers.0.{module.path}") for module in llama.modules),
    ]
    if config.flag("norm_before_fc", False):
        modules.append(norm("other", "input_norm", states.size))
    if config.flag("fc_norm", False):
        modules += (norm("other", f"fc_norm.{index}", draft.state_width) for index in range(3))
    attention, *others = llama.input_groups
    # A normed state that is also the residual cannot absorb a rescaling.
    attention = InputGroup(attention.fused, None) if draft.norms_residual else replace(attention, beside=state_norm.key)
    return Layer(tuple(modules), (InputGroup(((FUSION,),), None), attention, *others))


def eagle_family(config: Mapping[str, Any], names: Collection[str]) -> Family:
    """`names` are the stored tensors', which say whether it has an embedding of its own."""
    settings = Config(config).with_defaults(**Config(config).section("eagle_config"))
    is_usual = not any(settings.flag(key, False) for key in ("norm_before_fc", "fc_norm", "norm_output"))
    served_by = "vllm" if settings.flag("norm_before_residual", False) else "vllm sglang" + " edge" * is_usual
    return Family(
        "eagle3",
        "EAGLE-3 draft",
        ("llama",),
        (),
        partial(_describe, names),
        runtimes(served_by),
        spellings=(("layers.0.", "midlayer."), ("", "model."), ("layers.0.", "model.midlayer.")),
        dropped={"t2d": "it marks the draft's vocabulary for training, and runtimes do not read it"},
        reference=None,
    )
