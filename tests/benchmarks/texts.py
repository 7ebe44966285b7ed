"""The tokens that the benchmark calibrates and scores on."""

import importlib
import inspect
from pathlib import Path

import torch
from transformers import AutoTokenizer

# The methods' constants were tuned on other modules, and on the half of WikiText's validation split that
# calibration leaves alone.
SCORED_MODULES = ("argparse", "shutil", "statistics", "tarfile")


def wikitext(split, folder):
    """From a folder's *valid*.txt or *test*.txt, or else from the Hub."""
    if folder:
        return next(Path(folder).glob(f"*{split}*.txt")).read_text()
    import datasets

    name = {"valid": "validation"}.get(split, split)
    return "".join(datasets.load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1", split=name)["text"])


def encoded(model_id, text):
    return torch.tensor(AutoTokenizer.from_pretrained(model_id)(text, verbose=False).input_ids)


def spread(tokens, count, length):
    step = len(tokens) // count
    return torch.stack([tokens[index * step :][:length] for index in range(count)])


def calibration_tokens(model_id, seed, folder):
    """16 x 256 tokens, spread over the first half of the validation text. Each seed takes other windows."""
    tokens = encoded(model_id, wikitext("valid", folder))
    return spread(tokens[256 * seed : len(tokens) // 2 + 256 * seed], 16, 256).tolist()


def code_tokens(model_id, modules):
    """512 tokens from the middle of each of these modules of Python's standard library."""
    sources = (encoded(model_id, inspect.getsource(importlib.import_module(name))) for name in modules)
    return torch.stack([tokens[len(tokens) // 2 :][:512] for tokens in sources])


def scored_tokens(model_id, folder):
    return {
        "prose": spread(encoded(model_id, wikitext("test", folder)), 8, 512),
        "code": code_tokens(model_id, SCORED_MODULES),
    }
