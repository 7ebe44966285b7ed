"""A repository whose weight files have to be fetched, without the Hub's client."""

import shutil

from weightsmith.sources.hub.access import Unreachable
from weightsmith.sources.repository import Folder


class Remote(Folder):
    def __init__(self, folder, cache):
        super().__init__(folder, "owner/model", "c0ffee")
        self.cache, self.fetched, self.most_held = cache, [], 0
        self.before_fetch = lambda file: None
        cache.mkdir(exist_ok=True)

    def local_path(self, file):
        path = (self.cache if file.endswith(".safetensors") else self.path) / file
        return path if path.exists() else None

    def fetch(self, file, on_bytes=None):
        if not self.local_path(file):
            self.before_fetch(file)
            shutil.copyfile(self.path / file, self.cache / "incomplete")
            (self.cache / "incomplete").rename(self.cache / file)
            self.fetched.append(file)
            if on_bytes:
                on_bytes(self.files[file])
            self.most_held = max(self.most_held, len(list(self.cache.iterdir())))
        return self.local_path(file)


def connection_lost():
    return Unreachable("Could not reach the Hub.", "Check the connection.")
