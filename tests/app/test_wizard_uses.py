"""Chatting with a finished checkpoint, and testing, serving and uploading it, from the report and the list of jobs."""

import shutil
import sys
import threading
from collections import deque
from pathlib import Path

import httpx2
import psutil
import pytest

import weightsmith
from support.checkpoints import convert, read_json
from support.children import running_children
from support.pilot import drive
from support.simulated import RecordedJob
from support.tasks import save_capitals_task
from support.writable_hub import TOKEN, WritableHub
from weightsmith.events import Ended
from weightsmith_app.wizard import child

pytestmark = pytest.mark.usefixtures("bare_machine")
WHICH = shutil.which  # which `bare_machine` replaces
SERVER = """
import http.server, os, sys
open("pid", "w").write(str(os.getpid()))
if os.path.exists("crash"):
    sys.exit("No [/GPU] was found")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"data": [{"id": "served-name"}]}')

http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture
def job(llama, out, monkeypatch):
    """A finished job."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    convert(llama, out, format="int4_wo")
    report = read_json(out / "weightsmith-report.json") | {"output": str(out)}
    record = RecordedJob(model=str(llama), format="int4_wo", output=str(out))
    yield record.tells(Ended("done", 0, report=report)).dies().job
    for thread in threading.enumerate():
        if thread.name == child.__name__:
            thread.join(60)
            assert not thread.is_alive(), "a child process has outlived the wizard"


def test_a_chat_shows_both_answers_with_their_first_difference_and_survives_a_refusal(job, out):
    prompt = "[/b] the sea"
    expected = deque(weightsmith.chat(out).ask(prompt), 1)[0]
    assert expected.first_difference is not None

    async def script(user):
        await user.sees("c Chat", "t Test", "s Serve", "p Push")
        await user.presses("c")
        await user.answers(prompt)  # while the models still load
        await user.sees("marks the first difference")
        assert user.app.screen._turns == [expected]
        await user.presses(*["up"] * 4)
        await user.sees(f"You: {prompt}", "Source: the original Result: converted to int4_wo")
        assert "".join(user.rows).count("»") >= 2
        await user.answers("sea " * 200)
        await user.sees("the model reads at most 64", "Ready for your question")
        await user.presses("ctrl+u")
        running_children("child_tasks")[0].suspend()  # or it would finish before the key
        await user.answers("the river")
        await user.presses("escape")
        running_children("child_tasks")[0].resume()
        await user.sees("You stopped these answers")
        await user.presses("ctrl+n")
        assert "You:" not in user.text
        running_children("child_tasks")[0].kill()
        await user.sees("usually a lack of memory")
        await user.presses("escape")
        await user.sees("What next?")

    drive(job, script)


def test_a_test_is_cancelled_and_then_scored_and_the_report_shows_it(job, out, tmp_path):
    folder = save_capitals_task(tmp_path / "tasks")

    async def script(user):
        await user.sees("What next?")
        await user.presses("t")
        await user.chooses("Your own tests")
        await user.answers("absent")
        await user.sees("is not a folder that holds .yaml files")
        await user.presses("ctrl+u")
        await user.answers(str(folder))
        await user.chooses("How many questions")
        await user.answers("12")
        await user.chooses("capitals")
        await user.sees("loading libraries")
        await user.presses("escape")
        await user.waits(lambda: not running_children("child_tasks"))
        assert not read_json(out / "weightsmith-report.json")["tasks"]
        await user.chooses("capitals")
        await user.sees("Task Metric Questions Source Result Recovery", seconds=600)
        score = read_json(out / "weightsmith-report.json")["tasks"]["capitals"]
        assert f"capitals acc 12 {score['source']:.4f} {score['result']:.4f}" in user.text
        await user.presses("enter")
        await user.sees("Your tests On capitals")

    drive(job, script)


def test_a_missing_runtime_gets_its_install_lines_and_one_that_is_found_serves_until_escape(job, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", WHICH)
    for name in ("HOME", "PATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.setenv(name, str(tmp_path / "nothing"))
    program = tmp_path / "a server"
    program.write_text(f"#!{sys.executable}{SERVER}")
    program.chmod(0o755)
    Path("crash").touch()

    async def script(user):
        await user.settles()
        await user.points_at("done")
        await user.presses("s")
        await user.sees("vLLM is not installed", "pip install vllm", "docker run")
        await user.presses("w")
        await user.answers(str(program))
        await user.sees("vLLM is not running", "No [/GPU] was found")
        Path("crash").unlink()
        await user.presses("enter")
        await user.sees("vLLM answers at", "curl")
        await user.presses("1")
        assert "served-name" in user.app.clipboard
        assert httpx2.get(user.app.clipboard.split()[1], trust_env=False).is_success
        await user.presses("escape")
        await user.sees("> done")
        await user.waits(lambda: not psutil.pid_exists(int(Path("pid").read_text())))

    drive(None, script)


@pytest.fixture
def writable_hub(job, tmp_path, monkeypatch):
    with WritableHub() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        for name, value in (settings | {"HF_HUB_DISABLE_XET": "1"}).items():
            monkeypatch.setenv(name, value)
        yield server
        server.shutdown()


def test_an_upload_lists_its_files_asks_first_and_is_private(job, out, writable_hub):
    own = {path.name: path.read_bytes() for path in out.iterdir()}
    (out / "notes.txt").write_text("mine")

    async def script(user):
        await user.sees("What next?")
        await user.presses("p")
        await user.sees("private", *own, "Not sent: notes.txt")
        await user.presses("enter", "enter")  # the first answer sends nothing
        await user.chooses("Name")
        await user.answers("a/b/c")
        await user.sees("cannot be the name of a repository")
        await user.chooses("Name")
        await user.answers("me/tiny")
        await user.presses("enter", "down", "enter")
        await user.sees("needs a Hub token", "Esc goes back")
        assert not writable_hub.requests
        await user.presses("escape")
        await user.chooses("Hub token")
        await user.answers(TOKEN)
        await user.presses("enter", "down", "enter")
        await user.sees(f"{writable_hub.url}/me/tiny", "It is private")
        await user.presses("enter")
        await user.sees("What next?")

    drive(job, script)
    assert (writable_hub.repositories["me/tiny"].private, writable_hub.repositories["me/tiny"].files) == (True, own)


def test_a_folder_that_is_gone_gets_one_message_and_another_format_can_be_chosen(job, out):
    shutil.rmtree(out)

    async def script(user):
        await user.sees("What next?")
        for key in "sp":
            await user.presses(key)
            await user.sees("is not a folder")
            await user.presses("escape")
        await user.presses("f")
        await user.sees("How should the weights")
        assert user.app.screen.list.current.value.recipe.format == "int4_wo"

    drive(job, script)
