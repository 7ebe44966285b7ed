"""Runs a long task in a child process, and passes what it says to a screen.

A thread would not do: it could not be stopped in the middle of an upload or a layer, and the models' memory would stay
taken after a chat.
"""

import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from textual.message_pump import MessagePump

from weightsmith import Problem

from . import child_tasks
from .background import Done
from .child_tasks import Finished, Task, Trouble, received


class Child:
    """A running task. `receive` gets its events and its ending on the screen's thread, until it is cancelled."""

    def __init__(self, screen: MessagePump, task: Task, receive: Callable[[object], None]) -> None:
        self._screen, self._receive, self._is_cancelled = screen, receive, False
        self._connection, self._other_end = socket.socketpair()
        self.send(task)
        threading.Thread(target=self._run, name=__name__, daemon=True).start()

    def send(self, value: object) -> None:
        with suppress(OSError):  # the task has ended, which the screen is about to hear
            self._connection.sendall(pickle.dumps(value))

    def cancel(self) -> None:
        self._is_cancelled = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        with self._connection:
            try:
                process = self._start()
            except OSError as error:
                self._pass_on(Trouble((Problem(f"Cannot start a process: {error.strerror}.", "Free some memory."),)))
                return
            has_ended = False
            for value in received(self._connection):
                has_ended = isinstance(value, Finished) or (isinstance(value, Trouble) and value.is_final)
                self._pass_on(value)
            code = process.wait()
        if not has_ended:
            cause = f"The work was stopped from outside, with exit code {code}."
            self._pass_on(Trouble((Problem(cause, "That is usually a lack of memory: free some, and try again."),)))

    def _start(self) -> subprocess.Popen[bytes]:
        with self._other_end as end:
            return subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {child_tasks.__name__} import main; main()", str(end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[end.fileno()],
                start_new_session=True,  # a closing terminal must not kill it before it has stopped its server
            )

    def _pass_on(self, value: object) -> None:
        if not self._is_cancelled:
            self._screen.post_message(Done(partial(self._deliver, value)))

    def _deliver(self, value: object) -> None:
        if not self._is_cancelled:
            self._receive(value)
