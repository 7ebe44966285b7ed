"""A Hugging Face model saved again in NeMo's layouts and in Gemma's own, following their descriptions."""

import io
import json
import re
import tarfile
import warnings
from functools import cache
from itertools import product

import sentencepiece
import torch
import torch.distributed.checkpoint
import yaml
from safetensors.torch import load_file

from weightsmith.data.documents import builtin_documents

from .checkpoints import REFERENCE, convert, read_json, weight_bytes

FIXTURES = REFERENCE / "containers"
EXACT = {"format": "full_prec", "dtype": "float32", "target": "compressed-tensors"}
OLD_NAMES = {
    "input_layernorm.": "input_layernorm.",
    "qkv.": "self_attention.query_key_value.",
    "self_attn.o_proj.": "self_attention.dense.",
    "post_attention_layernorm.": "post_attention_layernorm.",
    "mlp.fc1.": "mlp.dense_h_to_4h.",
    "mlp.up_proj.": "mlp.dense_h_to_4h_2.",
    "mlp.down_proj.": "mlp.dense_4h_to_h.",
}
CORE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "qkv.": "self_attention.linear_qkv.",
    "self_attn.q_norm.": "self_attention.q_layernorm.",
    "self_attn.k_norm.": "self_attention.k_layernorm.",
    "self_attn.o_proj.": "self_attention.linear_proj.",
    "post_attention_layernorm.": "mlp.linear_fc1.layer_norm_",
    "mlp.fc1.": "mlp.linear_fc1.",
    "mlp.down_proj.": "mlp.linear_fc2.",
}
GEMMA2_NAMES = CORE_NAMES | {
    "post_attention_layernorm.": "self_attention.linear_proj.post_layernorm.",
    "pre_feedforward_layernorm.": "mlp.linear_fc1.layer_norm_",
    "post_feedforward_layernorm.": "mlp.linear_fc2.post_layernorm.",
}
OUTER_NAMES = {
    "model.embed_tokens.": "embedding.word_embeddings.",
    "model.wpe.": "embedding.position_embeddings.",
    "model.embed_positions.": "embedding.position_embeddings.",
    "model.norm.": "STACK.final_layernorm.",
    "lm_head.": "output_layer.",
}


def converted(model, name, **settings):
    convert(model, name, **EXACT | settings)
    return weight_bytes(name)


@cache
def sentencepiece_model(**settings):
    file = io.BytesIO()
    lines = (line for document in builtin_documents("verification") for line in document.text.splitlines())
    usual = {"vocab_size": 500, "model_type": "bpe", "character_coverage": 0.98, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=file, minloglevel=2, num_threads=1, **usual | settings
    )
    return file.getvalue()


