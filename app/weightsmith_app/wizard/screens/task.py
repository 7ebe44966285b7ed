"""The base class of the screens that work on a finished checkpoint in a child process."""

import time

from rich.text import Text

from weightsmith import Notice, Problem, Progress, WeightsmithError
from weightsmith.wording import duration

from ...drawing import FAINT, WARY, joined, plain, short_path
from ...tracker import StageState, Tracker
from ..child import Child
from ..child_tasks import Finished, Task, Trouble
from ..messages import Checkpoint
from ..widgets.meters import in_plain_words, unfinished
from .page import Page

_SECONDS_BETWEEN_DRAWINGS = 0.25
_DOING = {
    "prepare": "Getting ready",
    "download": "Downloading the source",
    "load": "Loading both models",
    "score": "Asking the questions",
    "start": "Starting",
    "upload": "Uploading",
}


class TaskScreen(Page):
    """A screen that follows one task. Leaving it cancels the task."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint
        self.child: Child | None = None
        self.notices: list[Text] = []
        self.problems: tuple[Problem, ...] = ()
        self._tracker, self._started = Tracker(), time.monotonic()
        self._stage: StageState | None = None

    def context(self) -> str:
        return short_path(self.checkpoint.folder)

    def on_mount(self) -> None:
        self.set_interval(_SECONDS_BETWEEN_DRAWINGS, self._draw_while_working)
        self.call_after_refresh(self.redraw)

    def on_unmount(self) -> None:
        if self.child:
            self.child.cancel()

    def start(self, task: Task) -> None:
        self.problems, self.notices, self._stage = (), [], None
        self._tracker, self._started = Tracker(), time.monotonic()
        self.child = Child(self, task, self._receive)

    def _receive(self, value: object) -> None:
        if isinstance(value, Progress):
            self._stage = self._tracker.add(value)
            return
        if isinstance(value, Finished) or (isinstance(value, Trouble) and value.is_final):
            self.child = None
        if isinstance(value, Notice):
            self.notices.append(plain(value.text, WARY if value.warning else FAINT))
        elif isinstance(value, Trouble) and value.is_final:
            self.problems = value.problems
        else:
            self.take(value)
        if not self.child:
            self.redraw()

    def take(self, value: object) -> None:
        """Take in something that the task has sent, other than its progress and its failure."""

    def draw(self) -> None:
        raise NotImplementedError

    def redraw(self) -> None:
        if self.query("#keys"):
            self.draw()
            self.refresh_frame()

    def _draw_while_working(self) -> None:
        if self.child and self.is_working:
            self.redraw()

    @property
    def is_working(self) -> bool:
        """Tell whether the screen still changes by itself. An idle one sends nothing to the terminal."""
        return True

    def progress(self) -> Text:
        """Say what the task is doing. It is never at 100%, since this is shown only while the task goes on."""
        stage, elapsed = self._stage, (f"  {duration(time.monotonic() - self._started)} so far", FAINT)
        if stage is None or stage.is_done:
            return joined(("Working ..." if stage else "Getting ready ...", "bold"), elapsed)
        filled, share = unfinished(stage.fraction, 20)
        amount = joined("  ", filled, " ", share) if stage.last.total > 1 else " ..."
        # A file's name and a server's log are shown as they are.
        status = stage.status if stage.last.stage in ("start", "upload") else in_plain_words(stage.status)
        return joined((_DOING.get(stage.last.stage, stage.title), "bold"), amount, elapsed, "\n", status)

    def refuse(self, error: WeightsmithError) -> None:
        self.problems = error.problems
        self.redraw()

    def action_back(self) -> None:
        self.go(self.checkpoint.back())
