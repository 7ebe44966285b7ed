"""Numbers and lists as they appear in messages."""

import re
from collections.abc import Iterable

# Control characters other than tab and newline, the marks that reorder text, and bytes of a path that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECRETS = re.compile(r"\bhf_[A-Za-z0-9]{30,}|(?<=Bearer )\S+|(?<=://)[^/\s:]{1,200}:[^/\s@]{1,200}(?=@)")
_LONGEST_LINE = 2000


def printable(text: str) -> str:
    """Escapes the control characters in untrusted text, so that a terminal shows them and does not obey them."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Makes text printable and one bounded line, so that it cannot pass for several messages or flood a screen."""
    kept = _LONGEST_LINE // 2
    short = text if len(text) <= _LONGEST_LINE else f"{text[:kept]} [...] {text[-kept // 2 :]}"
    return printable(short).replace("\n", "\\n")


def without_secrets(text: str) -> str:
    """Blanks out Hub tokens, and the passwords in URLs."""
    return _SECRETS.sub("***", text)


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if byte_count < 1024:
            return f"{byte_count:.{0 if unit == 'B' or byte_count >= 100 else 1}f} {unit}"
        byte_count /= 1024
    return f"{byte_count:.2f} TiB"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def listed(items: Iterable[object], last: str = "or", most: int = 20) -> str:
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[:most], f"{len(words) - most} more"]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)
