"""What runs in the wizard's child process: a chat, a test, a server or an upload. `child.py` starts it.

The two processes exchange pickled values over a socket pair that nobody else has. When the wizard closes its end, or
dies, the task is interrupted as by Ctrl+C, so that it cleans up after itself.
"""

import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

import weightsmith
from weightsmith import HubAccess, Problem, WeightsmithError
from weightsmith.frontend import first_line

_SECONDS_TO_CLEAN_UP = 30


@dataclass(frozen=True)
class Finished:
    """The task has ended well."""

    value: Any


@dataclass(frozen=True)
class Trouble:
    """The task has failed, or a chat has refused one prompt."""

    problems: tuple[Problem, ...]
    is_final: bool = True


@dataclass(frozen=True)
class Ready:
    """A chat waits for a prompt, or a server for requests."""

    curl: str = ""


@dataclass(frozen=True)
class Say:
    """The user's turn in a chat."""

    kind: Literal["prompt", "stop", "reset"]
    text: str = ""


def received(connection: socket.socket) -> Iterator[Any]:
    """Yield what the other process sends, until it hangs up."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), connection.makefile("rb") as stream:
        while True:
            yield pickle.load(stream)


class Link:
    """The child's end of the connection."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for value in received(self._connection):
            self.inbox.put(value)
        signal.alarm(_SECONDS_TO_CLEAN_UP)  # which ends the process, should a library swallow the interruption
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def send(self, value: object) -> None:
        with self._sending, suppress(OSError):  # the wizard has hung up, and the interruption is on its way
            self._connection.sendall(pickle.dumps(value))


Task = Callable[[Link], object]


def chat(folder: Path, access: HubAccess, link: Link) -> None:
    conversation = weightsmith.chat(folder, access=access, on_event=link.send)
    link.send(Ready())
    while said := link.inbox.get():
        if said.kind == "reset":
            conversation.reset()
        elif said.kind == "prompt":
            try:
                for answers in conversation.ask(said.text):
                    link.send(answers)
                    if not link.inbox.empty():  # during an answer, the screen sends only "stop"
                        break
            except weightsmith.Refused as error:
                link.send(Trouble(error.problems, is_final=False))
            link.send(Ready())


def evaluate(
    folder: Path, tasks: str, include: Path | None, limit: int | None, access: HubAccess, link: Link
) -> object:
    return weightsmith.evaluate(folder, tasks, include_path=include, limit=limit, access=access, on_event=link.send)


def serve(plan: "weightsmith.ServePlan", link: Link) -> None:
    with weightsmith.serve(plan, on_event=link.send) as server:
        link.send(Ready(server.curl))
        server.wait()


def push(folder: Path, repository: str, public: bool, access: HubAccess, link: Link) -> str:
    return weightsmith.push(folder, repository, public=public, access=access, on_event=link.send)


def main() -> None:
    """Run the task that arrives first on the socket whose descriptor is the one argument."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        link = Link(socket.socket(fileno=int(sys.argv[1])))
        try:
            link.send(Finished(link.inbox.get()(link)))
        except WeightsmithError as error:
            link.send(Trouble(error.problems))
        except Exception as error:
            cause = f"Unexpected {type(error).__name__}: {first_line(error)}."
            link.send(Trouble((Problem(cause, "The same as a command, with --traceback, shows the details."),)))
