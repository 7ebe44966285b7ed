"""A conversation that the source and a checkpoint both take part in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, zip_longest
from pathlib import Path

import torch

from ..answers import DEFAULT_ANSWER_TOKENS, Answers
from ..data.documents import Message, cleaned
from ..data.tokenizer import Tokenizer, load_tokenizer
from ..errors import Refused, first_line
from ..events import Listener, Notice, Progress
from ..models.whole_model import WholeModel
from ..pipeline.device import computing_on
from ..pipeline.failures import explained_failures
from ..planning.pairing import Pair
from ..planning.plan import OutputSpec
from ..sources.hub.access import HubAccess
from ..targets.layout import BlockLayout
from .generation import Decoding, dtype_that_fits, load_whole
from .pair import open_pair, text_model_of


@dataclass
class _Speaker:
    model: WholeModel
    messages: list[Message] = field(default_factory=list)


class Conversation:
    """Both models, in memory. Each sees the prompts and its own earlier answers."""

    def __init__(
        self, source: WholeModel, result: WholeModel, tokenizer: Tokenizer, decoding: Decoding, positions: int
    ) -> None:
        self._speakers = (_Speaker(source), _Speaker(result))
        self._tokenizer, self._decoding, self._positions = tokenizer, decoding, positions

    @property
    def has_template(self) -> bool:
        """Whether the model has a chat template. Without one, each prompt is a text that the models continue."""
        return self._tokenizer.render_chat is not None

    def reset(self) -> None:
        """Forgets what has been said."""
        for speaker in self._speakers:
            speaker.messages.clear()

    def ask(self, prompt: str, max_tokens: int = DEFAULT_ANSWER_TOKENS) -> Iterator[Answers]:
        """Yields both greedy answers after each token. If the caller stops early, the turn is forgotten."""
        if not prompt.strip():
            raise Refused("The prompt is empty.", "Type a question, or the start of a text.")
        if max_tokens < 1:
            raise Refused(f"An answer cannot have {max_tokens} tokens.", "Give --max-tokens 1 or more.")
        question: Message = {"role": "user", "content": cleaned(prompt)}
        prompts = [self._encoded([*speaker.messages, question]) for speaker in self._speakers]
        if (longest := max(map(len, prompts))) >= self._positions:
            cause = f"The conversation has {longest:,} tokens, and the model reads at most {self._positions:,}."
            raise Refused(cause, "Give a shorter prompt, or start a new conversation.")
        most, written = min(max_tokens, self._positions - longest), (list[int](), list[int]())
        streams = [
            self._decoding.answer(one.model, ids, most) for one, ids in zip(self._speakers, prompts, strict=True)
        ]
        with explained_failures():
            for step in zip_longest(*streams):
                for tokens, token in zip(written, step, strict=True):
                    tokens += [] if token is None else [token]
                # A character may take several tokens, and decodes as U+FFFD until it is whole.
                source, result = (self._tokenizer.decode(tokens).rstrip("\ufffd") for tokens in written)
                yield Answers(prompt, source, result)
        source, result = map(self._tokenizer.decode, written)
        for speaker, text in zip(self._speakers, (source, result), strict=True):
            speaker.messages += [question, {"role": "assistant", "content": text}]
        yield Answers(prompt, source, result, is_finished=True, was_cut=most in map(len, written))

    def _encoded(self, messages: list[Message]) -> list[int]:
        tokenizer = self._tokenizer
        if tokenizer.render_chat is None:
            tokens = tokenizer.start + tokenizer.encode(messages[-1]["content"])
        else:
            try:
                tokens = tokenizer.encode(tokenizer.render_chat(messages, {"add_generation_prompt": True}))
            except Exception as error:  # a template is untrusted code in a sandbox, and can fail in any way
                cause = f"The model's chat template rejects this conversation: {first_line(error)}."
                raise Refused(cause, "Start a new conversation, or mend the template.") from error
        if not tokens or max(tokens) >= self._speakers[0].model.architecture.vocabulary:
            raise Refused("The tokenizer gives no tokens that the model has for this prompt.", "Word it another way.")
        return tokens


def open_conversation(
    found: Pair | OutputSpec, folder: Path, device_name: str | None, access: HubAccess, listen: Listener
) -> Conversation:
    model = text_model_of(found)
    command = found.command if isinstance(found, OutputSpec) else None
    with computing_on(device_name, None, listen) as device:
        dtype = dtype_that_fits(model, 2, device, f"Serve it instead, with: {command or 'weightsmith serve DIR'}")
        if dtype != torch.float32:
            listen(Notice("Both models run in 16 bits, since float32 does not fit the memory."))
        tokenizer = load_tokenizer(model, trust_remote_code=access.trust_remote_code)
        if tokenizer.render_chat is None:
            listen(Notice("The model has no chat template, so it continues each prompt as a text of its own."))
        listen(Progress("prepare", 1, 1))
        with open_pair(found, folder, device, listen) as pair:
            done, total = count(), 2 * len(pair.blocks)

            def announce(layout: BlockLayout) -> None:
                listen(Progress("load", next(done), total, layout.block.name))

            source, result = (load_whole(one, pair.blocks, dtype, announce) for one in (pair.source, pair.written))
            listen(Progress("load", total, total))
    return Conversation(source, result, tokenizer, Decoding.of(model, tokenizer), model.positions)
