"""What Gemma's three own formats share: a config that follows from the shapes, and from what a file states."""

from collections.abc import Mapping, Sequence
from typing import Any

from .... import limits
from ....errors import Refused
from ...repository import Repository
from ...source import Source
from ..arrays import Array
from ..place import Place
from ..placing import EMBEDDING, Slot, Sorted, as_source, own_tokenizer, unpadded, within_limit
from ..vocabularies import found_in

# As JAX and Keras both call them.
NORMS = {
    "pre_attention_norm": "attention_norm",
    "post_attention_norm": "attention_out_norm",
    "pre_ffw_norm": "mlp_norm",
    "post_ffw_norm": "mlp_out_norm",
}
WIDTH_OF_27B = 4608  # the one size with heads of 128, whose scores are scaled by its width for each head
_VOCABULARY, _PADDED_VOCABULARY = 256000, 256128
_PUBLISHED = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 8192}
_PUBLISHED_2 = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "sliding_window": 4096}
_TOKENS = {"bos_token_id": 2, "eos_token_id": 1, "pad_token_id": 0}


def by_head(array: Array) -> Array:
    """Turns a weight [heads, hidden, head size] into a linear's [heads * head size, hidden]."""
    heads, width, size = array.expect(None, None, None).shape
    return array.changed(lambda tensor: tensor.transpose(1, 2).flatten(0, 1), (heads * size, width))


def from_heads(array: Array) -> Array:
    """Turns a weight [heads, head size, hidden] into a linear's [hidden, heads * head size]."""
    heads, size, width = array.expect(None, None, None).shape
    return array.changed(lambda tensor: tensor.flatten(0, 1).T, (width, heads * size))


def not_installed(package: str, what: str, name: str) -> Refused:
    return Refused(f"{name} is {what}, which needs the package {package}.", f"Install it: pip install {package}")


def gemma_source(
    repository: Repository,
    places: Sequence[Place],
    kind: str,
    tensors: Sorted,
    head_size: int,
    stated: Mapping[str, Any],
) -> Source:
    """Presents Gemma's tensors as a source in the Hugging Face layout.

    `places` are where the tokenizer may be, and the first is in `repository`. `stated` holds the checkpoint's own
    settings, in Hugging Face's terms.
    """
    name = repository.name
    rows, width = tensors.needed(EMBEDDING, name).expect(None, None).shape
    queries, keys, inner = (
        tensors.needed(Slot(0, key), name).expect(None, width).shape[0] for key in ("query", "key", "gate_proj")
    )
    heads, generation = max(queries // head_size, 1), "2" if tensors.has("mlp_out_norm") else ""
    assumed: dict[str, Any] = dict(_PUBLISHED)
    if generation:
        assumed |= _PUBLISHED_2 | {"query_pre_attn_scalar": width // heads if width == WIDTH_OF_27B else head_size}
    tokenizer = own_tokenizer(lambda: next(filter(None, (found_in(p, name) for p in places)), None), name, tensors)
    config = {
        "architectures": [f"Gemma{generation}ForCausalLM"],
        "model_type": f"gemma{generation}",
        "vocab_size": _VOCABULARY if rows == _PADDED_VOCABULARY else unpadded(rows, tokenizer),
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": tensors.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": max(keys // head_size, 1),
        "head_dim": head_size,
        **dict.fromkeys(("hidden_act", "hidden_activation"), "gelu_pytorch_tanh"),
        "tie_word_embeddings": True,
        **_TOKENS | dict(tokenizer.token_ids),
        **assumed | dict(stated),
    }
    within_limit(limits.LAYERS, config["num_hidden_layers"], "layers", name)
    if silent := [f"{key} = {value}" for key, value in assumed.items() if key not in stated]:
        tensors.notes.append(f"As in Google's releases, since the checkpoint does not say: {', '.join(silent)}.")
    tensors.cut_vocabulary(config["vocab_size"])
    tensors.norm_offset = 1
    return as_source(repository, f"Gemma ({kind})", config, tensors, tokenizer, places[0].required)
