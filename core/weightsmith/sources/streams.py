"""Seekable streams that are not files on disk: a part of another file, or bytes that come from elsewhere."""

import io
from typing import IO, Any


class View(io.RawIOBase):
    """Bytes that can be read from any position. A subclass has `readinto`."""

    def __init__(self, size: int) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("a position before the start")
        self._position = position
        return position


class _Window(View):
    def __init__(self, whole: IO[bytes], start: int, size: int) -> None:
        super().__init__(size)
        self._whole, self._start = whole, start

    def readinto(self, buffer: Any) -> int:
        self._whole.seek(self._start + self._position)
        count: int = self._whole.readinto(memoryview(buffer)[: max(self._size - self._position, 0)])  # type: ignore[attr-defined]
        self._position += count
        return count

    def close(self) -> None:
        self._whole.close()
        super().close()


def window(whole: IO[bytes], start: int, size: int) -> IO[bytes]:
    """Presents `size` bytes of a file, from `start` on, as a file of their own. Closing it closes the whole file."""
    return io.BufferedReader(_Window(whole, start, size))
