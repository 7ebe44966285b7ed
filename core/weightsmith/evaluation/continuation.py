"""Generates what the source and the checkpoint write after one prompt. Each token costs a pass over all the weights."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from ..data.tokenizer import Tokenizer
from ..formats.quantize import BlockTensors
from ..models.runner import LoadedBlock
from ..planning.estimates.workload import SMALL_MODEL_BYTES
from ..report import Continuation
from ..targets.layout import BlockLayout
from .model_stream import ModelStream
from .verifier import Verifier

_PROMPT, _MOST_TOKENS = "The three largest cities in Europe are", 12


def continuation(verifier: Verifier, tokenizer: Tokenizer, seconds: float) -> Continuation | None:
    """Both models' greedy continuations. A large model gets as many tokens as fit into `seconds`, and one at least."""
    architecture, prompt = verifier.source.runner.architecture, tokenizer.start + tokenizer.encode(_PROMPT)
    count = min(_MOST_TOKENS, architecture.positions - len(prompt))
    if (
        not architecture.stands_alone
        or architecture.output != "logits"
        or count < 1
        or max(prompt) >= architecture.vocabulary
    ):
        return None
    is_small = 2 * architecture.parameters <= SMALL_MODEL_BYTES

    def written_by(stream: ModelStream, count: int, seconds: float) -> list[int]:
        guess = _guesser(stream, verifier.blocks, architecture.vocabulary, keeps=is_small)
        return _greedy(guess, prompt, count, time.monotonic() + seconds)

    converted = written_by(verifier.written, count, seconds / 2)
    source = written_by(verifier.source, len(converted), float("inf"))
    start = len(tokenizer.decode(prompt))
    texts = (tokenizer.decode(prompt + tokens)[start:] for tokens in (source, converted))
    return Continuation(prompt=_PROMPT, source=next(texts), converted=next(texts))


def _greedy(guess: Callable[[Tensor, int], list[int]], prompt: list[int], count: int, deadline: float) -> list[int]:
    """Greedy decoding by Jacobi iteration: each pass also guesses the later tokens, and those that hold are free."""
    tokens, sure = [prompt[-1]] * count, 0
    while sure < count and not (sure and time.monotonic() > deadline):
        before, tokens = tokens, guess(torch.tensor([prompt + tokens[:-1]]), count)
        sure = next((place + 1 for place in range(sure, count) if tokens[place] != before[place]), count)
    return tokens[:sure]


def _guesser(
    stream: ModelStream, blocks: list[BlockLayout], vocabulary: int, *, keeps: bool
) -> Callable[[Tensor, int], list[int]]:
    """A function that gives the likeliest next token at each of a text's last positions."""

    def load(index: int) -> LoadedBlock:
        layout = blocks[index]
        tensors = stream.head_tensors(layout, blocks[0]) if layout.block.kind == "head" else stream.read(layout)
        return stream.load(layout, _in_16_bits(tensors, layout))

    embedder = partial(stream.embedder, blocks[0])
    loaded, embed = (cache(load), cache(embedder)) if keeps else (load, embedder)

    def guess(tokens: Tensor, count: int) -> list[int]:
        hidden = embed()(tokens)
        for index in range(1, len(blocks) - 1):
            hidden = loaded(index)(hidden)
        return loaded(len(blocks) - 1)(hidden[:, -count:])[:, :vocabulary].argmax(-1).tolist()

    return guess


def _in_16_bits(tensors: BlockTensors, layout: BlockLayout) -> BlockTensors:
    """Casts dequantized weights to 16 bits, as a weight-only kernel would hold them."""
    dtype = getattr(torch, layout.dtype)
    return tensors | {key: tensors[key] | {"weight": tensors[key]["weight"].to(dtype)} for key in layout.schemes}
