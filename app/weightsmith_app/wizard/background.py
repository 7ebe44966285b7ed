"""Runs slow calls in threads, so that the screen keeps answering keys."""

import threading
from collections.abc import Callable
from typing import Any

from textual.message import Message
from textual.message_pump import MessagePump

from weightsmith import Failed, WeightsmithError
from weightsmith.frontend import first_line, preload

# One thread at a time imports the planner: two that import the same packages at once can see a half-made module.
_importing = threading.Lock()


class Done(Message, bubble=False):
    """A message that carries a finished call's result back to the screen's thread."""

    def __init__(self, deliver: Callable[[], None]) -> None:
        super().__init__()
        self.deliver = deliver


class Background:
    """The background calls of one screen. A later call of the same name discards the result of an earlier one.

    The threads are daemons, unlike Textual's workers, so that leaving never waits for a Hub that does not answer.
    """

    def __init__(self, screen: MessagePump) -> None:
        self._screen = screen
        self._latest: dict[str, object] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._latest

    def drop(self, name: str) -> None:
        self._latest.pop(name, None)

    def run(
        self,
        name: str,
        call: Callable[[], Any],
        then: Callable[[Any], Any],
        otherwise: Callable[[WeightsmithError], Any],
        delay: float = 0,
    ) -> None:
        """Run `call` in a thread, and pass its result to `then` or its error to `otherwise` on the screen's thread.

        It starts after `delay` seconds, unless it has been replaced by then, which debounces typing.
        """
        ticket = self._latest[name] = object()

        def deliver(receive: Callable[[Any], Any], outcome: object) -> None:
            if self._latest.get(name) is ticket:
                del self._latest[name]
                receive(outcome)

        def work() -> None:
            if self._latest.get(name) is not ticket:
                return
            try:
                with _importing:
                    preload()
                receive, outcome = then, call()
            except Exception as error:
                receive, outcome = otherwise, _explained(error)
            self._screen.post_message(Done(lambda: deliver(receive, outcome)))

        thread = threading.Timer(delay, work)
        thread.name, thread.daemon = __name__, True
        thread.start()


def _explained(error: Exception) -> WeightsmithError:
    if isinstance(error, WeightsmithError):
        return error
    cause = f"Unexpected {type(error).__name__}: {first_line(error)}."
    return Failed(cause, "'weightsmith plan MODEL --traceback' shows the details; please report it.")
