"""Tiny models to convert."""

import json
import string
import zlib
from functools import cache

import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from weightsmith.data.documents import builtin_documents

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 384
CONFIGS = {
    "llama": {
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
    },
    "gpt2": {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 64, "n_inner": 512},
}


@cache
def _trained_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    texts = (document.text for document in builtin_documents("calibration"))
    tokenizer.train_from_iterator(texts, vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], show_progress=False)
    return tokenizer.to_str()


def tiny_tokenizer(**settings):
    backend = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{"bos_token": "<s>", "eos_token": "</s>"} | settings)


def character_tokenizer():
    """A tokenizer of single characters, which any vocabulary has room for."""
    vocabulary = {token: number for number, token in enumerate(["<s>", "<unk>", *string.printable[:88], " ", "\n"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="<s>")


def save_tiny(folder, model_type="llama", *, tokenizer=True, dtype=torch.float16, shard="1GB", **changes):
    """Norms and biases are random too, and a few channels are large, so that no mistake can hide."""
    torch.manual_seed(0)
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.05, "bos_token_id": 0, "eos_token_id": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **common | CONFIGS[model_type] | changes))
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
            if name.endswith("weight"):
                parameter.data[::50] *= 3
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        tiny_tokenizer().save_pretrained(folder)
    return folder


def procedural(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32) * np.float32(0.05)


def save_procedural(folder, source):
    """The model of a reference case, whose weights follow from their names."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: procedural(name, shape) for name, shape in source["tensors"].items()}
    for name in source["norms"]:
        tensors[name] += np.float32(1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return save_config(folder, source["config"])


def save_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def edit_config(folder, **changes):
    return save_config(folder, json.loads((folder / "config.json").read_text()) | changes)


def random_tokens(count=4, length=64, vocabulary=VOCABULARY, seed=0):
    return torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(seed))


def save_tokens(path, tokens):
    """Returns the calibration settings that give exactly these tokens."""
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens.tolist()))
    return {"data": str(path), "samples": tokens.shape[0], "length": tokens.shape[1]}
