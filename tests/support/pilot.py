"""Driving the wizard with keys."""

import asyncio


def text_on(app):
    """What the screen shows, as one line."""
    return " ".join(" ".join(strip.text for strip in app.screen._compositor.render_strips()).split())


async def until(pilot, text, seconds=300):
    async with asyncio.timeout(seconds):
        while text not in text_on(pilot.app):
            await pilot.pause(0.05)


async def enter_until(pilot, text):
    while text not in text_on(pilot.app):
        screen = pilot.app.screen
        await pilot.press("enter")
        async with asyncio.timeout(60):
            while pilot.app.screen is screen:
                await pilot.pause(0.05)
        await pilot.pause()
