"""Discarding shards and counting bytes, with the Hub client's own cache and progress bars. Only Xet is made up."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import file_download, hf_hub_download, scan_cache_dir
from huggingface_hub.utils import XetFileData
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from weightsmith.events import ignore
from weightsmith.sources.hub.access import HubAccess
from weightsmith.sources.hub.downloads import Downloads
from weightsmith.sources.hub.repository import HubRepository
from weightsmith.sources.source import StoredFile

SHARD, CONTENT = "model.safetensors", b"0123456789" * 100
WRITTEN_AND_RECEIVED = [(200, 100), (400, 300), (400, 600), (1000, 870)]


@pytest.fixture
def cache(hub, tmp_path, monkeypatch):
    """An empty cache, and a Hub on which a model and its mirror have the same shard."""
    (folder := tmp_path / "served").mkdir()
    (folder / SHARD).write_bytes(CONTENT)
    hub.repositories |= {"owner/original": folder, "other/mirror": folder}
    with hub.for_this_process(monkeypatch, tmp_path / "cache"):
        yield tmp_path / "cache"


@pytest.fixture
def xet(monkeypatch):
    """Files come through Xet, so that the client keeps their bytes once for the whole cache."""

    def transfer(*, incomplete_path, tqdm_class=None, **others):
        with XetDownloadProgressReporter(reconstruction_desc="", log_level=0, tqdm_class=tqdm_class) as reporter:
            for written, received in WRITTEN_AND_RECEIVED:
                counts = {"total_bytes_completed": written, "total_transfer_bytes_completed": received}
                rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
                reporter.update_progress(SimpleNamespace(total_bytes=len(CONTENT), **counts, **rates))
        incomplete_path.write_bytes(CONTENT)

    facts = XetFileData(file_hash=hashlib.sha256(CONTENT).hexdigest(), refresh_route="")
    monkeypatch.setattr(file_download, "parse_xet_file_data_from_response", lambda *given, **named: facts)
    monkeypatch.setattr(file_download, "is_xet_available", lambda: True)
    monkeypatch.setattr(file_download, "xet_get", transfer)
    monkeypatch.setattr(file_download, "shared_blobs_enabled", lambda: True)


def use_and_discard(listen=ignore, meanwhile=lambda: None):
    file = StoredFile(HubRepository("other/mirror", None, HubAccess()), SHARD, len(CONTENT))
    with Downloads({0: [file]}, listen, discard=True) as downloads:
        assert downloads.path(file).read_bytes() == CONTENT
        meanwhile()
        downloads.finish(0)
    return file


def copies_in(cache):
    files = (path for path in cache.rglob("*") if path.is_file() and not path.is_symlink())
    return [path.relative_to(cache).parts[0] for path in files if path.read_bytes() == CONTENT]


@pytest.mark.parametrize("moment", ["before", "meanwhile"])
def test_discarding_leaves_the_bytes_that_another_repository_shares(moment, cache, xet):
    def fetch_original():
        return Path(hf_hub_download("owner/original", SHARD))

    if moment == "before":
        fetch_original()
    use_and_discard(meanwhile=fetch_original if moment == "meanwhile" else lambda: None)
    assert copies_in(cache) == ["blobs"]
    assert Path(hf_hub_download("owner/original", SHARD, local_files_only=True)).read_bytes() == CONTENT
    assert not scan_cache_dir(cache).warnings


@pytest.mark.parametrize("transport", ["http", "xet"])
def test_discarding_frees_the_bytes_that_nobody_shares(transport, cache, request):
    if transport == "xet":
        request.getfixturevalue("xet")
    assert not use_and_discard().is_here
    assert copies_in(cache) == []


def test_discarding_leaves_the_bytes_that_another_revision_shares(cache):
    repository = cache / "models--other--mirror"

    def link_older_revision():
        (repository / "snapshots/older").mkdir()
        (repository / "snapshots/older" / SHARD).symlink_to(next((repository / "blobs").iterdir()))

    assert not use_and_discard(meanwhile=link_older_revision).is_here
    assert (repository / "snapshots/older" / SHARD).read_bytes() == CONTENT


def test_progress_never_goes_backwards_though_xet_reports_two_counts(cache, xet):
    events = []
    use_and_discard(events.append)
    assert [event.done for event in events] == [0, 200, 400, 600, 999, 1000]
