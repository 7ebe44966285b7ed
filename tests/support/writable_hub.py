"""A Hugging Face Hub on loopback that takes uploads: small files within the commit, and weights by Git LFS."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlparse

from .hub import COMMIT, MockHub

TOKEN = "a-token-that-may-write"


@dataclass
class Uploaded:
    private: bool
    files: dict = field(default_factory=dict)


class WritableHub(MockHub):
    """Its client needs HF_HUB_DISABLE_XET=1."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _Handler
        self.blobs = {}  # by SHA-256
        self.failing_commits = 0


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        path, body = urlparse(self.path).path, self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append(f"{self.command} {path}")
        is_allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" or path.startswith("/blobs/")
        status, answer = self._answer(path, body) if is_allowed else (401, {"error": self.headers["Authorization"]})
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def _answer(self, path, body):
        hub = self.server
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(name, Uploaded(asked.get("visibility") == "private"))
            return status, {"url": f"{hub.url}/{name}"}
        if path.startswith("/blobs/"):
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if path.endswith("/objects/batch"):
            return 200, {"objects": [self._with_action(blob) for blob in json.loads(body)["objects"]]}
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(\w+).*)?", path)
        if not found or found[1] not in hub.repositories:
            return 404, {}
        return self._about(found[1], found[2], body)

    def _with_action(self, blob):
        action = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        return blob if blob["oid"] in self.server.blobs else blob | {"actions": action}

    def _about(self, name, verb, body):
        hub, repository = self.server, self.server.repositories[name]
        if verb == "preupload":
            paths = (file["path"] for file in json.loads(body)["files"])
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
        if verb == "settings":
            repository.private = json.loads(body).get("visibility") == "private"
        if verb != "commit":
            siblings = [{"rfilename": file} for file in repository.files]
            return 200, {"id": name, "sha": COMMIT, "private": repository.private, "siblings": siblings}
        if hub.failing_commits:
            hub.failing_commits -= 1
            return 500, {"error": "It broke"}
        for kind, value in ((change["key"], change["value"]) for change in map(json.loads, body.splitlines())):
            if kind == "deletedFile":
                del repository.files[value["path"]]
            elif kind != "header":
                content = hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                repository.files[value["path"]] = content
        return 200, {"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
