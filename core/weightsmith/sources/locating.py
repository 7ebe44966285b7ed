"""Finds the folder, file or Hub repository that a name stands for."""

from pathlib import Path

from ..errors import Refused
from ..files import absolute
from .hub.access import HubAccess
from .hub.search import is_path
from .repository import Folder, Repository


def open_repository(name: str, revision: str | None, access: HubAccess) -> tuple[Repository, str | None]:
    """The repository, and a file in it if the name is that of one file."""
    path = absolute(name)
    if path.is_dir():
        return Folder(path), None
    if path.exists():
        # Not resolved: the files of a Hub cache are links to blobs, whose names say nothing.
        named = absolute(Path(name).expanduser().parent) / Path(name).name
        return Folder(named.parent, str(named)), named.name
    if is_path(name):
        raise Refused(f"There is no folder {path}.", "Check the path, or give a Hub id such as owner/name.")
    from .hub.repository import open_on_hub

    return open_on_hub(name, revision, access), None
