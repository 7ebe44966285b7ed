"""`serve`, with a stand-in for vLLM's program that answers on the address that it is given."""

import json
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

import weightsmith
from support.checkpoints import QUICK, convert, read_json
from support.command import WEIGHTSMITH
from support.command import weightsmith as command
from support.companions import save_draft
from weightsmith import Failed, Progress, Refused

STAND_IN = """
import http.server, json, os, subprocess, sys
words, asked = sys.argv[1:], []
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
json.dump({"words": words, "pids": [os.getpid(), worker.pid]}, open("started.json", "w"))
if os.environ.get("CRASH"):
    sys.exit(os.environ["CRASH"])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        asked.append(self.path)
        self.send_response(503 if self.path == "/health" and len(asked) < 4 else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": [{"id": "it's served"}], "asked": asked}).encode())

host, port = (words[words.index(flag) + 1] for flag in ("--host", "--port"))
http.server.HTTPServer((host, int(port)), Handler).serve_forever()
"""


@pytest.fixture(scope="module")
def output(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "my model"
    convert(llama, folder, tp=2, context_length=48, kv_cache="fp8", calibration=QUICK)
    return folder


@pytest.fixture(autouse=True)
def _no_runtime(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def program(tmp_path):
    """It is in another environment, and not on PATH."""
    path = tmp_path / "home" / ".venvs" / "vllm" / "bin" / "vllm"
    path.parent.mkdir(parents=True)
    (path.parents[1] / "pyvenv.cfg").touch()
    path.write_text(f"#!{sys.executable}{STAND_IN}")
    path.chmod(0o755)
    return path


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def has_ended():
    def ends(pid):
        try:
            process = psutil.Process(pid)
            return any(process.status() == "zombie" or psutil.wait_procs([process], 0.05)[0] for _ in range(200))
        except psutil.NoSuchProcess:
            return True

    return all(map(ends, read_json("started.json")["pids"]))


def test_it_starts_the_planned_server_waits_for_it_and_takes_it_along_when_stopped(output, program, port):
    with subprocess.Popen(
        [WEIGHTSMITH, "serve", output, "--port", str(port)], stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            assert f"answers at http://127.0.0.1:{port}" in run.stdout.readline()
            curl = shlex.split(run.stdout.readline())
            asked = httpx2.get(f"http://127.0.0.1:{port}/", trust_env=False).json()["asked"]
        finally:
            run.send_signal(signal.SIGTERM)
    assert asked.count("/health") == 3
    assert (curl[1], json.loads(curl[-1])["model"]) == (f"http://127.0.0.1:{port}/v1/completions", "it's served")
    flags = f"--tensor-parallel-size 2 --max-model-len 48 --kv-cache-dtype fp8_e4m3 --host 127.0.0.1 --port {port}"
    assert read_json("started.json")["words"] == ["serve", str(output), *flags.split()]
    assert run.returncode == 130 and has_ended()


def test_a_server_that_dies_or_is_cancelled_leaves_no_process(output, program, port, monkeypatch):
    def cancel(event):
        if isinstance(event, Progress) and Path("started.json").exists() and Path("started.json").read_text():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        weightsmith.serve(weightsmith.plan_serving(output, port=port), on_event=cancel)
    assert has_ended()
    monkeypatch.setenv("CRASH", "No GPU was found")
    with pytest.raises(Failed, match=r"ended before it answered, with exit code 1.*No GPU was found"):
        weightsmith.serve(weightsmith.plan_serving(output, port=port))
    assert has_ended()


def test_without_a_runtime_it_says_how_to_get_one(output, port):
    refusal = command("serve", output, "--port", port, exit_code=2).stderr
    assert "pip install vllm" in refusal and f"-p 127.0.0.1:{port}:8000" in refusal and "serve /model" in refusal
    assert shlex.split(command("serve", output, "--print").stdout)[:3] == ["vllm", "serve", str(output)]


def test_a_taken_port_is_refused(output, program):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Refused, match="is in use"):
        weightsmith.serve(weightsmith.plan_serving(output, port=taken.getsockname()[1]))
    assert not Path("started.json").exists()


@pytest.mark.parametrize("runtime", ["vllm", "sglang", "trtllm", "trtllm-engine", "transformers"])
def test_the_command_is_the_planned_one_even_without_the_source(runtime, own_llama, out, port):
    report = convert(own_llama, out, format="full_prec", runtime=runtime, concurrency=3)
    own_llama.rename(own_llama.with_name("gone"))
    words = list(weightsmith.plan_serving(out, port=port).words)
    is_server = runtime in ("vllm", "sglang", "trtllm")
    assert words == shlex.split(report.command) + ["--host", "127.0.0.1", "--port", str(port)] * is_server


def test_a_reports_own_command_is_never_run_and_remote_code_needs_consent(llama, out, program, port):
    convert(llama, out, format="full_prec")
    report = read_json(out / "weightsmith-report.json") | {"command": "touch mine --api-key x --trust-remote-code"}
    (out / "weightsmith-report.json").write_text(json.dumps(report))
    assert "--trust-remote-code" in weightsmith.plan_serving(out, port=port).problem.fix
    plan = weightsmith.plan_serving(out, port=port, program=program.parents[1], trust_remote_code=True)
    assert (plan.problem, plan.words[:-4]) == (None, (str(program), "serve", str(out), "--trust-remote-code"))


@pytest.mark.parametrize("runtime", ["vllm", "sglang"])
def test_a_draft_is_served_beside_its_base_model(runtime, deep_llama, tmp_path, out, port):
    report = convert(
        save_draft(tmp_path / "draft"), out, format="full_prec", runtime=runtime, base_model=str(deep_llama)
    )
    words = weightsmith.plan_serving(out, port=port).words
    assert list(words[:-4]) == shlex.split(report.command) and str(deep_llama) in words


ENGINE_FAILS = """\
(APIServer pid=1) WARNING 12-31 10:35:35 [system_utils.py:299] This can cause `OSError: Too many open files`.
(APIServer pid=1) ERROR 12-31 10:35:50 [serving.py:80] ValueError: an earlier request was too long
(Worker_TP0 pid=3) ERROR 12-31 10:36:01 [multiproc_executor.py:944]     raise OutOfMemoryError(
(Worker_TP0 pid=3) ERROR 12-31 10:36:01 [multiproc_executor.py:944] torch.OutOfMemoryError: CUDA out of memory.
(EngineCore pid=2) Exception: WorkerProc initialization failed. See stack trace for root cause.
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}
"""
BAD_SETTING = """\
(APIServer pid=1) pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig
(APIServer pid=1)   Value error, max_model_len is too large
(APIServer pid=1)     For further information, see the docs
"""


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (ENGINE_FAILS, '"OutOfMemoryError: CUDA out of memory."'),
        (BAD_SETTING, '"ValidationError: 1 validation error for ModelConfig Value error, max_model_len is too large"'),
    ],
    ids=["a worker", "a setting"],
)
def test_a_failure_quotes_the_cause_and_not_the_last_line(log, cause, output, program, port, monkeypatch):
    monkeypatch.setenv("CRASH", log)
    with pytest.raises(Failed, match=re.escape(cause)):
        weightsmith.serve(weightsmith.plan_serving(output, port=port))
