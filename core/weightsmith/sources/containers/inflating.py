"""A gzip file read from any position, with nothing unpacked to disk.

The first pass keeps the decompressor's state at intervals. A later read starts from the nearest of those.
"""

import io
import zlib
from bisect import bisect_right
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import IO, Any

from ...errors import Refused
from ..streams import View

LARGEST_EXPANSION, _ALWAYS_ALLOWED = 100, 2**26  # weights shrink to about three quarters
_BLOCK, _GZIP = 2**16, 31
_SHORTEST_INTERVAL, _INTERVALS = 2**20, 1024  # in packed bytes; a state takes 40 kB


@dataclass
class _Cursor:
    decompressor: Any
    packed: int = 0
    unpacked: int = 0
    latest: bytes = b""  # the unpacked bytes just before it

    def copy(self) -> "_Cursor":
        return replace(self, decompressor=self.decompressor.copy(), latest=b"")

    def advance(self, stream: IO[bytes]) -> bool:
        """Decompresses the next block, or returns False at the end of the file."""
        stream.seek(self.packed)
        if not (block := stream.read(_BLOCK)):
            if not self.decompressor.eof:
                raise EOFError("it is cut off")
            return False
        self.packed, parts = self.packed + len(block), []
        # A gzip file may be several in a row, and may end with zeros.
        while block := block.lstrip(b"\0") if self.decompressor.eof else block:
            if self.decompressor.eof:
                self.decompressor = zlib.decompressobj(_GZIP)
            parts.append(self.decompressor.decompress(block))
            block = self.decompressor.unused_data
        self.latest = b"".join(parts)
        self.unpacked += len(self.latest)
        return True


class Inflated:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, Lock()
        self._interval = max(_SHORTEST_INTERVAL, path.stat().st_size // _INTERVALS)
        self._cursor = _Cursor(zlib.decompressobj(_GZIP))
        self._saved = [self._cursor.copy()]

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Unpacked(self))

    def check_the_rest(self) -> None:
        """Reads to the end of the file, where gzip keeps its checksum."""
        self.read_into(2**63, memoryview(bytearray(1)))

    def read_into(self, position: int, buffer: memoryview) -> int:
        with self._lock, self._path.open("rb") as stream:
            nearest = self._saved[bisect_right(self._saved, position, key=lambda saved: saved.unpacked) - 1]
            cursor, done = self._cursor, 0
            if position < cursor.unpacked - len(cursor.latest) or cursor.unpacked < nearest.unpacked:
                cursor = self._cursor = nearest.copy()
            while True:
                start = position + done - (cursor.unpacked - len(cursor.latest))
                part = memoryview(cursor.latest)[min(start, len(cursor.latest)) :][: len(buffer) - done]
                buffer[done : done + len(part)] = part
                done += len(part)
                if done == len(buffer) or not cursor.advance(stream):
                    return done
                self._take_note(cursor)

    def _take_note(self, cursor: _Cursor) -> None:
        if cursor.unpacked > _ALWAYS_ALLOWED + LARGEST_EXPANSION * cursor.packed:
            cause = f"{self._path} unpacks to more than {LARGEST_EXPANSION} times its size, as no model does."
            raise Refused(cause, "If you trust it, unpack it with tar, and give the folder.")
        if cursor.packed >= self._saved[-1].packed + self._interval:
            self._saved.append(cursor.copy())


class _Unpacked(View):
    def __init__(self, inflated: Inflated) -> None:
        super().__init__(0)  # the length is not known until the end has been read, and nothing asks for it
        self._inflated = inflated

    def readinto(self, buffer: Any) -> int:
        count = self._inflated.read_into(self._position, memoryview(buffer))
        self._position += count
        return count
