"""Starts an output's runtime on localhost, and waits until it answers."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx2

from ..errors import Failed, Refused
from ..events import Listener, Notice, Progress, ignore
from ..files import state_folder
from .serve_plan import ServePlan, plan_serving
from .server_log import last_line, root_cause

_POLL_SECONDS, _SECONDS_TO_ANSWER, _SECONDS_TO_STOP = 0.25, 5, 20


class Server:
    """A running server. As a context manager, it is stopped on leaving."""

    def __init__(self, plan: ServePlan) -> None:
        assert plan.program
        self.plan, self.url, self.curl = plan, plan.url, plan.curl()
        self.log_path = state_folder() / "servers" / f"port-{plan.port}.log"
        self._was_stopped = False
        # A runtime compiles kernels with the tools of its own environment.
        path = os.pathsep.join([str(plan.program.parent), os.environ.get("PATH", os.defpath)])
        try:
            self.log_path.parent.mkdir(parents=True, exist_ok=True)
            with self.log_path.open("wb") as log:
                self._process = subprocess.Popen(
                    [plan.program, *plan.words[1:]],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"PATH": path},
                    start_new_session=True,  # so that its workers can be stopped with it
                )
        except OSError as error:
            cause = f"Cannot start {plan.runtime}: {error.filename or plan.program}: {error.strerror}."
            raise Refused(cause, "Mend that, or name another with --program.") from error

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> None:
        """Blocks until the server ends. It raises `Failed` if that was by an error, and not by `stop`."""
        if self._process.wait() and not self._was_stopped:
            raise self._failure("ended")

    def stop(self) -> None:
        """Stops the server and its workers. It may be called from any thread, and more than once."""
        if self._was_stopped:
            return
        self._was_stopped = True
        try:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._process.pid, signal.SIGTERM)
                self._process.wait(_SECONDS_TO_STOP)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self, listen: Listener) -> None:
        """Blocks until the server answers, and reports its log's last line meanwhile."""
        with httpx2.Client(base_url=self.url, timeout=_SECONDS_TO_ANSWER, trust_env=False) as client:
            while not self._answers(client):
                if not self.is_running:
                    raise self._failure("ended before it answered")
                listen(Progress("start", 0, 1, last_line(self.log_path) or f"waiting for {self.plan.runtime}"))
                time.sleep(_POLL_SECONDS)
        listen(Progress("start", 1, 1))

    def _answers(self, client: httpx2.Client) -> bool:
        """Whether it is ready. SGLang lists its model while it still warms up, but says so on /health."""
        try:
            health, models = client.get("/health"), client.get("/v1/models")
        except httpx2.HTTPError:
            return False
        with suppress(ValueError, LookupError, TypeError):
            self.curl = self.plan.curl(str(models.json()["data"][0]["id"]))
        return health.is_success or (models.is_success and not health.is_server_error)

    def _failure(self, what: str) -> Failed:
        said = f' It said "{cause}".' if (cause := root_cause(self.log_path)) else ""
        ended = f"{self.plan.runtime} {what}, with exit code {self._process.returncode}.{said}"
        return Failed(ended, f"Its whole log is {self.log_path}.")


def serve(output: str | Path | ServePlan, *, on_event: Listener = ignore) -> Server:
    """Starts a server for a folder or a plan, and returns once it answers. If `on_event` raises, it is stopped."""
    plan = output if isinstance(output, ServePlan) else plan_serving(output)
    if plan.problem:
        raise Refused.because([plan.problem])
    server = Server(plan)
    try:
        on_event(Notice(f"Started {plan.command}"))
        on_event(Notice(f"Its log is {server.log_path}."))
        server.wait_until_ready(on_event)
    except BaseException:
        server.stop()
        raise
    return server
