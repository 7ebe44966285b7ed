"""Computes the log-likelihood of given answers, with one layer of the model in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.transfer import HOST
from ...targets.layout import BlockLayout
from ..model_stream import ModelStream

_STATE_BYTES = 2**30  # of hidden states that wait in RAM; more of them take another pass over the weights
_TOKENS_IN_A_BATCH, _POSITIONS_AT_ONCE = 2048, 128

Window = tuple[int, ...]


class Request(NamedTuple):
    context: list[int]
    answer: list[int]


def log_likelihoods(
    stream: ModelStream,
    blocks: Sequence[BlockLayout],
    requests: Sequence[Request],
    positions: int,
    announce: Callable[[float, str], None],
) -> list[tuple[float, bool]]:
    """Each answer's log-probability after its context, and whether greedy decoding would have written it.

    A context that is too long loses its start. `announce` gets the share of the work that is done, and the block.
    """
    askers: dict[Window, list[int]] = defaultdict(list)  # answers of one token share their context's window
    for number, (context, answer) in enumerate(requests):
        if answer:
            askers[tuple((context + answer)[-positions - 1 : -1])].append(number)
    architecture, (embeddings, *layers, head) = stream.runner.architecture, blocks
    passes = list(_passes(list(askers), _STATE_BYTES // (4 * architecture.hidden)))
    results = [(0.0, True)] * len(requests)
    for done, batches in enumerate(passes):
        embed = stream.embedder(embeddings)
        states = [embed(torch.tensor(batch)).to(HOST) for batch in batches]
        del embed
        for step, layout in enumerate(layers):
            loaded = stream.load(layout, stream.read(layout))
            for index in range(len(states)):
                announce((done + (step + index / len(states)) / (len(layers) + 1)) / len(passes), layout.block.name)
                states[index] = loaded(states[index]).to(HOST)
            del loaded
        logits = stream.load(head, stream.head_tensors(head, embeddings))
        for batch, hidden in zip(batches, states, strict=True):
            announce((done + len(layers) / (len(layers) + 1)) / len(passes), head.block.name)
            asked = [(row, number) for row, window in enumerate(batch) for number in askers[window]]
            answers = [requests[number].answer[-positions:] for _, number in asked]
            rows = torch.cat([hidden[row, -len(answer) :] for (row, _), answer in zip(asked, answers, strict=True)])
            scored = _scored(
                logits, rows, torch.tensor([t for answer in answers for t in answer]), architecture.vocabulary
            )
            for (_, number), part in zip(asked, scored.split(list(map(len, answers))), strict=True):
                results[number] = (float(part[:, 0].sum()), bool(part[:, 1].all()))
        del logits, states
    return results


def _passes(windows: list[Window], most_tokens: int) -> Iterator[list[list[Window]]]:
    """Groups the windows into passes of batches. Those of a batch are equally long, so nothing is padded."""
    batches: list[list[Window]] = []
    tokens = 0
    for window in sorted(windows, key=len, reverse=True):
        if batches and tokens + len(window) > most_tokens:
            yield batches
            batches, tokens = [], 0
        last = batches[-1] if batches else []
        if last and len(last[0]) == len(window) and (len(last) + 1) * len(window) <= _TOKENS_IN_A_BATCH:
            last.append(window)
        else:
            batches.append([window])
        tokens += len(window)
    if batches:
        yield batches


def _scored(head: Callable[[Tensor], Tensor], rows: Tensor, tokens: Tensor, vocabulary: int) -> Tensor:
    """For each row of hidden states, its token's log-probability and whether that is the likeliest: [rows, 2]."""
    parts = []
    for hidden, wanted in zip(rows.split(_POSITIONS_AT_ONCE), tokens.split(_POSITIONS_AT_ONCE), strict=True):
        log_odds = head(hidden[None])[:, :vocabulary].log_softmax(-1)
        chosen = wanted.to(log_odds.device)[:, None]
        parts.append(torch.cat([log_odds.gather(1, chosen), log_odds.argmax(-1, keepdim=True) == chosen], 1).to(HOST))
    return torch.cat(parts)
