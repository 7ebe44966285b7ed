"""The command `weightsmith chat`."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

import weightsmith
from weightsmith import Answers, Notice, Refused
from weightsmith.frontend import DEFAULT_ANSWER_TOKENS
from weightsmith.wording import printable

from ... import options
from ..output import print_error, print_json, print_notice, print_text, progress_display

_NEW, _QUIT = "/new", ("/quit", "/exit")
_QUOTED_LETTERS = 30


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--prompt", metavar="TEXT", help="Answer this and exit. Without it, each line of input is a prompt.")
@click.option(
    "--max-tokens",
    metavar="N",
    type=click.IntRange(min=1),
    default=DEFAULT_ANSWER_TOKENS,
    help=f"The most tokens in an answer. Default: {DEFAULT_ANSWER_TOKENS}.",
)
@options.source
@options.device
@options.hub
@options.reporting
def chat(folder: str, prompt: str | None, max_tokens: int, device: str | None, as_json: bool, **given: Any) -> int:
    """Ask a checkpoint and its source, and see both answers."""
    access, source = options.take_access(given), options.take_source(given)
    if as_json and prompt is None:
        raise Refused("--json prints the answers to one prompt.", "Add --prompt TEXT.")
    if prompt is not None and not prompt.strip():
        raise Refused("The prompt is empty.", "Give a question, or the start of a text.")
    with progress_display() as show:
        conversation = weightsmith.chat(folder, source=source, device=device, access=access, on_event=show)
    if prompt is None:
        _converse(conversation, max_tokens)
    elif as_json:
        print_json(deque(conversation.ask(prompt, max_tokens), 1)[0].as_json())
    else:
        _show(conversation.ask(prompt, max_tokens))
    return 0


def _converse(conversation: weightsmith.Conversation, max_tokens: int) -> None:
    """Answer each line of input. At a terminal, a refused prompt or Ctrl+C ends only that turn."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives input() editing and a history
        print_notice(Notice(f"Type a prompt. {_NEW} starts afresh, Ctrl+C stops an answer, and Ctrl+D leaves."))
    with suppress(EOFError):
        while (line := input("\n> " if is_typed else "").strip()) not in _QUIT:
            try:
                if line == _NEW:
                    conversation.reset()
                elif line:
                    _show(conversation.ask(line, max_tokens))
            except (Refused, KeyboardInterrupt) as error:
                if not is_typed:
                    raise
                print_error(str(error))


def _show(stream: Iterator[Answers]) -> None:
    """Show the answers side by side as they grow, or into a pipe one after the other."""
    from rich.live import Live

    console = Console()
    if console.is_terminal:
        with Live(console=console, refresh_per_second=8) as live:
            for answers in stream:
                live.update(_side_by_side(answers))
    else:
        answers = deque(stream, 1)[0]
        print_text(f"Source:\n{answers.source}\n\nResult:\n{answers.result}\n")
    print_text(_remark(answers))


def _side_by_side(answers: Answers) -> Table:
    table = Table(box=None, expand=True, pad_edge=False, padding=(0, 2))
    for title in ("Source", "Result"):
        table.add_column(title, ratio=1, overflow="fold")
    table.add_row(*(_marked(text, answers.first_difference) for text in (answers.source, answers.result)))
    return table


def _marked(text: str, place: int | None) -> Text:
    """The text, with a mark where it parts from the other, and in another colour from there."""
    if place is None:
        return Text(printable(text))
    return Text.assemble(printable(text[:place]), ("»", "reverse yellow"), (printable(text[place:]), "yellow"))


def _remark(answers: Answers) -> str:
    place, cut = answers.first_difference, " They were cut short; see --max-tokens." * answers.was_cut
    if place is None:
        return f"The answers are the same.{cut}"
    if not place:
        return f"The answers differ from the start.{cut}"
    before = " ".join(answers.source[:place].split())
    return (
        f'The answers first differ after "{"..." * (len(before) > _QUOTED_LETTERS)}{before[-_QUOTED_LETTERS:]}".{cut}'
    )
