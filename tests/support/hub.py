"""A Hugging Face Hub on loopback, serving local folders as repositories."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "c0ffee" + "0" * 34


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}  # id -> folder
        self.tokens = {}  # id -> the token that a gated repository asks for
        self.status = None  # what to answer everything with
        self.downloads = []  # the files that were fetched whole

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        found = re.fullmatch(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)/([^/]+)/?(.*))?", path)
        name, verb, revision, file = found.groups() if found else (None,) * 4
        if hub.status:
            return self._reply(hub.status)
        if name not in hub.repositories:
            return self._reply(404, X_Error_Code="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self._reply(404, X_Error_Code="RevisionNotFound")
        folder = hub.repositories[name]
        listed = folder / file if verb == "tree" else folder
        names = {str(p.relative_to(folder)): p.stat().st_size for p in sorted(listed.glob("*")) if p.is_file()}
        entries = [
            {"type": "file", "path": n, "rfilename": n, "size": size, "oid": "0" * 40} for n, size in names.items()
        ]
        if verb == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            return self._reply(200, [entry for entry in entries if f"={entry['path']}" in asked])
        if verb == "tree":
            return self._reply(200, entries) if listed.is_dir() else self._reply(404, X_Error_Code="EntryNotFound")
        if verb != "resolve":
            return self._reply(200, {"id": name, "sha": COMMIT, "siblings": entries})
        if name in hub.tokens and self.headers["Authorization"] != f"Bearer {hub.tokens[name]}":
            return self._reply(401, X_Error_Code="GatedRepo")
        if not (folder / file).is_file():
            return self._reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        return self._send_file(file, (folder / file).read_bytes())

    def _send_file(self, name, content):
        facts = {"X_Repo_Commit": COMMIT, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            return self._reply(206, content[int(span[1]) : int(span[2] or len(content)) + 1], **facts)
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._reply(200, content, **facts)

    do_HEAD = do_POST = do_GET
