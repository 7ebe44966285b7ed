"""The base class of the menus that do something with a finished checkpoint."""

from ...drawing import short_path
from ..messages import Checkpoint
from ..widgets.panels import Keys
from .menu import Menu


class CheckpointMenu(Menu):
    TAKES_KEYS_AHEAD = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint

    def context(self) -> str:
        return short_path(self._checkpoint.folder)

    def keys(self) -> Keys:
        return [("enter", "Choose"), ("esc", "Back")]
