"""A model on the Hugging Face Hub, pinned to one commit. Only the files that are asked for are downloaded."""

import copy
import io
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, TypeVar

from huggingface_hub import HfApi, RepoFile, constants, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError, RevisionResolutionError
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from ... import limits
from ...errors import Refused
from ...files import absolute
from ..repository import Folder, Repository, TensorHeader, read_headers, stream_headers
from ..streams import View
from .access import HubAccess, Unreachable, explained, explained_download, retried

_READ_AHEAD = 2**17
_Result = TypeVar("_Result")


class HubRepository:
    def __init__(self, name: str, revision: str | None, access: HubAccess) -> None:
        self.name, self._access, self._api, self._prefix = name, access, HfApi(token=access.token), ""
        self.commit: str | None = revision
        self.commit = self._ask("the commit", self._resolved)
        self.files, self.folders = self._ask("the list of files", self._listing)

    def _ask(self, what: str, request: Callable[[], _Result]) -> _Result:
        with explained_download(self.name, what):
            return retried(self.name, self.commit, request)

    def _resolved(self) -> str:
        # Resolving also records the commit for offline use, but would wait for ever on a Hub that is silent.
        self._api.model_info(self.name, revision=self.commit, timeout=constants.HF_HUB_ETAG_TIMEOUT, expand=["sha"])
        return self._api.resolve_revision(self.name, revision=self.commit, cache_dir=self._access.cache_dir).resolved

    def _listing(self) -> tuple[dict[str, int], list[str]]:
        with suppress(RemoteEntryNotFoundError):
            entries = self._api.list_repo_tree(self.name, self._prefix.rstrip("/") or None, revision=self.commit)
            named = {entry.path.removeprefix(self._prefix): entry for entry in entries}
            # These names become paths in the cache and in the output.
            named = {name: entry for name, entry in named.items() if name == Path(name).name not in ("", "..")}
            files = {name: entry.size for name, entry in named.items() if isinstance(entry, RepoFile)}
            return files, [name for name in named if name not in files]
        return {}, []

    def inside(self, folder: str) -> "HubRepository":
        inner = copy.copy(self)
        inner._prefix += f"{folder}/"
        inner.files, inner.folders = inner._ask("the list of files", inner._listing)
        return inner

    def local_path(self, file: str) -> Path | None:
        return _cached(self.name, self._prefix + file, self.commit, self._access)

    def fetch(self, file: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        download = partial(
            hf_hub_download,
            self.name,
            self._prefix + file,
            revision=self.commit,
            cache_dir=self._access.cache_dir,
            token=self._access.token,
            tqdm_class=_silent_bar(on_bytes),
        )
        return Path(self._ask(file, download))

    def stream(self, file: str) -> IO[bytes]:
        if path := self.local_path(file):
            return path.open("rb")

        def byte_range(start: int, stop: int) -> bytes:
            return self._ask(file, partial(self._byte_range, file, start, stop))

        return io.BufferedReader(_RemoteFile(self.files[file], byte_range), _READ_AHEAD)

    def headers(self, file: str) -> dict[str, TensorHeader]:
        if path := self.local_path(file):
            return read_headers(path)
        return stream_headers(self.stream(file), file, self.files[file], f"{file} of {self.name}")

    def _byte_range(self, file: str, start: int, stop: int) -> bytes:
        url = hf_hub_url(self.name, self._prefix + file, revision=self.commit)
        headers = build_hf_headers(token=self._access.token) | {"Range": f"bytes={start}-{stop - 1}"}
        with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            if reply.is_error:
                reply.read()
                hf_raise_for_status(reply)
            if reply.status_code == HTTPStatus.PARTIAL_CONTENT:
                return reply.read()[: stop - start]
            if stop > limits.HEADER_BYTES:
                raise Refused(f"The Hub does not serve parts of {file}.", "Download the model, and give its folder.")
            return next(reply.iter_bytes(stop), b"")[start:]  # a mirror that ignores ranges can still give a header


class _RemoteFile(View):
    def __init__(self, size: int, byte_range: Callable[[int, int], bytes]) -> None:
        super().__init__(size)
        self._byte_range = byte_range

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        content = self._byte_range(self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_on_hub(name: str, revision: str | None, access: HubAccess) -> Repository:
    """Opens a model on the Hub, or its cached copy when offline or when the Hub does not answer."""
    try:
        if access.is_offline:
            fix = "Go online for one run (no --offline, no HF_HUB_OFFLINE), or give a folder."
            raise Unreachable(f"{name} is not in the cache, and offline mode is on.", fix)
        return HubRepository(name, revision, access)
    except Unreachable:
        if (snapshot := _snapshot(name, revision, access)) and snapshot.is_dir() and any(snapshot.iterdir()):
            return Folder(snapshot, name, commit=snapshot.name)
        raise


def _snapshot(name: str, revision: str | None, access: HubAccess) -> Path | None:
    cache = absolute(access.cache_dir or constants.HF_HUB_CACHE)
    with explained(name, revision), suppress(RevisionResolutionError):
        commit = HfApi().resolve_revision(name, revision=revision, cache_dir=cache, local_files_only=True).resolved
        return cache / repo_folder_name(repo_id=name, repo_type="model") / "snapshots" / commit
    return None


def _cached(name: str, file: str, revision: str | None, access: HubAccess) -> Path | None:
    path = try_to_load_from_cache(name, file, cache_dir=access.cache_dir, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _silent_bar(on_bytes: Callable[[int], None] | None) -> Any:
    """A tqdm class that tells `on_bytes` how much of one file has arrived, since the Hub's client reports no other way.

    The client makes a bar only when it downloads. For Xet it makes two, of bytes received and of bytes written, so
    the count is that of the bar which is furthest ahead.
    """
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]
            self.received = 0.0
            self.update(settings.get("initial"))

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.received += n or 0
            furthest = max(furthest, int(self.received))
            if on_bytes:
                on_bytes(furthest)

    return Bar
