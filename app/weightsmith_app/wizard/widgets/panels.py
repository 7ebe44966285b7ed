"""The small widgets that screens share: titled panels, a text field and the row of keys."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Input, Static

from weightsmith.wording import printable

from ...drawing import ACCENT, Words, joined, lines, plain

Keys = Sequence[tuple[str, str]]


def key_row(keys: Keys) -> Text:
    return Text("  ").join(joined((key, f"bold {ACCENT}"), f" {meaning}") for key, meaning in keys)


class Panel(VerticalScroll, can_focus=False):
    """A box with a title."""

    def __init__(self, title: str, *children: Widget, id: str | None = None, classes: str = "") -> None:
        super().__init__(*children, id=id, classes=classes)
        self.retitle(title)

    def retitle(self, title: str, subtitle: str | None = None) -> None:
        self.border_title = Content(printable(title))
        if subtitle is not None:
            self.border_subtitle = Content(printable(subtitle))


class TextPanel(Panel):
    """A panel of text. It takes the focus only while it holds more than it shows, so that keys can scroll it."""

    def __init__(self, title: str, content: RenderableType = "", *, id: str | None = None, classes: str = "") -> None:
        super().__init__(title, id=id, classes=classes)
        self._text = Static(content, markup=False)

    def compose(self) -> ComposeResult:
        yield self._text

    def show(self, content: RenderableType) -> None:
        self._text.update(content)

    def allow_focus(self) -> bool:
        return self.max_scroll_y > 0


class Explanation(TextPanel):
    """A panel of paragraphs, with blank lines between them if there is room."""

    _paragraphs: Sequence[Words] = ()

    def explain(self, paragraphs: Sequence[Words]) -> None:
        self._paragraphs = paragraphs
        self.scroll_home(animate=False)
        self.on_resize()

    def on_resize(self) -> None:
        spaced, (width, height) = Text("\n\n").join(map(plain, self._paragraphs)), self.content_size
        has_room = len(spaced.wrap(self.app.console, max(width - 1, 1))) <= height  # less a scrollbar's column
        self.show(spaced if has_room else lines(self._paragraphs))

    def watch_show_vertical_scrollbar(self, is_shown: bool) -> None:
        self.border_subtitle = "f1 shows the rest" if is_shown else None


class Field(Input):
    def __init__(self, value: str = "", placeholder: str = "", *, password: bool = False) -> None:
        super().__init__(printable(value), placeholder, password=password, compact=True)

    def on_mount(self) -> None:
        self.cursor_blink = False  # every blink is a redraw over SSH

    def replace(self, text: str, start: int, end: int) -> None:
        super().replace(printable(text), start, end)  # what is pasted may come from anywhere
