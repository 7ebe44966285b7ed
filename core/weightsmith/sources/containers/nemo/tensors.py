"""NeMo's tensors by role, under its older names or Megatron-core's, with ranks joined and stacks taken apart."""

import re
from collections.abc import Iterator, Mapping, Sequence

from ....errors import Refused
from ..arrays import SAME_MODEL, Array, joined
from ..placing import HEAD, Slot, Sorted
from .settings import Decoder

Stage = Sequence[Mapping[str, Array]]  # the tensors of each tensor-parallel rank
_PREFIXES = re.compile(r"((state_dict|model|module|language_model)\.)*")
_STACK = r"(?:encoder|decoder|transformer)"
_LAYER = re.compile(rf"{_STACK}\.layers\.(?:(\d{{1,4}})\.)?(.+)")
_PART = re.compile(r"(.+)[._](weight|bias)(_w|_v)?")
_EXPERT = re.compile(r"mlp\.experts\.(?:experts|local_experts\.(\d{1,4}))\.(linear_fc[12])")
_OUTER = {
    r"embedding\.word_embeddings": "embedding",
    r"embedding\.position_embeddings": "position_embedding",
    rf"{_STACK}\.final_layernorm": "final_norm",
    "output_layer": "head",
}
_INNER = {
    r"input_layernorm|self_attention\.linear_qkv\.layer_norm": "attention_norm",
    r"(self_)?attention\.(query_key_value|linear_qkv)": "qkv",
    r"self_attention\.q_layernorm": "query_norm",
    r"self_attention\.k_layernorm": "key_norm",
    r"(self_)?attention\.(dense|linear_proj)": "attention_out",
    r"self_attention\.linear_proj\.post_layernorm": "attention_out_norm",
    r"post_attention_layernorm|pre_mlp_layernorm|mlp\.linear_fc1\.layer_norm": "mlp_norm",
    r"mlp\.router": "router",
    r"mlp\.(dense_h_to_4h|linear_fc1)": "gate_up_proj",
    r"mlp\.dense_h_to_4h_2": "up_proj",
    r"mlp\.(dense_4h_to_h|linear_fc2)": "down_proj",
    r"mlp\.linear_fc2\.post_layernorm": "mlp_out_norm",
}
_HALVES = {"_w": "gate_proj", "_v": "up_proj"}
_BY_ROWS, _BY_COLUMNS = ("embedding", "head", "gate_proj", "up_proj"), ("attention_out", "down_proj")
_NOT_WEIGHTS = re.compile(r"_extra_state|^(optimizer|rng_state|rerun_state)")
_DROPPED = {
    r"\.inv_freq$": "a rotary table, which every runtime rebuilds",
    r"^word_embeddings\.weight$": "the last pipeline stage's copy of the embedding",
    r"\.(vision_encoder|mm_projector(_adapter)?)\.": "not part of the language model",
}


def is_weight(name: str) -> bool:
    return not _NOT_WEIGHTS.search(name)


def is_megatron(name: str) -> bool:
    return bool(re.search(r"(language_model\.encoder|decoder)\.layers\.\d+\.self_attention\.", name))


def has_linear_biases(stages: Sequence[Stage]) -> bool:
    return any(re.search(r"\.(dense|linear_proj)\.bias$", name) for name in stages[0][0])


def sort_tensors(stages: Sequence[Stage], decoder: Decoder) -> Sorted:
    tensors = Sorted(norm_offset=decoder.norm_offset, unbiased=decoder.unbiased)
    for stage in stages:
        first_layer = tensors.layers  # each stage numbers its own from 0
        names = dict.fromkeys(name for rank in stage for name in rank if is_weight(name))
        is_joined = decoder.is_gated and not any("dense_h_to_4h_2" in name for name in names)
        for name in names:
            if lacking := next((rank for rank in stage if name not in rank), None):
                raise Refused(f"{next(iter(lacking.values())).file} lacks {name}, which other ranks have.", SAME_MODEL)
            _sort(name, [rank[name] for rank in stage], first_layer, is_joined, decoder, tensors)
    unused = {Slot(None, "position_embedding"): "the model's positions are rotary"} if decoder.is_rotary else {}
    # Under the older names the copy has a name of its own, so an output layer is always a real one.
    if decoder.tied and len(stages) > 1 and not any("language_model.output_layer" in name for name in stages[-1][0]):
        unused[HEAD] = "the last pipeline stage's copy of the embedding"
    tensors.dropped |= {tensors.slots.pop(slot).name: why for slot, why in unused.items() if slot in tensors.slots}
    return tensors


