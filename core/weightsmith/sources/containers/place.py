"""A folder that a container's files are read from, whether on disk, on the Hub or in an archive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from typing import IO, Protocol

from ...errors import Refused
from ...files import FINISH_COPYING, impostor, too_large
from ...wording import listed

GZIP_MAGIC = b"\x1f\x8b"


class Listing(Protocol):
    """The methods that a repository and an archive have in common."""

    @property
    def files(self) -> Mapping[str, int]: ...

    @property
    def folders(self) -> Sequence[str]: ...

    def stream(self, file: str) -> IO[bytes]: ...

    def inside(self, folder: str) -> "Listing": ...


@dataclass(frozen=True)
class Place:
    """One folder of a container. Only listed files can be opened, so no name in a config or an index leads outside."""

    listing: Listing
    root: str  # for messages
    path: str = ""  # from the root, with a slash at its end
    required: dict[str, int] = field(default_factory=dict)  # sizes, by their paths from the root

    @property
    def files(self) -> Mapping[str, int]:
        return self.listing.files

    @property
    def folders(self) -> Sequence[str]:
        return self.listing.folders

    def name(self, file: str = "") -> str:
        return f"{self.root}/{self.path}{file}".rstrip("/")

    def matching(self, *patterns: str) -> list[str]:
        """Lists the files that match a pattern in any letter case, without the `._` files that macOS leaves."""
        visible = (file for file in self.files if not file.startswith("._"))
        return [file for file in visible if any(fnmatch(file.lower(), pattern) for pattern in patterns)]

    def only(self, choices: Sequence[str]) -> str:
        if len(choices) > 1:
            cause = f"{self.name()} holds several checkpoints: {listed(choices, 'and', most=3)}."
            raise Refused(cause, "Give the path of one of them; from the Hub, download it first.")
        return choices[0]

    def inside(self, folder: str) -> "Place":
        if folder not in self.folders:
            raise self._lacks(folder)
        return replace(self, listing=self.listing.inside(folder), path=f"{self.path}{folder}/")

    def size(self, file: str) -> int:
        if file not in self.files:
            raise self._lacks(file)
        return self.files[file]

    def stream(self, file: str) -> IO[bytes]:
        self.size(file)
        return self.listing.stream(file)

    def read(self, file: str, limit: int) -> bytes:
        if self.size(file) > limit:
            raise too_large(self.name(file), limit)
        self.require(file)
        with self.stream(file) as stream:
            return stream.read(self.size(file))

    def refuse_impostor(self, file: str) -> None:
        """Refuses a weight file that is really something else. A ZIP or gzip file passes, as weights may be either."""
        with self.stream(file) as stream:
            start = stream.read(64)
        if not start.startswith((b"PK", GZIP_MAGIC)) and (problem := impostor(self.name(file), start)):
            raise Refused.because([problem])

    def require(self, file: str) -> str:
        """Counts the file among those that a job downloads, and gives its path from the root."""
        self.required[self.path + file] = self.size(file)
        return self.path + file

    def _lacks(self, name: str) -> Refused:
        return Refused(f"{self.name()} lacks {name[:200]}.", FINISH_COPYING)
