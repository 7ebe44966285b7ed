"""Baichuan 1 and 2. The 7B models compute what Llama does; the 13B ones have ALiBi in place of RoPE."""

from dataclasses import replace
from functools import partial

from ...architecture import Layer
from ...recipe import VariantName
from ..family import Config, Family, RawTokenizer, runtimes
from .llama import LLAMA, as_llama, describe_llama
from .parts import run_by_own_decoder, stored_as
from .rank_form import DeclaredArchitecture, RankForm
from .rope import UNSCALED, rope_settings

_SMALLEST_SECOND_VOCABULARY = 100_000  # Baichuan 1 has 64,000 tokens, and Baichuan 2 has 125,696


def _describe(generation: int, has_alibi: bool, config: Config) -> DeclaredArchitecture:
    model = stored_as(describe_llama(as_llama(config)), "model.layers", {"qkv": "self_attn.W_pack"})
    epsilon = config.number("rms_norm_eps", 1e-6)
    terms = {
        "architecture": "BaichuanForCausalLM",
        "hidden_act": "silu",
        "norm_epsilon": epsilon,
        "position_embedding_type": "alibi" if has_alibi else "rope_gpt_neox",
    }
    config.require("Baichuan", hidden_act="silu")
    rope_settings(config).require("Baichuan", rope_theta=10000, **UNSCALED)
    model = replace(model, ranks=RankForm(terms, pipelines=False, fp8_by_row=True))
    if generation == 2:
        final_norm, head = model.tail.modules
        note = "Baichuan 2 scales each row of its head to length 1, so the head is written that way."
        model = replace(
            model, tail=Layer((final_norm, replace(head, unit_rows=True)), model.tail.input_groups), notes=(note,)
        )
    return run_by_own_decoder(model, norm="rms", epsilon=epsilon, positions="alibi") if has_alibi else model


def _variant_of(config: Config) -> str:
    """Tells which Baichuan a config describes. No setting says ALiBi, but only RoPE models state their positions."""
    generation = 1 + (config.count("vocab_size", 64000) >= _SMALLEST_SECOND_VOCABULARY)
    has_alibi = config.count("hidden_size", 4096) == 5120 or not config.has("max_position_embeddings")
    return f"v{generation}_{13 if has_alibi else 7}b"


def _family(variant: VariantName) -> Family:
    generation, has_alibi = int(variant[1]), variant.endswith("13b")
    return Family(
        "baichuan",
        f"Baichuan {generation} {variant[3:].upper()}",
        ("baichuan",),
        ("BaichuanForCausalLM", "BaiChuanForCausalLM"),
        partial(_describe, generation, has_alibi),
        runtimes("engine sglang"),
        recognises=lambda config: _variant_of(config) == variant,
        variant=variant,
        native=None if has_alibi else LLAMA,
        tokenizer=RawTokenizer("tokenizer.model"),
        plain_head=generation == 2,
        reference="TensorRT-LLM",
    )


BAICHUANS = (_family("v1_7b"), _family("v1_13b"), _family("v2_7b"), _family("v2_13b"))
