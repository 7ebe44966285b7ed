"""Reads a server's log for what it is doing, and for why it has failed."""

import re
from contextlib import suppress
from pathlib import Path

from ..wording import one_line, without_secrets

_LINE_BYTES, _TRACEBACKS_BYTES = 2**12, 2**19
# vLLM starts a line with its process and its logger, as in "(Worker pid=7) ERROR 12-31 10:36:01 [core.py:13] ".
_PREFIX = re.compile(r"^(\([^()]* pid=\d+\) )*(ERROR [\d: -]+\[[^\]]*\] )?")
# An exception as a traceback ends with it. Pydantic gives the reason in a second, indented line.
_EXCEPTION = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception): .+(?:\n  (?!File )\S.*)?)", re.MULTILINE)


def last_line(log: Path) -> str:
    lines = [line for line in _tail(log, _LINE_BYTES) if line.strip()]
    return one_line(without_secrets(lines[-1])) if lines else ""


def root_cause(log: Path) -> str:
    """The exception that has ended the server, or else its last line.

    A worker's exception is followed by one from each process above it, and those only point to the "root cause".
    """
    raised = _EXCEPTION.findall("\n".join(_tail(log, _TRACEBACKS_BYTES)))
    causes = [text for text in raised if "root cause" not in text]
    return one_line(without_secrets(" ".join(causes[-1].split()))) if causes else last_line(log)


def _tail(log: Path, size: int) -> list[str]:
    with suppress(OSError), log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - size))
        return [_PREFIX.sub("", line) for line in stream.read().decode(errors="replace").splitlines()]
    return []
