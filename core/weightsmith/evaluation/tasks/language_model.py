"""The source or a checkpoint as a model of lm-evaluation-harness, which reads text as the harness's `HFLM` does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ...data.tokenizer import Tokenizer
from ...errors import Refused
from ...sources.model import Model
from ...targets.layout import BlockLayout
from ..generation import Decoding, load_whole, settings_in
from ..model_stream import ModelStream
from .likelihood import Request, log_likelihoods


@dataclass(frozen=True)
class Reading:
    """How both models turn text into tokens and back."""

    tokenizer: Tokenizer
    decoding: Decoding
    positions: int
    first_token: int  # what a text without a context follows
    special_tokens: frozenset[int]

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer) -> Self:
        repository = model.tokenizer_repository
        settings = settings_in(repository, "special_tokens_map.json") | settings_in(repository, "tokenizer_config.json")
        named = settings.get("bos_token")
        named = named.get("content") if isinstance(named, dict) else named
        beginning = tokenizer.encode(named) if isinstance(named, str) else []
        first = beginning if len(beginning) == 1 else tokenizer.start or [tokenizer.separator or 0]
        added = settings_in(repository, "tokenizer.json").get("added_tokens") or ()
        special = frozenset(token["id"] for token in added if token.get("special"))
        return cls(tokenizer, Decoding.of(model, tokenizer), model.positions, first[0], special)


class LanguageModel(TemplateLM):  # type: ignore[misc]
    """`dtype` is that of the whole model, which only a task that generates text needs."""

    def __init__(
        self,
        stream: ModelStream,
        blocks: Sequence[BlockLayout],
        reading: Reading,
        dtype: torch.dtype,
        announce: Callable[[float, str], None],
    ) -> None:
        super().__init__()
        self._stream, self._blocks, self._reading = stream, blocks, reading
        self._dtype, self._announce = dtype, announce

    @property
    def eot_token_id(self) -> int:
        return self._reading.tokenizer.separator or 0

    @property
    def prefix_token_id(self) -> int:
        return self._reading.first_token

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokens, start = self._reading.tokenizer.encode(string), self._reading.tokenizer.start
        return tokens if add_special_tokens is False or tokens[: len(start)] == start else start + tokens

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        asked = [Request(context or [self.prefix_token_id], answer) for _, context, answer in requests]
        return log_likelihoods(self._stream, self._blocks, asked, self._reading.positions, self._announce)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows_of(text: str) -> list[Any]:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._reading.positions, 1)
            return [(None, *make_disjoint_window(window)) for window in windows]

        texts = [windows_of(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for windows in texts for window in windows]))
        return [sum(score for score, _ in islice(scores, len(windows))) for windows in texts]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        reading, texts = self._reading, []
        whole = load_whole(self._stream, self._blocks, self._dtype, lambda layout: self._announce(0, "loading"))
        for done, (context, given) in enumerate(request.args for request in requests):
            settings = normalize_gen_kwargs(given)
            most, stops, tokens, text = settings["max_gen_toks"], list(filter(None, settings["until"])), [], ""
            prompt = self.tok_encode(context)[most - reading.positions :] or [self.prefix_token_id]
            for token in reading.decoding.answer(whole, prompt, most):
                self._announce(done / len(requests), f"answer {done + 1} of {len(requests)}")
                tokens.append(token)
                text = reading.tokenizer.decode([token for token in tokens if token not in reading.special_tokens])
                if any(stop in reading.tokenizer.decode(tokens) for stop in stops):
                    break
            texts.append(postprocess_generated_text(text, stops, None))
        return texts


def require_greedy(name: str, given: dict[str, Any], positions: int) -> None:
    """Refuses a task whose answers cannot be generated as it asks."""
    settings = normalize_gen_kwargs(given)
    if settings["do_sample"] or settings.get("num_beams", 1) > 1:
        fix = "Serve the model, and run lm-eval against the server."
        raise Refused(f"The task {name} samples its answers, and only greedy ones are generated here.", fix)
    if (most := settings["max_gen_toks"]) >= positions:
        cause = f"The task {name} wants answers of {most} tokens, and the model reads at most {positions}."
        raise Refused(cause, "Lower the task's max_gen_toks, or choose another task.")
