"""Generates what the source and the checkpoint write after one prompt, as a sample for the report."""

import time
from contextlib import suppress
from itertools import islice

import torch

from ..data.tokenizer import Tokenizer
from ..planning.estimates.workload import SMALL_MODEL_BYTES
from ..report import Continuation
from .generation import load_whole, why_no_text
from .model_stream import ModelStream
from .verifier import Verifier

_PROMPT, _MOST_TOKENS = "The three largest cities in Europe are", 8


class _OutOfTime(Exception):
    pass


def continuation(verifier: Verifier, tokenizer: Tokenizer, seconds: float) -> Continuation | None:
    """Both models' greedy continuations, or None if they take more than `seconds`.

    It is also None for a model that is too large to hold whole, since a conversion keeps to the memory of one layer.
    """
    architecture, prompt = verifier.source.runner.architecture, tokenizer.start + tokenizer.encode(_PROMPT)
    count, deadline = min(_MOST_TOKENS, architecture.positions - len(prompt)), time.monotonic() + seconds
    is_large = 2 * architecture.parameters > SMALL_MODEL_BYTES
    if is_large or why_no_text(architecture) or count < 1 or max(prompt) >= architecture.vocabulary:
        return None
    has_room = 4 * architecture.parameters <= SMALL_MODEL_BYTES
    dtype = torch.float32 if has_room else getattr(torch, verifier.blocks[0].dtype.replace("float32", "bfloat16"))

    def check_time(_: object) -> None:
        if time.monotonic() > deadline:
            raise _OutOfTime

    def written_by(stream: ModelStream) -> str:
        tokens = list(prompt)
        for token in islice(load_whole(stream, verifier.blocks, dtype, check_time).greedy(prompt), count):
            check_time(token)
            tokens.append(token)
        return tokenizer.decode(tokens)[len(tokenizer.decode(prompt)) :]

    with suppress(_OutOfTime, torch.OutOfMemoryError):  # a sample is not worth a failed job
        return Continuation(prompt=_PROMPT, converted=written_by(verifier.written), source=written_by(verifier.source))
    return None
