"""The three themes: dark, light, and the terminal's own. Text uses only ANSI colour names, which each one defines."""

import os

from rich.terminal_theme import TerminalTheme
from textual.theme import BUILTIN_THEMES, Theme

_DARK = ("#14161b", "#f47c7c", "#8fd694", "#eec170", "#82aaff", "#c9a0f0", "#6cc9e0", "#dcdfe6")
_LIGHT = ("#fbfaf7", "#b3261e", "#1a6b32", "#8a5a00", "#1f4fbf", "#7a3bb0", "#0b6478", "#1e2128")


def _theme(name: str, colours: tuple[str, ...], surface: str, line: str, cursor: str, *, dark: bool) -> Theme:
    background, red, green, yellow, blue, _, cyan, foreground = colours
    variables = {"line": line, "cursor": cursor, "cursor-style": "bold", "scrollbar": line}
    variables |= {"scrollbar-background": background, "block-hover-background": surface}
    return Theme(
        name, cyan, blue, yellow, red, green, cyan, foreground, background, surface, dark=dark, variables=variables
    )


def _palette(colours: tuple[str, ...]) -> TerminalTheme:
    triples = [(int(colour[1:3], 16), int(colour[3:5], 16), int(colour[5:], 16)) for colour in colours]
    return TerminalTheme(triples[0], triples[-1], triples)


# It sets no background and no shade of grey, so it reads on any terminal, light or dark.
_OWN_COLOURS = {
    **BUILTIN_THEMES["ansi-dark"].variables,
    **dict.fromkeys(("line", "cursor", "scrollbar-background", "block-hover-background"), "ansi_default"),
    **dict.fromkeys(("scrollbar", "scrollbar-hover", "scrollbar-active"), "ansi_cyan"),
    "cursor-style": "bold",
}
THEMES = (
    _theme("dark", _DARK, "#1e222a", "#454c5c", "#2a3444", dark=True),
    _theme("light", _LIGHT, "#eeece6", "#aaa8a0", "#dbe8ee", dark=False),
    Theme(
        "terminal",
        *("ansi_cyan", "ansi_blue", "ansi_yellow", "ansi_red", "ansi_green", "ansi_cyan"),
        *("ansi_default", "ansi_default", "ansi_default", "ansi_default", "ansi_default"),
        variables=_OWN_COLOURS,
        ansi=True,
    ),
)
DARK_PALETTE, LIGHT_PALETTE = _palette(_DARK), _palette(_LIGHT)


def first_theme() -> str:
    """Choose the theme to start with, from the environment."""
    environment = os.environ
    if "NO_COLOR" in environment:
        return "terminal"
    if (named := environment.get("WEIGHTSMITH_THEME", "").lower()) in (theme.name for theme in THEMES):
        return named
    has_shades = environment.get("COLORTERM", "").lower() in ("truecolor", "24bit")
    has_shades |= environment.get("TERM", "").endswith(("256color", "kitty"))
    if not has_shades:
        return "terminal"
    return "light" if environment.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else "dark"
