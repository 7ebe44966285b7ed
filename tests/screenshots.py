"""Drive the wizard through a real conversion of the demo model, and save each screen in screenshots/."""

import asyncio
import os
import re
import tempfile
from pathlib import Path

import resvg_py

from support.pilot import enter_until, until
from weightsmith import HubAccess
from weightsmith_app.wizard.app import Wizard

FOLDER = Path(__file__).parents[1] / "screenshots"
QUESTIONS = {
    "architecture": "This is what the model is",
    "runtime": "What will serve",
    "format": "How should the weights",
    "review": "Ready to convert",
}


def save(app, name):
    # The exported file names a web font, without which no text is drawn at all.
    svg = re.sub(r"font-family: [^;]+;", 'font-family: "DejaVu Sans Mono";', app.export_screenshot())
    (FOLDER / f"{name}.png").write_bytes(bytes(resvg_py.svg_to_bytes(svg_string=svg)))


async def walk():
    async with Wizard(None, HubAccess()).run_test(size=(80, 24)) as pilot:
        for name, question in QUESTIONS.items():
            await enter_until(pilot, question)
            save(pilot.app, name)
        await pilot.press("enter")
        for name, text in (("run", "layer 18 of"), ("report", "The checkpoint is ready")):
            await until(pilot, text, seconds=900)
            await pilot.pause(0.2)  # for the row of keys
            save(pilot.app, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="models-") as scratch:
        os.chdir(scratch)
        os.environ["XDG_STATE_HOME"] = scratch
        asyncio.run(walk())
