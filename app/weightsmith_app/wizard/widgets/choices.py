"""The list of choices that most screens show, and its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType
from rich.text import Text
from textual import events
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from ...drawing import ACCENT, BAD, FAINT, GOOD, Words, joined, plain, table_rows

_TYPED_AHEAD = {"up": "cursor_up", "down": "cursor_down", "home": "first", "end": "last", "enter": "select"}
_MARKS, _NARROWEST_CELL = 3, 16  # in columns


@dataclass(frozen=True)
class Choice:
    """One row of a list: its cells, what choosing it does, and what is shown while the cursor is on it."""

    cells: Sequence[Words]
    act: Callable[[], Any] | None = None  # None for a heading
    explanation: Sequence[Words] = ()
    problems: Sequence[object] = ()  # why it cannot be chosen
    warnings: Sequence[str] = ()
    detail: tuple[str, RenderableType] | None = None  # the title and content of the side pane of a wide terminal
    is_default: bool = False
    is_recommended: bool = False
    value: Any = field(default=None, compare=False)


class ChoiceList(OptionList):
    """A list that marks its cursor in text, and wraps a row that is too long for it.

    The cursor can reach unavailable rows, to show why they are so.
    """

    def __init__(self) -> None:
        super().__init__(compact=True, markup=False)
        self.choices: Sequence[Choice] = ()
        self._rows: list[Text] = []
        self._marked: int | None = None
        self._width = 0  # that the rows are wrapped to
        self._early_keys: list[str] = []

    def on_key(self, event: events.Key) -> None:
        """Keep the keys that are pressed before there are any rows, for `replay_keys`."""
        if not self.choices and event.key in _TYPED_AHEAD:
            self._early_keys.append(event.key)
            event.stop()

    def on_resize(self) -> None:
        if (width := self.size.width - _MARKS - 1) != self._width:  # the last column is the scrollbar's
            self._width = width
            for index in range(self.option_count):
                self.replace_option_prompt_at_index(index, self._row(index))
        self.call_after_refresh(self.scroll_to_highlight)

    def replay_keys(self, *, is_wanted: bool) -> None:
        keys, self._early_keys = self._early_keys, []
        for key in keys if is_wanted else ():
            getattr(self, f"action_{_TYPED_AHEAD[key]}")()

    @property
    def current(self) -> Choice | None:
        return None if self.highlighted is None else self.choices[self.highlighted]

    def fill(self, choices: Sequence[Choice], heading: Sequence[str] = (), right: Sequence[int] = ()) -> Text:
        """Show these choices, and return the heading aligned to their columns."""
        top, *self._rows = table_rows([heading, *(choice.cells for choice in choices)], right)
        self.choices, self._marked = choices, None
        self.set_options(Option(self._row(i), disabled=not choice.act) for i, choice in enumerate(choices))
        ranks = [(not choice.act, not choice.is_default, bool(choice.problems)) for choice in choices]
        self.highlighted = ranks.index(min(ranks)) if ranks else None
        top.stylize(FAINT)
        return joined("   ", top)

    def _row(self, index: int) -> Text:
        choice, row, is_marked = self.choices[index], self._wrapped(index), index == self._marked
        if not choice.act:
            return row
        if choice.problems and not is_marked:
            row.stylize(FAINT)
        mark = ("x", BAD) if choice.problems else ("*", f"bold {GOOD}") if choice.is_recommended else (" ", "")
        return joined((">" if is_marked else " ", f"bold {ACCENT}"), mark, " ", row)

    def _wrapped(self, index: int) -> Text:
        """Return a row, with what does not fit on further lines under its last cell."""
        row = self._rows[index].copy()
        if row.cell_len <= self._width or self._width < _NARROWEST_CELL:
            return row
        start = len(row) - len(plain(self.choices[index].cells[-1]))
        if self._width - row[:start].cell_len < _NARROWEST_CELL:
            start = 0
        indent = row[:start].cell_len
        pieces = row[start:].wrap(self.app.console, self._width - indent)
        return row[:start] + Text("\n" + " " * (_MARKS + indent)).join(pieces)

    def watch_highlighted(self, highlighted: int | None) -> None:
        before, self._marked = self._marked, highlighted
        for index in {before, highlighted}:
            if index is not None and index < self.option_count:
                self.replace_option_prompt_at_index(index, self._row(index))
        super().watch_highlighted(highlighted)
        if highlighted == 1 and not self.choices[0].act:
            self.scroll_home(animate=False)


def heading(text: str) -> Choice:
    return Choice([plain(text, f"bold {ACCENT}")])
