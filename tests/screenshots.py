"""Save the wizard's screens in screenshots/.

One run plans for simulated GPUs. The other is real: it converts the demo model, chats with it, scores it, and uploads
it to a stand-in for the Hub on this machine.
"""

import os
import re
import tempfile
import threading
from pathlib import Path

import pytest
import resvg_py

from support.pilot import drive
from support.published import llama_shaped
from support.tasks import save_capitals_task
from support.writable_hub import TOKEN, WritableHub
from weightsmith_app.wizard.state import DEMO_MODEL

FOLDER = Path(__file__).parents[1] / "screenshots"
STAND_IN = "weightsmith, with a local stand-in for the Hub"


def save(user, name, title="weightsmith"):
    # The exported file names a web font, without which no text is drawn at all.
    svg = re.sub(r"font-family: [^;]+;", 'font-family: "DejaVu Sans Mono";', user.app.export_screenshot(title=title))
    (FOLDER / f"{name}.png").write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))


async def real_conversion(user):
    await user.types(DEMO_MODEL)
    await user.sees("parameters")
    for name, question in (("model", "Which model"), ("format", "How should the weights"), ("review", "Ready to")):
        await user.enters_until(question)
        save(user, name)
    await user.pilot.press("enter")
    await user.waits(lambda: re.search(r"now Convert \S+ [6-9]\d%", user.text), seconds=1800)
    save(user, "run")
    await user.sees("What next?", seconds=1800)
    await user.settles()
    save(user, "report")
    for use in (chat, score, upload):
        await use(user)
        await user.sees("What next?")
    await user.presses("escape")
    save(user, "jobs")


async def chat(user):
    await user.presses("c")
    await user.answers("Why is the sky blue? Answer in two sentences.")
    await user.sees("Ready for your question", seconds=1800)
    await user.settles()
    save(user, "chat")
    await user.presses("escape")


async def score(user):
    await user.presses("t")
    await user.chooses("Your own tests")
    await user.answers(f"./{save_capitals_task(Path('tasks').absolute()).name}")
    await user.chooses("capitals")
    await user.sees("Recovery is", seconds=1800)
    save(user, "score")
    await user.presses("enter")


async def upload(user):
    with WritableHub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        for name, value in settings.items():
            patch.setenv(name, value)
        await user.presses("p")
        save(user, "push", STAND_IN)
        await user.presses("enter", "down", "enter")
        await user.sees("The model is now at", seconds=1800)
        save(user, "uploaded", STAND_IN)
        await user.presses("enter")
        hub.shutdown()


async def simulated_plan(user):
    await user.enters_until("Over how many GPUs")
    await user.points_at("TP 2 x PP 2")
    save(user, "layout")
    await user.chooses("TP 2 x PP 1")
    save(user, "format-wide")
    await user.chooses("INT4 AWQ")
    await user.presses("f3")
    save(user, "method-light")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="models-") as scratch:
        os.chdir(scratch)
        os.environ.update(XDG_STATE_HOME=scratch, WEIGHTSMITH_THEME="dark")
        os.environ.pop("NO_COLOR", None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("WEIGHTSMITH_SIMULATE_GPUS", "8xH100")
            drive(f"./{llama_shaped(Path(scratch), '70B').name}", simulated_plan, (120, 30))
        drive(None, real_conversion)
