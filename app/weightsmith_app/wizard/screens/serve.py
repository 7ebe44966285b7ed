"""The screen that starts a checkpoint's runtime on localhost, or says how to install it."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from weightsmith import ServePlan, plan_serving

from ...drawing import ACCENT, FAINT, Words, lines, plain
from .. import child_tasks
from ..child_tasks import Ready
from ..messages import Checkpoint
from ..widgets.dialogs import Ask
from ..widgets.panels import Keys, TextPanel
from .page import remarks
from .task import TaskScreen


class ServeScreen(TaskScreen):
    NAME = "Serve it"
    TERMS = ("Runtime",)
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "try_again"),
        Binding("w", "where"),
        Binding("1", "copy(0)"),
        Binding("2", "copy(1)"),
    ]

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._panel = TextPanel("", classes="rest")
        self._plan: ServePlan | None = None
        self._curl, self._program = "", ""
        self._copied: int | None = None

    def main(self) -> ComposeResult:
        yield self._panel

    def keys(self) -> Keys:
        copy = [("/".join("12"[: len(self._commands())]), "Copy")] if self._commands() else []
        if self.child:
            return [("esc", "Stop the server"), *copy]
        where = [("w", "Say where it is")] if self._is_missing else []
        return [("enter", "Try again"), ("esc", "Back"), *copy, *where]

    @property
    def is_working(self) -> bool:
        return not self._curl

    @property
    def _is_missing(self) -> bool:
        return bool(self._plan and self._plan.install and not self._plan.program)

    def on_mount(self) -> None:
        self.action_try_again()

    def action_try_again(self) -> None:
        if not self.child:
            trusts = self.checkpoint.access.trust_remote_code
            planning = partial(plan_serving, self.checkpoint.folder, program=self._program, trust_remote_code=trusts)
            self.later("plan", planning, self._serve)

    def _serve(self, plan: ServePlan) -> None:
        self._plan, self._curl, self._copied = plan, "", None
        if plan.problem:
            self.problems = (plan.problem,)
        else:
            self.start(partial(child_tasks.serve, plan))
        self.redraw()

    def take(self, value: object) -> None:
        if isinstance(value, Ready):
            self._curl = value.curl
            self.redraw()

    def _commands(self) -> list[tuple[str, str]]:
        """List the shell commands that are worth showing now, each with what it is for."""
        if not (plan := self._plan):
            return []
        if self._is_missing:
            return [("Install it, and press Enter here", str(plan.install)), ("Or use Docker", str(plan.docker))]
        alone = ("Start it without the wizard", plan.command)
        return [("Try it, from another terminal", self._curl), alone] if self.child and self._curl else [alone]

    def draw(self) -> None:
        runtime = self._plan.runtime if self._plan else "The server"
        text: list[Words] = []
        if self._is_missing:
            title, text = f"{runtime} is not installed", [f"The model is made for {runtime}, which was not found here."]
            text += remarks(problem for problem in self.problems if self._plan and problem != self._plan.problem)
        elif self.problems:
            title, text = f"{runtime} is not running", [*remarks(self.problems)]
        elif self._plan and self.child and self._curl:
            title = f"{runtime} answers at {self._plan.url}"
            text = ["Only this machine can reach it. It stops when you leave this screen."]
        elif self.child or not self._plan:
            title, text = "Starting the server", [self.progress()]
        else:
            title = f"{runtime} has ended"
        for index, (purpose, command) in enumerate(self._commands()):
            copied = " Sent to the clipboard, if this terminal allows that." if index == self._copied else ""
            text += ["", plain(f"{index + 1}. {purpose}:", "bold") + plain(copied, FAINT), plain(command, ACCENT)]
        self._panel.retitle(title)
        self._panel.show(lines([*text, "", *self.notices[1:]]))  # the first notice repeats the command
        self.call_after_refresh(self._panel.focus)

    def action_copy(self, index: int) -> None:
        if index < len(commands := self._commands()):
            self.app.copy_to_clipboard(commands[index][1])
            self._copied = index
            self.redraw()

    def action_where(self) -> None:
        def accept(text: str) -> None:
            self._program = text

        if self._plan and self._is_missing:
            text = f"Give the path of {self._plan.runtime}'s program, or of the environment that has it."
            self.app.push_screen(Ask("Where it is", text, self._program, accept, self.action_try_again, is_path=True))
