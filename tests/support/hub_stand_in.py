"""A stand-in for the Hugging Face hub on loopback, with the routes that its client uploads and downloads through."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub

TOKEN = "hf_standin"


def point_client_at(port, monkeypatch, cache):
    address, constants = f"http://127.0.0.1:{port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    # Large files then go by Git LFS's protocol.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {".gitattributes": b"*.safetensors filter=lfs"}})
    """Each one's files, the oldest first."""

    def commit(self, revision="main"):
        return list(self.commits)[-1] if revision == "main" else revision

    @property
    def files(self):
        return self.commits[self.commit()]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path, hub = urlsplit(self.path).path, self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.received.append(self.path.encode() + b"\n" + self.body)
        self.signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if hub.refuses and re.search(hub.refuses, path):
            return self.send(400, {"error": "out of order"})
        if self.command == "POST" and not self.signed_in:
            return self.send(401)
        for pattern, route in ROUTES.items():
            if found := re.fullmatch(pattern.replace("NAME", "([^/]+/[^/]+)"), path):
                try:
                    return route(self, *(part and unquote(part) for part in found.groups()))
                except KeyError:
                    break
        return self.send(404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def send(self, status, content=None, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "Content-Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass

    def visible(self, name):
        if self.server.repositories[name].private and not self.signed_in:
            raise KeyError(name)
        return self.server.repositories[name]

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(
            name, Repository(asked.get("private") or asked.get("visibility") == "private")
        )
        self.send(status, {"url": f"{self.server.address}/{name}"})

    def info(self, name, revision):
        repository = self.visible(name)
        commit = repository.commit(revision or "main")
        files = [{"rfilename": own, "size": len(content)} for own, content in repository.commits[commit].items()]
        self.send(200, {"id": name, "sha": commit, "private": bool(repository.private), "siblings": files})

    def preupload(self, name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.send(200, {"files": [{"path": own, "uploadMode": modes[own], "shouldIgnore": False} for own in paths]})

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        for own in objects:
            own["actions"] = {"upload": {"href": f"{self.server.address}/large/{own['oid']}"}}
        self.send(200, {"objects": objects})

    def store(self):
        self.server.large[hashlib.sha256(self.body).hexdigest()] = self.body
        self.send(200)

    def commit(self, name):
        repository = self.visible(name)
        files = dict(repository.files)
        for line in map(json.loads, self.body.splitlines()):
            kind, own = line["key"], line["value"]
            if kind == "deletedFile":
                del files[own["path"]]
            elif kind != "header":
                files[own["path"]] = (
                    base64.b64decode(own["content"]) if kind == "file" else self.server.large[own["oid"]]
                )
        commit = hashlib.sha1(self.body).hexdigest()
        repository.commits[commit] = files
        self.send(200, {"commitOid": commit, "commitUrl": f"{self.server.address}/{name}/commit/{commit}"})

    def resolve(self, name, revision, path):
        repository = self.visible(name)
        content = repository.commits[commit := repository.commit(revision)][path]
        self.send(200, content, X_Repo_Commit=commit, ETag=hashlib.sha1(content).hexdigest())


ROUTES = {
    "/api/repos/create": Handler.create,
    "/api/validate-yaml": lambda handler: handler.send(200),
    "/api/models/NAME(?:/revision/([^/]+))?": Handler.info,
    "/api/models/NAME/preupload/main": Handler.preupload,
    "/api/models/NAME/commit/main": Handler.commit,
    r"/NAME\.git/info/lfs/objects/batch": Handler.batch,
    "/large/.+": Handler.store,
    "/NAME/resolve/([^/]+)/(.+)": Handler.resolve,
}


@contextmanager
def stand_in_hub(monkeypatch, cache):
    """Gives the server, with its `repositories` and all that it `received`. It refuses paths that match `refuses`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories, server.large, server.refuses = {}, {}, None
        server.received = []
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        point_client_at(server.server_port, monkeypatch, cache)
        try:
            yield server
        finally:
            huggingface_hub.close_session()
            server.shutdown()
