"""The two screens that upload a checkpoint to the Hub: one lists what would be sent and asks, and one sends it."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from weightsmith import Refused, Upload, plan_upload
from weightsmith.wording import listed, size

from ...drawing import ACCENT, FAINT, GOOD, WARY, Words, joined, lines, plain, plural, table_rows
from .. import child_tasks
from ..child_tasks import Finished
from ..messages import Checkpoint, Use
from ..widgets.choices import Choice
from ..widgets.panels import Keys, TextPanel
from .checkpoint_menu import CheckpointMenu
from .page import remarks
from .task import TaskScreen

_NAME = "The model's name on the Hub, as owner/name. Without an owner, it goes to your own account."
_RESUMES = "If you cancel, a later upload does not send again what has arrived."


def _audience(*, public: bool) -> str:
    return "public: everybody can see it" if public else "private: only its owner can see it"


def _amount(upload: Upload) -> str:
    return f"{plural(len(upload.files), 'file')}, {size(sum(upload.files.values()))}"


class PushScreen(CheckpointMenu):
    NAME = "Push to the Hub"
    QUESTION = "Upload it to the Hugging Face Hub?"
    TERMS = ("Hub", "Token (Hub)")

    def choices(self) -> list[Choice]:
        asked = self._checkpoint
        token = "the one that you gave" if asked.access.token else "from 'hf auth login' or HF_TOKEN, if there is one"
        return [
            self._upload_row(),
            Choice(("Name", asked.repository), self._ask_name, [_NAME]),
            Choice(
                ("Visibility", plain(_audience(public=asked.public), WARY if asked.public else "")),
                self._toggle,
                ["Enter switches between private and public. Check that the source's licence lets you publish it."],
            ),
            Choice(("Hub token", token), self._ask_token, ["Uploading needs a token that may write."]),
        ]

    def _upload_row(self) -> Choice:
        asked, title = self._checkpoint, plain("Upload ...", f"bold {GOOD}")
        try:
            upload = plan_upload(asked.folder, asked.repository, public=asked.public)
        except Refused as error:
            return Choice((title, ""), self.reload, (), error.problems, is_default=True)
        files = table_rows([(size(count), name) for name, count in upload.files.items()], right=[0])
        others = [plain(f"Not sent: {listed(upload.left_out, 'and')}.", FAINT)] if upload.left_out else []
        listing = lines(["These files would be sent:", *files, *others])
        return Choice((title, _amount(upload)), partial(self._confirm, upload), [listing])

    def _confirm(self, upload: Upload) -> None:
        place = upload.repository if "/" in upload.repository else f"{upload.repository} in your own account"
        text = f"{_amount(upload)}, would go to {place}. It will be {_audience(public=upload.public)}."
        send = partial(self.go, Use("upload", self._checkpoint))
        self.pick("Send it now?", text, [Choice(("No, go back",), lambda: None), Choice(("Yes, upload it",), send)])

    def _ask_name(self) -> None:
        def accept(text: str) -> None:
            self._checkpoint.repository = text or self._checkpoint.folder.name

        self.ask("Name on the Hub", _NAME, self._checkpoint.repository, accept)

    def _toggle(self) -> None:
        self._checkpoint.public = not self._checkpoint.public
        self.reload()

    def _ask_token(self) -> None:
        def accept(token: str | None) -> None:
            self._checkpoint.access = replace(self._checkpoint.access, token=token)

        self.ask_token("write", accept)

    def action_back(self) -> None:
        self.go(self._checkpoint.back())


class UploadScreen(TaskScreen):
    NAME = "Push to the Hub"
    TERMS = ("Hub", "Token (Hub)")
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "done")]

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._panel, self._url = TextPanel("", classes="rest"), ""

    def main(self) -> ComposeResult:
        yield self._panel

    def keys(self) -> Keys:
        return [("enter", "Done")] if self._url else [("esc", "Back" if self.problems else "Cancel the upload")]

    def on_mount(self) -> None:
        asked = self.checkpoint
        self.start(partial(child_tasks.push, asked.folder, asked.repository, asked.public, asked.access))

    def take(self, value: object) -> None:
        if isinstance(value, Finished):
            self._url = value.value

    def draw(self) -> None:
        text: list[Words]
        if self._url:
            audience = f"It is {_audience(public=self.checkpoint.public)}."
            title, text = "Uploaded", ["The model is now at", plain(self._url, ACCENT), "", audience]
        elif self.problems:
            again = joined(("Next: ", "bold"), "Esc goes back, where you can give a token or change the name.")
            title, text = "The upload did not work", [*remarks(self.problems), "", again]
        else:
            title, text = f"Sending it to {self.checkpoint.repository}", [self.progress(), "", plain(_RESUMES, FAINT)]
        self._panel.retitle(title)
        self._panel.show(lines(text))

    def action_done(self) -> None:
        if self._url:
            super().action_back()

    def action_back(self) -> None:
        self.go(self.checkpoint.back() if self._url else Use("push", self.checkpoint))
