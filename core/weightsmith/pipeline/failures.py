"""Turns the errors of the system and of torch into messages with a cause and a fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import Failed, WeightsmithError

_RESUME = "the same command goes on from where this one stopped."
_OUT_OF_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    is_told_in_words = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    is_systems = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return is_told_in_words or is_systems or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def explained_failures(or_else: str = "") -> Iterator[None]:
    """Raises `Failed` for a lack of memory or disk, and for a file error. `or_else` is a further way to save memory."""
    try:
        yield
    except WeightsmithError:
        raise
    except Exception as error:
        if is_out_of_memory(error) and (isinstance(error, torch.OutOfMemoryError) or "CU" in str(error)):
            fix = f"Free the card, raise --max-memory or choose another --device; {_RESUME} {or_else}".strip()
            raise Failed("The GPU ran out of memory.", fix) from error
        if is_out_of_memory(error):
            raise Failed("This machine ran out of memory.", f"Free some; {_RESUME} {or_else}".strip()) from error
        if not isinstance(error, OSError):
            raise
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Failed("The disk is full.", f"Free some space; {_RESUME}") from error
        cause = f"Cannot read or write {error.filename or 'a file'}: {error.strerror or error}."
        raise Failed(cause, f"Once that is fixed, {_RESUME}") from error
