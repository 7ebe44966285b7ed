"""Gives a container's tensors, once sorted by role, the names and shapes of their family's Hugging Face files."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...architecture import Key, Module
from ...errors import Failed, Refused, first_line
from ...files import GET_IT_AGAIN
from ...models.declared import detect
from ...models.family import Config
from ..repository import Repository, TensorHeader
from ..source import Source
from .arrays import Array, joined
from .vocabularies import TokenizerFiles

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PADDING = 128 * 32  # Megatron pads to a multiple of 128 for each rank


class Slot(NamedTuple):
    layer: int | None
    key: Key
    part: str = "weight"


EMBEDDING, HEAD = Slot(None, "embedding"), Slot(None, "head")


@dataclass
class Sorted:
    """A container's tensors, sorted by role. Every linear is [out, in], and Q, K and V are separate."""

    slots: dict[Slot, Array] = field(default_factory=dict)
    strays: list[Array] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    norm_offset: float = 0  # a norm's gain is its stored weight plus this
    unbiased: tuple[str, ...] = ()  # the kinds of module that have no bias, and get zeros where the family has one
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def put(self, slot: Slot, array: Array) -> None:
        if slot in self.slots:
            self.strays.append(array)
        else:
            self.slots[slot] = array

    def needed(self, slot: Slot, name: str) -> Array:
        if slot not in self.slots:
            cause = f"{name} has no {slot.key.replace('_', ' ')} {slot.part} under any name that weightsmith knows."
            raise Refused(cause, "Give the whole checkpoint of a language model, and not an adapter or one part.")
        return self.slots[slot]

    @property
    def layers(self) -> int:
        return len({slot.layer for slot in self.slots} - {None})

    def has(self, key: Key, part: str = "weight") -> bool:
        return any((slot.key, slot.part) == (key, part) for slot in self.slots)

    def cut_vocabulary(self, size: int) -> None:
        padded = self.slots[EMBEDDING].shape[0]
        if size < padded:
            self.notes.append(f"The vocabulary is cut from {padded} rows, which include padding, to {size}.")
            tables = (slot for slot in (EMBEDDING, HEAD) if slot in self.slots)
            self.slots |= {slot: self.slots[slot].expect(padded, None).rows(0, size) for slot in tables}


def within_limit(limit: int, count: int, what: str, name: str) -> int:
    if count > limit:
        raise Refused(f"{name} has {count:,} {what}, and the limit is {limit:,}.", GET_IT_AGAIN)
    return count


def own_tokenizer(find: Callable[[], TokenizerFiles | None], name: str, tensors: Sorted) -> TokenizerFiles:
    """Finds the checkpoint's tokenizer. A damaged one only gives a warning, since --tokenizer can replace it."""
    try:
        return find() or TokenizerFiles(name, {})
    except Refused as error:
        tensors.warnings.append(f"{error.problems[0].cause} It is left out; --tokenizer can take its place.")
        return TokenizerFiles(name, {})


def unpadded(rows: int, tokenizer: TokenizerFiles) -> int:
    """The size of the vocabulary, where the embedding's further rows can only be padding."""
    return tokenizer.vocabulary if tokenizer.vocabulary and 0 < rows - tokenizer.vocabulary < _MOST_PADDING else rows


def as_source(
    repository: Repository,
    container: str,
    config: dict[str, Any],
    tensors: Sorted,
    tokenizer: TokenizerFiles,
    files: Mapping[str, int],
) -> Source:
    arrays = dict(_named(config, tensors))
    headers = {name: TensorHeader(array.file, array.dtype, array.shape) for name, array in arrays.items()}
    return Source(
        repository,
        config,
        headers,
        open=lambda: partial(_read, arrays, repository.name),
        container=container,
        files=files,
        tokenizer=tokenizer,
        dropped=tensors.dropped,
        notes=tuple(tensors.notes),
        warnings=tuple(tensors.warnings),
    )


def _named(config: dict[str, Any], tensors: Sorted) -> Iterator[tuple[str, Array]]:
    """Yields each tensor under its Hugging Face name. An unknown one keeps its stored name, for the plan to report."""
    family, left = detect(config), dict(tensors.slots)
    assert family, "a container's config is that of a declared family"
    taken = set()
    for block in family.describe(Config(config)).blocks():
        for module in block.modules:
            keys = ("query", "key", "value") if module.role == "qkv" else (module.key,)
            if module.bias and module.kind in tensors.unbiased:
                left |= dict(_zero_biases((Slot(block.layer, key) for key in keys), left))
            for name, part in zip(block.stored_shapes(module), ("weight", "bias"), strict=False):
                slots = [Slot(block.layer, key, part) for key in keys]
                if all(slot in left for slot in slots):
                    array = joined([*map(left.pop, slots)]) if len(slots) > 1 else left.pop(slots[0])
                    taken.add(name)
                    yield name, _in_form(array, module, tensors.norm_offset) if part == "weight" else array
    for array in (*left.values(), *tensors.strays):
        yield f"a second {array.name}" if array.name in taken else array.name, array


def _zero_biases(weights: Iterable[Slot], stored: Mapping[Slot, Array]) -> Iterator[tuple[Slot, Array]]:
    for slot in weights:
        if (bias := slot._replace(part="bias")) not in stored and slot in stored and stored[slot].shape:
            yield bias, stored[slot].zeros(stored[slot].shape[:1])


def _in_form(weight: Array, module: Module, norm_offset: float) -> Array:
    if module.kind == "norm" and (shift := norm_offset - module.offset):
        return weight.changed(lambda tensor: tensor.float() + shift, weight.shape, "F32")
    return weight.transposed() if module.transposed else weight


def _read(arrays: Mapping[str, Array], model: str, name: str) -> "Tensor":
    array = arrays[name]
    try:
        return array.read().contiguous()
    except (Refused, ValueError, KeyError) as error:  # what lies among the tensors' bytes is first seen now
        why = error.problems[0].cause.rstrip(".") if isinstance(error, Refused) else first_line(error)[:300]
        raise Failed(f"Cannot read {array.name} of {model}: {why}.", GET_IT_AGAIN) from error
