"""Driving the wizard with keys."""

import asyncio
import re

from weightsmith import HubAccess
from weightsmith_app.wizard.app import Wizard
from weightsmith_app.wizard.screens.menu import Menu
from weightsmith_app.wizard.screens.page import Page

SMALL, LARGE = (80, 24), (120, 40)


def drive(start, script, size=SMALL, access=None):
    """Returns the app, once it has closed."""

    async def run():
        async with app.run_test(size=size) as pilot:
            await script(User(pilot))

    app = Wizard(start, access or HubAccess())
    asyncio.run(run())
    return app


def is_busy(page):
    """Whether the screen is about to be replaced, has work in the background, or has yet to show its rows."""
    return page.is_leaving or bool(page.background._latest) or (isinstance(page, Menu) and not page.list.choices)


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def rows(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        """What the screen shows, as one line without the boxes and their scrollbars."""
        return " ".join(re.sub("[▁-▇] │|[│─╭╮╰╯]", " ", " ".join(self.rows)).split())

    @property
    def recipe(self):
        return self.app.state.recipe

    async def waits(self, condition, seconds=120):
        try:
            async with asyncio.timeout(seconds):
                while not condition():
                    await asyncio.sleep(0.03)
        except TimeoutError:
            raise AssertionError("The screen stayed at:\n" + "\n".join(self.rows)) from None

    async def sees(self, *texts, seconds=120):
        await self.waits(lambda: all(text in self.text for text in texts), seconds)

    async def settles(self):
        """Until no screen has work in the background, and all that it found is drawn."""

        def is_idle():
            return not any(is_busy(screen) for screen in self.app.screen_stack if isinstance(screen, Page))

        for _ in range(2):
            await self.waits(lambda: not self.app.is_running or is_idle())
            await self.pilot.pause(0.01)

    async def presses(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settles()

    async def types(self, text):
        """As a paste, which is quicker than keys; it replaces what is selected."""
        from textual.events import Paste

        self.app.post_message(Paste(text))
        await self.pilot.pause(0.01)
        await self.settles()

    async def answers(self, text):
        await self.types(text)
        await self.presses("enter")

    async def enters_until(self, text):
        await self.settles()
        for _ in range(12):
            if text in self.text:
                return
            await self.presses("enter")
        await self.sees(text, seconds=0.1)

    async def points_at(self, text):
        """Puts the cursor on the first row that holds the text."""
        rows = self.app.screen.query_one("ChoiceList")
        rows.highlighted = next(i for i, row in enumerate(rows.options) if text in " ".join(row.prompt.plain.split()))
        await self.settles()

    async def chooses(self, text):
        await self.points_at(text)
        await self.presses("enter")