def _sort(name: str, ranks: list[Array], first_layer: int, is_joined: bool, decoder: Decoder, tensors: Sorted) -> None:
    """Puts one stored tensor into `tensors` by its role. `is_joined` means that gate and up are one matrix."""
    short = _PREFIXES.sub("", name, count=1)
    if why := next((why for pattern, why in _DROPPED.items() if re.search(pattern, short)), None):
        tensors.dropped[name] = why
        return
    found = list(_unstacked(short, ranks, decoder))
    for layer, role, suffix, part, arrays in found:
        for key, array in _merged(role, part, arrays, is_joined, decoder):
            tensors.put(Slot(None if layer is None else first_layer + layer, key + suffix, part), array)
    if not found:
        tensors.strays.append(ranks[0])


def _role(path: str, roles: Mapping[str, str]) -> str | None:
    return next((role for pattern, role in roles.items() if re.fullmatch(pattern, path)), None)


def _unstacked(
    name: str, ranks: list[Array], decoder: Decoder
) -> Iterator[tuple[int | None, str, str, str, list[Array]]]:
    """Yields a tensor's layer, role, expert suffix and part, with each rank's piece. An unknown name yields nothing."""
    if not (parts := _PART.fullmatch(name)):
        return
    path, part, half = parts.groups()
    if role := _role(path, _OUTER):
        yield None, role, "", part, ranks
    elif in_layer := _LAYER.fullmatch(path):
        expert = _EXPERT.fullmatch(in_layer[2])
        if not (role := _role(f"mlp.{expert[2]}" if expert else in_layer[2], _INNER)):
            return
        role = _HALVES[half] if half and role == "gate_up_proj" else role
        for layer, of_layer in _numbered(in_layer[1], ranks, decoder.layers):
            for number, arrays in _numbered(expert[1], of_layer, decoder.experts) if expert else [(None, of_layer)]:
                yield layer, role, "" if number is None else f".{number}", part, arrays


def _numbered(number: str | None, ranks: list[Array], count: int) -> Sequence[tuple[int | None, list[Array]]]:
    """Pairs the pieces with their layer's or expert's number, from the name or else along the stacked first axis."""
    if number is not None:
        return [(int(number), ranks)]
    for array in ranks:
        if array.shape[:1] != (count,):
            cause = f"{array.name} has the shape {list(array.shape)}, and the config says that it stacks {count}."
            raise Refused(cause, SAME_MODEL)
    return [(index, [array.at(index) for array in ranks]) for index in range(count)]


def _merged(role: str, part: str, ranks: list[Array], is_joined: bool, decoder: Decoder) -> Iterator[tuple[str, Array]]:
    if role == "qkv":
        yield from zip(("query", "key", "value"), map(joined, _query_key_value(ranks, decoder)), strict=True)
    elif role == "gate_up_proj" and is_joined:
        halves = zip(*(rank.split(2) for rank in ranks), strict=True)  # each rank has its gate, and then its up
        yield from zip(("gate_proj", "up_proj"), map(joined, halves), strict=True)
    elif role == "gate_up_proj" or role in _BY_ROWS:
        yield "gate_proj" if role == "gate_up_proj" else role, joined(ranks)
    else:
        yield role, joined(ranks, axis=1) if role in _BY_COLUMNS and part == "weight" else ranks[0]


def _query_key_value(ranks: list[Array], decoder: Decoder) -> Iterator[Sequence[Array]]:
    """Splits a fused QKV matrix into the runs of rows that make Q, K and V."""
    queries, size = decoder.heads // decoder.groups, decoder.head_size
    whole = joined(ranks)
    whole.expect(decoder.groups * (queries + 2) * size, *whole.shape[1:])
    if decoder.settings.flag("megatron_legacy", False) and "query_key_value" in whole.name:
        return zip(*(rank.split(3) for rank in ranks), strict=True)
    runs = ((0, queries * size), (queries * size, size), ((queries + 1) * size, size))
    return ([group.rows(*run) for group in whole.split(decoder.groups)] for run in runs)
