"""The step that asks for the model. It searches the cache, the Hub and local folders, and describes each match."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input

import weightsmith
from weightsmith import HubAccess, Problem, Refused, WeightsmithError, frontend
from weightsmith.frontend import WELL_KNOWN, Listing, cached_models, is_path, local_models, search_hub
from weightsmith.wording import size

from ...drawing import FAINT, GOOD, WARY, Words, counted, joined, plain, plural, short_path
from ..state import DEMO_MODEL, WizardState
from ..widgets.choices import Choice
from ..widgets.panels import Field, Keys, Panel
from .page import remarks
from .step import Step, facts_of

_PAUSE = 0.35  # seconds without a key before the network is asked
_SHORTEST_SEARCH = 2
_LONGEST_NAME, _LONGEST_BESIDE_DOWNLOADS = 48, 39
_HOW = "Type to search the Hugging Face Hub, or start a path with ./ or / or ~/"
_NO_DOWNLOAD = "Only its description is read now. Its weights are downloaded when you start the job."


class ModelStep(Step):
    NAME = "Model"
    QUESTION = ""
    TERMS = ("Hub", "Gated", "Token (Hub)", "Family", "Parameters", "Layer", "Heads")
    RIGHT = (1, 2)
    ROWS_ELSEWHERE = 16
    AUTO_FOCUS = "Field"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move('cursor_up')"),
        Binding("down", "move('cursor_down')"),
        Binding("pageup", "move('page_up')", priority=True),
        Binding("pagedown", "move('page_down')", priority=True),
        Binding("tab", "complete", priority=True),
        Binding("ctrl+t", "token"),
    ]

    def __init__(self, state: WizardState, *, opens_at_once: bool = False, can_go_back: bool = False) -> None:
        super().__init__(state)
        self._can_go_back = can_go_back
        self.list.can_focus = False
        self._field = Field(state.name if "model" in state.answered else "", "a name to search for, or a path")
        self._at_hand: list[Listing] = []  # cached and well-known models, which need no search
        self._found: list[Listing] = []
        self._query = self._field.value
        self._moved_to: str | None = None
        self._wanted = state.name if opens_at_once else None  # the model to continue with, once it is open
        self._looked_at: tuple[str, HubAccess] | None = None

    def main(self) -> ComposeResult:
        yield Panel("Which model do you want to convert?", self._field)
        yield from super().main()

    def heading(self) -> Sequence[str]:
        return ("Model", "Size", "Downloads" if self._has_downloads else "", "")

    @property
    def _has_downloads(self) -> bool:
        return any(listing.downloads is not None for listing in self._found)

    def context(self) -> str:
        return "Make a language model smaller and faster, for the GPUs that will serve it."

    def keys(self) -> Keys:
        back = [("esc", "Back")] if self._can_go_back else []
        return [("enter", "Choose"), *back, ("tab", "Fill in"), ("^t", "Token"), ("^o", "Options")]

    def on_mount(self) -> None:
        self._refill()

    def reload(self) -> None:
        self.later("cache", partial(cached_models, self.state.access), self._show_cached)
        self._search()

    def _show_cached(self, cached: list[Listing]) -> None:
        names = {item.name for item in cached}
        self._at_hand = [
            *cached,
            *(item for item in WELL_KNOWN if item.name not in names and not self.state.access.is_offline),
        ]
        self._refill()

    @on(Input.Changed)
    def _typed(self, event: Input.Changed) -> None:
        if (query := event.value.strip()) != self._query:
            self._query, self._moved_to, self._wanted, self._found = query, None, None, []
            self._refill()
            self._search()

    def _search(self) -> None:
        query = self._query
        if is_path(query):
            self.later("search", partial(local_models, query), self._show_found)
        elif len(query) >= _SHORTEST_SEARCH:
            self._set_status("searching the Hub ...")
            search = partial(search_hub, query, self.state.access)
            self.background.run("search", search, self._show_found, self._search_failed, _PAUSE)
            return
        else:
            self.background.drop("search")
        self._set_status("")

    def _show_found(self, found: list[Listing]) -> None:
        self._found = found
        self._set_status("" if found or is_path(self._query) else "nothing on the Hub has that name")
        self._refill()

    def _search_failed(self, error: WeightsmithError) -> None:
        why = "offline" if self.state.access.is_offline else "the Hub's search does not answer"
        is_at_hand = any(listing.name == self._query for listing in self._at_hand)
        self._set_status("" if is_at_hand else f"{why}: type a whole id, or a path")
        self._refill()

    def _set_status(self, status: str) -> None:
        self.query_one("#question", Panel).retitle("", status)

    def _listings(self) -> list[Listing]:
        query, words = self._query, self._query.lower().split()
        known = {item.name: item for item in self._at_hand if all(word in item.name.lower() for word in words)}
        if self._found:
            known = {name: item for name, item in known.items() if item.kind == "cached"}
        for item in self._found:
            known[item.name] = replace(item, kind="cached", size=known[item.name].size) if item.name in known else item
        if not query:
            return [known.pop(DEMO_MODEL, Listing(DEMO_MODEL, "hub")), *known.values()]
        is_meant = _exists(query) or ("model" in self.state.answered and query == self.state.name)
        typed = known.pop(query, None) or Listing(query, "model folder" if _exists(query, "config.json") else "typed")
        if is_meant or ("/" in query and not is_path(query)) or typed.kind != "typed":
            return [typed, *(item for name, item in known.items() if name != f"{query}/")]
        closest = sorted(known.values(), key=lambda item: not item.name.lower().endswith(f"/{query.lower()}"))
        return closest if known and is_path(query) else [*closest, typed]

    def _refill(self) -> None:
        self.fill([self._choice(listing) for listing in self._listings()])

    def _choice(self, listing: Listing) -> Choice:
        longest = _LONGEST_BESIDE_DOWNLOADS if self._has_downloads else _LONGEST_NAME
        name = listing.name if len(listing.name) <= longest else f"…{listing.name[1 - longest :]}"
        amount = size(listing.size) if listing.size else counted(listing.parameters) if listing.parameters else ""
        marks = {"cached": ("downloaded", GOOD), "model folder": ("model", GOOD), "typed": ("as typed", FAINT)}
        marks["well known"] = ("on the Hub", FAINT)
        mark = ("gated", WARY) if listing.gated and listing.kind == "hub" else marks.get(listing.kind, ("", ""))
        if listing.name == DEMO_MODEL and not self._query:
            mark = ("a first try", GOOD)
        cells = (name, amount, "" if listing.downloads is None else counted(listing.downloads), plain(*mark))
        return Choice(cells, partial(self._choose, listing), is_default=listing.name == self._moved_to, value=listing)

    def action_move(self, action: str) -> None:
        getattr(self.list, f"action_{action}")()
        self._moved_to, self._wanted = self._name_under_cursor, None

    @property
    def _name_under_cursor(self) -> str:
        return str(self.list.current.value.name) if self.list.current else self._query

    def action_complete(self) -> None:
        names = [choice.value.name for choice in self.list.choices if choice.value.name != self._query]
        self._type(
            self._name_under_cursor if self._name_under_cursor != self._query else next(iter(names), self._query)
        )

    def _type(self, text: str) -> None:
        self._field.replace(text, 0, len(self._field.value))

    @on(Input.Submitted)
    def _submit(self) -> None:
        self.list.action_select()

    def _choose(self, listing: Listing) -> None:
        if listing.kind == "folder":
            self._type(listing.name)
        else:
            self._wanted = listing.name
            self._look_at(listing.name, 0)

    def describe(self, choice: Choice) -> None:
        listing = choice.value
        if self._looked_at == (self._wanted or listing.name, self.state.access):
            return  # the list was filled again, but this is the same model
        if self._wanted:
            self._look_at(self._wanted, 0)
        elif listing.kind == "folder" or (listing.kind == "typed" and not self._is_whole_name()):
            self.background.drop("open")
            self._looked_at = None
            verb = "Enter looks inside this folder." if listing.kind == "folder" else "Enter opens exactly this name."
            super().describe(replace(choice, explanation=[verb, _HOW]))
        else:
            super().describe(choice)
            self._look_at(listing.name, _PAUSE)

    def _is_whole_name(self) -> bool:
        """Tell whether the typed text is worth opening. While other rows may match, it is probably half a name."""
        is_alone = len(self.list.choices) == 1 and "search" not in self.background
        return bool(self.state.opened(self._query)) or (is_alone and "/" in self._query)

    def _look_at(self, name: str, delay: float) -> None:
        self._looked_at = (name, self.state.access)
        if model := self.state.opened(name):
            self.background.drop("open")
            self._show_model(name, model)
            return
        self.explain(["Finding out how this model is built. That can take some seconds ...", _NO_DOWNLOAD], name)
        failed = partial(self._show_problems, name)
        self.background.run("open", partial(self.state.open, name), partial(self._show_model, name), failed, delay)

    def _show_model(self, name: str, model: frontend.Model) -> None:
        if model.problems:
            self._show_problems(name, Refused.because(model.problems))
        elif self._wanted == name and self.is_active:
            self.state.name_model(name)
            self.advance()
        else:
            hint = [] if self._query else [plain(_HOW, FAINT)]
            self.explain([*_summary(model, self.state.recipe_for(name)), *hint], short_path(name))
            self.show_detail(*facts_of(model))

    def _show_problems(self, name: str, error: WeightsmithError) -> None:
        self._wanted = None
        self.explain([*remarks(error.problems), _next_step(error.problems)], short_path(name))

    def action_back(self) -> None:
        if self._can_go_back:
            super().action_back()

    def action_options(self) -> None:
        self.state.name_model(self._name_under_cursor or self.state.recipe.model)
        super().action_options()

    def action_token(self) -> None:
        def store(token: str | None) -> None:
            self.state.access = replace(self.state.access, token=token)

        self.ask_token("read", store)


def _exists(*parts: str) -> bool:
    try:
        return Path(*parts).expanduser().exists()
    except (OSError, RuntimeError, ValueError):
        return False


def _summary(model: frontend.Model, recipe: weightsmith.Recipe) -> list[Words]:
    shape, title = model.architecture, model.family.title
    experts = f", {shape.experts} experts in each" if shape.experts else ""
    layers = f"{plural(shape.layers, 'layer')}{experts}, {shape.heads} attention heads"
    facts = f" architecture: {counted(shape.parameters)} parameters, {layers}"
    place = f"{size(model.download_size)} to download" if model.download_size else "already on this machine"
    kind = f" ({model.source.container})" if model.source.container != "Hugging Face" else ""
    found: Words = f"{size(model.size)} in {model.dtype}{kind}, {place}."
    if kept := frontend.kept_format(recipe, model):
        stored = frontend.title_of(kept)
        found = f"{size(model.size)}, already in {stored}. It can be split anew, or laid out for another runtime."
    if not model.headers:
        found = remarks(warnings=["There are no weights here, so you can plan and save a recipe, but not convert."])[0]
    return [joined((title, f"bold {GOOD}"), facts), found]


def _next_step(problems: Sequence[Problem]) -> Text:
    """Say how to apply the problems' fixes inside the wizard."""
    fixes = " ".join(problem.fix for problem in problems)
    if re.search(r"HF_TOKEN|\ba token\b|Copy it again", fixes):
        step = "press Ctrl+T to enter a token, or choose another model."
    elif "these heads as --medusa" in fixes:
        step = "choose that model; on the next screen, o opens the options, where --medusa takes these heads."
    elif flag := re.search(r"--(?!traceback)[a-z][a-z-]+", fixes):
        step = f"press Ctrl+O to change {flag[0]} here, or choose another model."
    else:
        step = "choose another model; or, if the cause may pass, press Enter to try again."
    return joined(("Next: ", "bold"), step)
