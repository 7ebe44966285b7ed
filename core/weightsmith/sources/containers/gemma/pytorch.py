"""Gemma as Google's own PyTorch code saves it, in floats or in int8."""

import re
from collections.abc import Mapping
from typing import Any

from ....errors import Refused
from ...repository import Repository
from ...source import Source
from ..arrays import SAME_MODEL, Array
from ..place import Place
from ..placing import EMBEDDING, Slot, Sorted
from ..settings import Settings, read_settings
from .model import WIDTH_OF_27B, gemma_source

EMBEDDING_NAME = "embedder.weight"
_ROTARY_TABLE = "freqs_cis"
_NAME = re.compile(r"(?:model\.layers\.(\d{1,4})\.)?(.+)\.weight")
_OUTER = {"embedder": "embedding", "model.norm": "final_norm"}
_INNER = {"input_layernorm": "attention_norm", "self_attn.qkv_proj": "qkv", "self_attn.o_proj": "attention_out"}
_INNER |= {"mlp.gate_proj": "gate_proj", "mlp.up_proj": "up_proj", "mlp.down_proj": "down_proj"}
_NORMS_1 = {"post_attention_layernorm": "mlp_norm"}
_NORMS_2 = {"post_attention_layernorm": "attention_out_norm", "pre_feedforward_layernorm": "mlp_norm"}
_NORMS_2 |= {"post_feedforward_layernorm": "mlp_out_norm"}
_COUNTS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
_COUNTS += ["num_key_value_heads", "head_dim", "max_position_embeddings"]
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def open_gemma_torch(repository: Repository, place: Place, stored: Mapping[str, Array]) -> Source:
    settings = read_settings(place, "config.json") if "config.json" in place.files else Settings({}, place.name())
    tensors, arrays = Sorted(), _dequantized(stored)
    if was_int8 := len(arrays) < len(stored):
        tensors.warnings.append(
            "This is Gemma's int8 variant. Its weights are turned back into floats, and its rounding errors add to "
            "those of the new format; the unquantized release gives a better result."
        )
    if table := arrays.pop(_ROTARY_TABLE, None):
        tensors.dropped[_ROTARY_TABLE] = "a rotary table, which every runtime rebuilds"
    is_second = any("feedforward_layernorm" in name for name in arrays)
    roles = _INNER | (_NORMS_2 if is_second else _NORMS_1)
    for name, array in arrays.items():
        found = _NAME.fullmatch(name)
        if found and (key := (roles if found[1] else _OUTER).get(found[2])):
            tensors.put(Slot(int(found[1]) if found[1] else None, key), array)
        else:
            tensors.strays.append(array)
    _split_qkv(tensors, repository.name)
    width = tensors.slots[EMBEDDING].expect(None, None).shape[1]
    stated = _stated(settings, is_second)
    if "head_dim" in stated or "num_attention_heads" in stated:
        queries = tensors.needed(Slot(0, "query"), repository.name).shape[0]
        head_size = stated.get("head_dim") or max(queries // stated["num_attention_heads"], 1)
    else:
        head_size = 2 * table.expect(None, None).shape[1] if table else 128 if width == WIDTH_OF_27B else 256
    return gemma_source(repository, [place], "Torch, int8" if was_int8 else "Torch", tensors, head_size, stated)


def _dequantized(stored: Mapping[str, Array]) -> dict[str, Array]:
    def scaled(codes: Array, scales: Array) -> Array:
        scales.expect(codes.expect(None, None).shape[0])
        return codes.changed(lambda tensor: tensor * scales.read()[:, None], codes.shape, scales.dtype)

    pairs = {name: f"{name}_scaler" for name in stored if stored[name].dtype == "I8" and f"{name}_scaler" in stored}
    used = set(pairs.values())
    return {n: scaled(a, stored[pairs[n]]) if n in pairs else a for n, a in stored.items() if n not in used}


def _split_qkv(tensors: Sorted, name: str) -> None:
    for slot in [slot for slot in tensors.slots if slot.key == "qkv"]:
        whole = tensors.slots.pop(slot).expect(None, None)
        queries = tensors.needed(Slot(slot.layer, "attention_out"), name).expect(None, None).shape[1]
        if whole.shape[0] <= queries:
            raise Refused(f"{whole.name} in {whole.file} has no rows for keys and values.", SAME_MODEL)
        parts = (whole.rows(0, queries), *whole.rows(queries, whole.shape[0] - queries).split(2))
        for key, part in zip(("query", "key", "value"), parts, strict=True):
            tensors.put(Slot(slot.layer, key), part)


def _stated(settings: Settings, is_second: bool) -> dict[str, Any]:
    stated: dict[str, Any] = {key: settings.count(key, 0) for key in _COUNTS if settings.has(key)}
    stated |= {key: settings.number(key, 0) for key in ("rms_norm_eps", "rope_theta") if settings.has(key)}
    settings.require("Gemma", use_qk_norm=False, rope_scaling=None, rope_scaling_factor=None)
    if not is_second:
        unknown = dict.fromkeys((*_CAPS, "sliding_window_size", "query_pre_attn_scalar"))
        settings.require("a checkpoint with the norms of Gemma 1", **unknown)
        return stated
    stated |= {key: settings.number(key, 0) or None for key in _CAPS if key in settings.values}
    renamed = {"query_pre_attn_scalar": "query_pre_attn_scalar", "sliding_window": "sliding_window_size sliding_window"}
    stated |= {key: count for key, own in renamed.items() if (count := settings.count(own, 0))}
    if kinds := settings.items("attn_types"):  # an enum's number or name; the list repeats
        is_local = [kind == 2 or "LOCAL" in str(kind).upper() for kind in kinds]
        if is_local != [True, False] * (len(kinds) // 2):
            raise settings.unsupported("attn_types", "Gemma 2 is read only with alternating local and global layers")
    return stated