def _under_llama_names(folder):
    state, config = load_file(folder / "model.safetensors"), read_json(folder / "config.json")
    names = {
        "^transformer.h": "model.layers",
        "transformer.wte": "model.embed_tokens",
        "transformer.ln_f": "model.norm",
    }
    names |= {"^transformer": "model", "ln_1": "input_layernorm", "ln_2": "post_attention_layernorm"}
    names |= {r"\.attn.c_proj": ".self_attn.o_proj", "c_proj": "down_proj", "c_fc": "up_proj"}
    if config["model_type"] == "gpt2":
        state = {name: tensor.t() if ".h." in name else tensor for name, tensor in state.items()}
    for old, new in names.items():
        state = {re.sub(old, new, name): tensor for name, tensor in state.items()}
    for name in [name for name in state if "c_attn" in name]:
        both = len(state[name]) - config["n_embd"]
        for letter, part in zip("qkv", state.pop(name).split([config["n_embd"], both // 2, both // 2]), strict=True):
            state[name.replace("attn.c_attn", f"self_attn.{letter}_proj")] = part
    return state


def _rank(state, settings, rank, tp):
    """One rank's share, with Q, K and V in one matrix, and as a rule the gate with the up projection."""
    groups = (settings.get("num_query_groups") or settings["num_attention_heads"]) // tp
    mine = {}
    for name, tensor in state.items():
        by_rows = re.search(r"[qkv]_proj|gate_proj|up_proj|embed_tokens|lm_head", name)
        by_columns = re.search(r"(o|down)_proj.weight", name)
        mine[name] = tensor.chunk(tp, dim=0 if by_rows else 1)[rank] if by_rows or by_columns else tensor
    for name in [name for name in mine if "q_proj" in name]:
        parts = [mine.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        in_turns = torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
        mine[name.replace("self_attn.q_proj", "qkv")] = (
            torch.cat(parts) if settings.get("megatron_legacy") else in_turns
        )
    is_apart = settings.get("activation") in ("swiglu", "geglu", "reglu") and not settings.get("mcore_gpt")
    for name in [name for name in mine if "up_proj" in name]:
        inputs = [name.replace("up_proj", "gate_proj"), *([] if is_apart else [name])]
        mine[name.replace("up_proj", "fc1")] = torch.cat([mine.pop(part) for part in inputs if part in mine])
    return mine


def _stages(state, settings, pp):
    """Under Megatron's names, with each stage's layers numbered from 0."""
    is_core = settings.get("mcore_gpt") or "_target_" in settings
    names = GEMMA2_NAMES if any("pre_feedforward" in name for name in state) else CORE_NAMES if is_core else OLD_NAMES
    start, stack = ("", "decoder") if is_core else ("language_model.", "encoder")
    stages = [{} for _ in range(pp)]
    for name, tensor in state.items():
        path, part = re.fullmatch(r"(.*\.)(\w+)", name).groups()
        if layer := re.fullmatch(r"model.layers.(\d+).(.*)", path):
            stage, number = divmod(int(layer[1]), settings["num_layers"] // pp)
            path = f"STACK.layers.{number}.{names[layer[2]]}"
        else:
            stage, path = -path.endswith(("norm.", "head.")), OUTER_NAMES[path]
        stages[stage][start + path.replace("STACK", stack) + part] = tensor.clone()
    if pp > 1 and "lm_head.weight" not in state:
        stages[-1]["output_layer.weight" if is_core else "word_embeddings.weight"] = state["model.embed_tokens.weight"]
    return stages


def _stacked(state):
    layers = {}
    for name, tensor in sorted(state.items(), key=lambda item: len(item[0])):
        layers.setdefault(re.sub(r"layers\.\d+\.", "layers.", name), []).append(tensor)
    return {name: torch.stack(tensors) if "layers." in name else tensors[0] for name, tensors in layers.items()}


def _save_zarr(state, folder):
    for name, tensor in state.items():
        (folder / name).mkdir()
        counts = [len(tensor) if "layers." in name else 1, *[2] * (tensor.ndim - 1)]
        chunks = [size // count for size, count in zip(tensor.shape, counts, strict=True)]
        dtype = {torch.float32: "<f4", torch.bfloat16: "bfloat16"}[tensor.dtype]
        (folder / name / ".zarray").write_text(json.dumps({"shape": tensor.shape, "chunks": chunks, "dtype": dtype}))
        for index in product(*map(range, counts)):
            chunk = tensor[tuple(slice(at * size, (at + 1) * size) for at, size in zip(index, chunks, strict=True))]
            (folder / name / ".".join(map(str, index))).write_bytes(chunk.contiguous().view(torch.uint8).numpy())


def save_nemo(twin, folder, settings, *, tp=1, pp=1, backend=None, norm_shift=0, rows=None, more=None, tokenizer=None):
    """NeMo 2, if the settings have a `_target_`. `rows` pads the vocabulary, and `more` are further tensors."""
    state, is_second = _under_llama_names(twin), "_target_" in settings
    for name, tensor in state.items():
        if name.endswith("norm.weight"):
            state[name] = tensor + norm_shift
        elif rows and re.search("embed_tokens|lm_head", name):
            state[name] = torch.cat([tensor, tensor.new_ones(rows - len(tensor), tensor.shape[1])])
    home, start = (folder / "context", "module.") if is_second else (folder, "model.")
    home.mkdir(parents=True)
    if backend:
        weights = folder / ("weights" if is_second else "model_weights")
        weights.mkdir()
        whole = _stacked(_stages(_rank(state, settings, 0, 1), settings, 1)[0])
        whole = {start + name: tensor for name, tensor in whole.items()} | (more or {})
        (weights / "metadata.json").write_text(json.dumps({"sharded_backend": backend}))
        if backend == "zarr":
            _save_zarr(whole, weights)
        else:
            with warnings.catch_warnings(action="ignore"):
                torch.distributed.checkpoint.save(whole, checkpoint_id=weights, no_dist=True)
    for rank in range(0 if backend else tp):
        for number, stage in enumerate(_stages(_rank(state, settings, rank, tp), settings, pp)):
            place = folder / (f"tp_rank_{rank:02}_pp_rank_{number:03}" if pp > 1 else f"mp_rank_{rank:02}" * (tp > 1))
            place.mkdir(exist_ok=True)
            torch.save({start + name: t for name, t in stage.items()} | (more or {}), place / "model_weights.ckpt")
    settings = settings | {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    named = {"tokenizer": tokenizer or {}}
    content = {"config": settings, **named} if is_second else settings | named
    (home / ("model.yaml" if is_second else "model_config.yaml")).write_text(yaml.safe_dump(content))
    return folder


def packed(folder, mode="w", inside=".", **settings):
    path = folder.with_name(f"{folder.name}.nemo")
    with tarfile.open(path, mode, **settings) as archive:
        archive.add(folder, inside)
    return path


def gemma_torch_state(twin):
    state, config = load_file(twin / "model.safetensors"), read_json(twin / "config.json")
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj", "qkv_proj")] = torch.cat(parts)
    state["embedder.weight"] = state.pop("model.embed_tokens.weight")
    return state | {"freqs_cis": torch.ones(4, config["head_dim"] // 2, dtype=torch.complex64)}
