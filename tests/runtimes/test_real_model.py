"""A published model with default settings, as a newcomer converts it."""

import shlex
import shutil
import socket
import subprocess
import time

import httpx2
import pytest

import weightsmith
from support.models import SMOLLM2

from .check import check, replanned

pytestmark = pytest.mark.hub
SECONDS_TO_START = 600


def test_vllm_loads_it_with_the_kl_of_the_report(loader_of, out):
    loader = loader_of("vllm")
    weightsmith.convert(weightsmith.Recipe(model=SMOLLM2), out)
    outcome = check(loader, out, replanned(out))
    print(outcome)
    assert not outcome.faults, str(outcome)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("vllm"), reason="needs a full installation of vLLM on the PATH")
def test_the_printed_command_starts_a_server_that_answers(out):
    report = weightsmith.convert(weightsmith.Recipe(model=SMOLLM2), out)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = subprocess.Popen([*shlex.split(report.command), "--host", "127.0.0.1", "--port", str(port)], cwd=out)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=120, trust_env=False) as client:
            question = {"role": "user", "content": "What is the capital of France?"}
            request = {"model": served_model(client, server), "messages": [question], "temperature": 0}
            answer = client.post("/chat/completions", json=request | {"max_tokens": 32}).raise_for_status().json()
    finally:
        server.terminate()
        server.wait()
    assert "Paris" in answer["choices"][0]["message"]["content"]


def served_model(client, server):
    """Wait until the server is up, and return the name that it gives the model."""
    deadline = time.monotonic() + SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        try:
            return client.get("/models").raise_for_status().json()["data"][0]["id"]
        except httpx2.HTTPError:
            time.sleep(1)
    pytest.fail(f"The server did not start; its exit code is {server.poll()}.")
