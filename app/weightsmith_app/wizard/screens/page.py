"""The base class of every screen."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from rich.console import Group, RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Static

from weightsmith import WeightsmithError

from ...drawing import ACCENT, BAD, FAINT, WARY, Words, joined, lines, plain
from ..background import Background, Done
from ..glossary import glossary
from ..state import simulation
from ..widgets.panels import Keys, key_row

WIDE = 118  # columns from which the pane at the side is shown


def remarks(problems: Iterable[object] = (), warnings: Iterable[str] = ()) -> list[Text]:
    """Format problems and warnings as labelled lines."""
    return [
        *(joined(("Problem: ", f"bold {BAD}"), str(problem)) for problem in problems),
        *(joined(("Warning: ", f"bold {WARY}"), warning) for warning in warnings),
    ]


class Page(Screen[None]):
    """A screen with two rows of heading, a side pane on wide terminals, a row of keys, and help."""

    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (WIDE, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("f1,question_mark", "help"),
        Binding("escape", "back"),
        # These scroll sideways in a terminal that is narrower than the screen.
        Binding("left", "page_left"),
        Binding("right", "page_right"),
    ]
    NAME: ClassVar[str]
    TERMS: ClassVar[Sequence[str]] = ()

    def __init__(self) -> None:
        super().__init__()
        self.background = Background(self)
        self.is_leaving = False
        # The help repeats these in full, so that a small terminal misses nothing.
        self.explanation: Sequence[Words] = ()
        self.detail: RenderableType = ""

    def compose(self) -> ComposeResult:
        with Vertical(id="frame"):
            name = ("SIMULATED GPUs", f"bold reverse {WARY}") if simulation() else ("weightsmith", f"bold {ACCENT}")
            yield Static(joined(name, "   ", self.trail()), id="trail")
            yield Static(plain(self.context(), FAINT), id="context")
            with Horizontal(id="columns"):
                with Vertical(id="main"):
                    yield from self.main()
                if side := list(self.side()):
                    yield Vertical(*side, id="side")
            yield Static(self._key_row(), id="keys")

    def trail(self) -> Text:
        return plain(self.NAME, "bold")

    def context(self) -> str:
        return ""

    def main(self) -> ComposeResult:
        yield from ()

    def side(self) -> ComposeResult:
        yield from ()

    def keys(self) -> Keys:
        """List the keys that work now, in the order in which they are shown."""
        return []

    def _key_row(self) -> Text:
        return key_row([*self.keys(), ("f1", "Help"), ("^c", "Quit")])

    def refresh_frame(self) -> None:
        self.query_one("#context", Static).update(plain(self.context(), FAINT))
        self.query_one("#keys", Static).update(self._key_row())

    def go(self, message: Message) -> None:
        """Ask the app for another screen. Only the first request counts, so a key pressed twice skips no step."""
        if not self.is_leaving:
            self.is_leaving = True
            self.app.post_message(message)

    def later(self, name: str, call: Callable[[], Any], then: Callable[[Any], Any]) -> None:
        """Run a slow call in the background, and pass its result to `then`."""
        self.background.run(name, call, then, self.refuse)

    def on_done(self, message: Done) -> None:
        if self.is_attached and self.query("#keys"):  # a screen that is closing has lost its widgets
            message.deliver()

    def refuse(self, error: WeightsmithError) -> None:
        self.read("That did not work", lines(remarks(error.problems)))

    def read(self, title: str, content: RenderableType) -> None:
        from ..widgets.dialogs import Reader  # its library would delay the first frame

        self.app.push_screen(Reader(title, content))

    def action_help(self) -> None:
        colours = key_row([("f3", "Dark, light, or the terminal's own colours")])
        parts = [part for part in (lines(self.explanation), self.detail, glossary(self.TERMS), colours) if part]
        self.read("Help", Group(*(piece for part in parts for piece in (part, ""))))

    def action_back(self) -> None:
        pass

    def leave(self) -> None:
        self.app.exit()
