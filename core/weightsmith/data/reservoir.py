"""Takes a seeded random sample of passages from a stream of documents, in one pass and without a tokenizer."""

import heapq
import random
from collections.abc import Iterable, Iterator

from .documents import BYTES_PER_TOKEN, Chat, Document, Text, Tokens, estimated_tokens


def passages(documents: Iterable[Document], tokens: int) -> Iterator[Document]:
    """The documents, with long ones cut into passages of about this many tokens. A chat stays whole."""
    letters = tokens * BYTES_PER_TOKEN
    for document in documents:
        if isinstance(document, Tokens):
            yield from (Tokens(document.ids[start : start + tokens]) for start in range(0, len(document.ids), tokens))
        elif isinstance(document, Chat) or len(document.text) <= letters:
            yield document
        else:
            text, start = document.text, 0
            while start < len(text):
                stop = start + letters
                if stop < len(text):  # it ends before a space or a line break, where there is one
                    space = max(text.rfind(mark, stop - letters // 2, stop) for mark in " \n")
                    stop = space if space > start else stop
                yield Text(text[start:stop], continues=document.continues or start > 0)
                start = stop


def random_sample(documents: Iterable[Document], tokens: int, fewest: int, chance: random.Random) -> list[Document]:
    """Samples at least `fewest` documents that hold about `tokens` tokens, uniformly, and keeps their order.

    Every document draws a random number, and those with the highest are kept, so only the sample is ever in memory.
    """
    kept: list[tuple[float, int, float, Document]] = []
    held, bar = 0.0, 0.0
    for place, document in enumerate(documents):
        if (number := chance.random()) < bar:
            continue
        heapq.heappush(kept, (number, place, size := estimated_tokens(document), document))
        held += size
        while len(kept) > fewest and held - kept[0][2] >= tokens:
            bar, _, size, _ = heapq.heappop(kept)
            held -= size
    return [document for *_, document in sorted(kept, key=lambda entry: entry[1])]


def up_to(documents: Iterable[Document], tokens: float) -> Iterator[Document]:
    """The first documents, until they hold about this many tokens."""
    for document in documents:
        yield document
        if (tokens := tokens - estimated_tokens(document)) <= 0:
            return
