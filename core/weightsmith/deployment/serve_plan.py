"""Works out how an output would be served on this machine. Nothing is started."""

import json
import shlex
import shutil
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Problem, Refused
from ..files import absolute
from ..planning.runtimes.serving import recorded_words
from ..planning.runtimes.support import RUNTIMES
from .environments import find_program
from .records import read_output

HOST, USUAL_PORT = "127.0.0.1", 8000
_PORTS_TRIED, _IN_CONTAINER = 100, "/model"


class _Distribution(NamedTuple):
    package: str
    image: str


# The runtimes that are servers. Each takes --host and --port, and answers OpenAI's API.
_SERVERS = {
    "vllm": _Distribution("vllm", "vllm/vllm-openai:latest"),
    "sglang": _Distribution("sglang", "lmsysorg/sglang:latest"),
    "trtllm": _Distribution("tensorrt_llm", "nvcr.io/nvidia/tensorrt-llm/release:1.2.0"),
}


@dataclass(frozen=True)
class ServePlan:
    """The command that serves an output, and what stands in the way of starting it."""

    folder: Path
    runtime: str  # its title
    words: tuple[str, ...]
    port: int
    problem: Problem | None = None
    program: Path | None = None  # None where the runtime was not found, or is no server
    install: str | None = None  # a shell command, as is `docker`; both are None for a runtime that is no server
    docker: str | None = None
    embeds: bool = False

    @property
    def command(self) -> str:
        return shlex.join(self.words)

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def curl(self, model: str | None = None) -> str:
        """A request to try the server with. `model` is the name that the server gives the model."""
        route, asked = ("completions", {"prompt": "The capital of France is", "max_tokens": 16})
        if self.embeds:
            route, asked = ("embeddings", {"input": "The capital of France"})
        body = json.dumps({"model": model or str(self.folder)} | asked)
        return shlex.join(["curl", f"{self.url}/v1/{route}", "-H", "Content-Type: application/json", "-d", body])

    def as_json(self) -> dict[str, Any]:
        facts = {key: getattr(self, key) for key in ("runtime", "command", "install", "docker")}
        return facts | {"program": self.program and str(self.program), "problem": self.problem and str(self.problem)}


def plan_serving(
    folder: str | Path, *, port: int | None = None, program: str | Path | None = None, trust_remote_code: bool = False
) -> ServePlan:
    """Plans a server on localhost, by default on the first free port from 8000 on. `program` is the runtime's own."""
    path = absolute(folder)
    recipe, report = read_output(path)
    facts = next((facts for name, facts in RUNTIMES.items() if name == report.runtime), None)
    if facts is None:
        raise Refused(f"No runtime is known to load {path}.", "Convert the model again with --runtime vllm.")
    if port is not None and not 0 < port < 2**16:
        raise Refused(f"There is no port {port}.", "Give one from 1 to 65535.")
    port = port or next(filter(_is_free, range(USUAL_PORT, USUAL_PORT + _PORTS_TRIED)), USUAL_PORT)
    words = recorded_words(facts, recipe, report, str(path))
    if (distribution := _SERVERS.get(facts.name)) is None:
        cause = f"{path} was made for {facts.title}, which has no server that weightsmith starts."
        return ServePlan(path, facts.title, tuple(words), port, Problem(cause, f"Go on with: {shlex.join(words)}"))

    found = _named_program(program, facts.command) if program else find_program(facts.command, outside=path)
    environment = f"~/.venvs/{facts.name}"
    install = f"python3 -m venv {environment} && {environment}/bin/pip install {distribution.package}"
    docker = _docker(path, recorded_words(facts, recipe, report, _IN_CONTAINER), distribution.image, port)
    problem = None
    if not found:
        problem = Problem(f"{facts.title} was not found.", "Install it, or say where it is with --program.")
    elif set(facts.flags.get("remote_code", ())) & set(words) and not trust_remote_code:
        cause = f"{facts.title} would run the publisher's Python code in {path}."
        problem = Problem(cause, "Read it, and add --trust-remote-code.")
    elif "PATH_OF_BASE_MODEL" in words:
        problem = Problem("The draft's base model is not on this machine.", "Add --print, and fill in its path.")
    elif not _is_free(port):
        problem = Problem(f"Port {port} is in use, or not yours to take.", "Choose another with --port.")
    is_on_path = found is None or str(found) == shutil.which(facts.command)
    started = (words[0] if is_on_path else str(found), *words[1:], "--host", HOST, "--port", str(port))
    embeds = bool(report.quality and report.quality.cosine) or bool(set(facts.flags.get("embedding", ())) & set(words))
    return ServePlan(path, facts.title, started, port, problem, found, install, docker, embeds)


def _named_program(program: str | Path, name: str) -> Path:
    """The program that the user gave, as itself or as its environment. A link stays one, since it tells the latter."""
    path = Path(program).expanduser().absolute()
    if found := shutil.which(path / "bin" / name if path.is_dir() else path):
        return Path(found)
    raise Refused(f"{path} is neither a program nor an environment that has {name}.", f"Give the path of {name}.")


def _docker(folder: Path, words: list[str], image: str, port: int) -> str:
    """The server listens on all of the container's addresses, and Docker passes on only those from localhost."""
    source = f"source={folder}"
    source = '"{}"'.format(source.replace('"', '""')) if {",", '"'} & set(source) else source  # Docker reads it as CSV
    options = ["--rm", "--gpus", "all", "--ipc=host", "-p", f"{HOST}:{port}:{USUAL_PORT}"]
    options += ["--mount", f"type=bind,{source},target={_IN_CONTAINER},readonly", "--entrypoint", words[0]]
    return shlex.join(["docker", "run", *options, image, *words[1:], "--host", "0.0.0.0", "--port", str(USUAL_PORT)])


def _is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True
