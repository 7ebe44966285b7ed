"""Loads the source or a checkpoint whole, with its activations and KV cache rounded as served, to generate text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import Any, Self

import torch

from .. import hardware
from ..architecture import Architecture
from ..data.tokenizer import Tokenizer
from ..errors import Refused
from ..models.whole_model import WholeModel
from ..sources.model import Model
from ..sources.repository import Repository, read_document
from ..targets.layout import BlockLayout
from ..wording import size
from .model_stream import ModelStream

_SHARE_FOR_WEIGHTS = 0.8  # of the free memory; the rest is for the KV cache, and for a layer while it is decoded


def why_no_text(architecture: Architecture) -> str | None:
    """Why a model cannot continue a text from left to right, or None if it can."""
    if architecture.output != "logits":
        return "it gives embeddings or scores, and no text"
    if not architecture.stands_alone:
        return "it is a draft, which runs only beside its base model"
    if architecture.runnable.is_own and architecture.runnable.config.get("has_prompt"):
        return "it reads its prompt in both directions, which is not simulated here"
    return architecture.runnable.obstacle


def dtype_that_fits(model: Model, copies: int, device: torch.device, fix: str) -> torch.dtype:
    """The type in which to hold that many copies of a model: float32 if there is room, and otherwise 16 bits."""
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else hardware.host_memory().free
    weights = copies * model.architecture.parameters
    if 4 * weights <= _SHARE_FOR_WEIGHTS * free:
        return torch.float32
    if (needed := 2 * weights / _SHARE_FOR_WEIGHTS) > free:
        held = "the source and the result" if copies > 1 else "the whole model"
        cause = f"Generating text holds {held} in 16 bits, which needs {size(needed)}"
        raise Refused(f"{cause}, and {device if on_gpu else 'RAM'} has {size(free)} free.", fix)
    return torch.float16 if model.dtype == "float16" else torch.bfloat16


def load_whole(
    stream: ModelStream, blocks: Sequence[BlockLayout], dtype: torch.dtype, announce: Callable[[BlockLayout], None]
) -> WholeModel:
    """The stream's model with its linears in `dtype`. `announce` is called before each block."""
    whole = WholeModel(stream.runner.architecture, stream.runner.device, dtype)
    loader, (embeddings, *others) = replace(stream, runner=whole), blocks
    announce(embeddings)
    tables = stream.read(embeddings)
    tables["embedding"]["weight"] = tables["embedding"]["weight"].to(whole.device, dtype)
    whole.load_embeddings(tables)
    is_tied = stream.runner.architecture.tied
    for layout in others:
        announce(layout)
        tensors = stream.read(layout)
        for module in (module for module in layout.block.linears if module.key in tensors):
            tensors[module.key]["weight"] = tensors[module.key]["weight"].to(whole.device, dtype)
        if layout.block.kind == "head":
            table, head = tables["embedding"]["weight"], tensors.setdefault("head", {})
            if "weight" not in head or (is_tied and torch.equal(head["weight"], table)):
                head["weight"] = table
        loader.load(layout, tensors)
    return whole


@dataclass(frozen=True)
class Decoding:
    """What a model's own settings say about greedy decoding. transformers and the servers obey these too."""

    end_tokens: frozenset[int]
    repetition_penalty: float

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer) -> Self:
        owner = model.source.merged_into or model.source
        settings = settings_in(owner.repository, "generation_config.json")
        settings = settings_in(model.repository, "generation_config.json") or settings or model.config
        ends, penalty = settings.get("eos_token_id"), settings.get("repetition_penalty")
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.separator]
        is_valid = isinstance(penalty, int | float) and penalty > 0
        return cls(frozenset(end for end in ends if isinstance(end, int)), float(penalty or 1) if is_valid else 1)

    def answer(self, whole: WholeModel, prompt: list[int], most: int) -> Iterator[int]:
        """Yields the tokens that follow the prompt, up to the model's end token or to `most` of them."""
        tokens = islice(whole.greedy(prompt, self.repetition_penalty), most)
        return takewhile(lambda token: token not in self.end_tokens, tokens)


def settings_in(repository: Repository, name: str) -> dict[str, Any]:
    """A JSON file's settings. There are none where the file is absent or damaged."""
    with suppress(Refused):
        return read_document(repository, name) if name in repository.files else {}
    return {}
