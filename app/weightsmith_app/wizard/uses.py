"""The keys for what can be done with a finished checkpoint, which the last screen and the list of jobs share."""

from rich.text import Text
from textual.binding import Binding

from ..drawing import ACCENT, plain, table_rows

_USES = {
    "chat": ("c", "Chat", "ask it and its source your own questions, side by side"),
    "test": ("t", "Test", "score it and its source on a benchmark"),
    "serve": ("s", "Serve", "start it as a server on this machine"),
    "push": ("p", "Push", "upload it to the Hugging Face Hub; you are asked first"),
}
USE_BINDINGS = [Binding(key, f"use('{name}')") for name, (key, _, _) in _USES.items()]


def use_rows(*more: tuple[str, str, str]) -> list[Text]:
    rows = (*_USES.values(), *more)
    return table_rows([(plain(key, f"bold {ACCENT}"), plain(name, "bold"), what) for key, name, what in rows])
