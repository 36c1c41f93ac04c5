"""A stand-in for the Hugging Face hub, on loopback. It has the routes by which huggingface_hub uploads a folder."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

USER = "someone"
TOKEN = "made-up-token"
COMMIT = "c" * 40


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


class Hub(ThreadingHTTPServer):
    """`USER` may write to their own repositories only. Weights go through Git LFS, as on the real hub."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.is_full = False

    def answer(self, method, path, body):
        """Return the status and the JSON of the reply to a user who is logged in."""
        match method, path.strip("/").split("/"):
            case "GET", ["api", "whoami-v2"]:
                return 200, {"name": USER}
            case "POST", ["api", "validate-yaml"]:
                return 200, {}
            case "POST", ["api", "repos", "create"]:
                return self._create(json.loads(body))
            case "POST", [_, _, "info", "lfs", "objects", "batch"]:
                objects = json.loads(body)["objects"]
                for entry in objects:
                    entry["actions"] = {"upload": {"href": f"{self.url}/lfs"}}
                return 200, {"transfer": "basic", "objects": objects}
            case _, ["api", "models", owner, name, *route] if f"{owner}/{name}" in self.repositories:
                return self._in_repository(f"{owner}/{name}", route, body)
        return 404, {"error": "Repository not found"}

    def _create(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        reply = {"url": f"{self.url}/{name}"}
        if name in self.repositories:
            return 409, reply
        if not name.startswith(f"{USER}/"):
            return 403, {"error": "You may not create a model under this namespace"}
        self.repositories[name] = Repository(private=request.get("visibility") == "private")
        return 200, reply

    def _in_repository(self, name, route, body):
        repository = self.repositories[name]
        match route:
            case []:
                siblings = [{"rfilename": file} for file in repository.files]
                return 200, {"id": name, "private": repository.private, "sha": COMMIT, "siblings": siblings}
            case ["tree", "main"]:
                return 200, [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in repository.files]
            case _ if not name.startswith(f"{USER}/"):
                return 403, {"error": "You may not write to this model"}
            case ["auth-check", "write"]:
                return 200, {}
            case ["preupload", "main"]:
                files = json.loads(body)["files"]
                for file in files:
                    file["uploadMode"] = "lfs" if file["path"].endswith(".safetensors") else "regular"
                    file["shouldIgnore"] = False
                return 200, {"files": files}
            case ["commit", "main"] if self.is_full:
                return 400, {"error": "Your storage is full"}
            case ["commit", "main"]:
                self._commit(repository, map(json.loads, body.splitlines()))
                return 200, {"commitUrl": f"{self.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT}
        return 400, {"error": f"The stand-in has no route {route}"}

    def _commit(self, repository, operations):
        for operation in operations:
            value = operation["value"]
            match operation["key"]:
                case "file":
                    repository.files[value["path"]] = base64.b64decode(value["content"])
                case "lfsFile":
                    repository.files[value["path"]] = self.large_files[value["oid"]]
                case "deletedFile":
                    del repository.files[value["path"]]


class _Handler(BaseHTTPRequestHandler):
    def _reply(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":  # to a signed address, which takes no token
            self.server.large_files[hashlib.sha256(body).hexdigest()] = body
            status, reply = 200, {}
        elif self.headers.get("Authorization") == f"Bearer {TOKEN}":
            status, reply = self.server.answer(self.command, urlsplit(self.path).path, body)
        else:
            status, reply = 401, {"error": "Invalid credentials in Authorization header"}
        content = json.dumps(reply).encode()
        self.send_response(status)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = _reply

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Run a hub, and make it the only one that this process asks. Its user is logged in, and the cache is in `home`."""
    from huggingface_hub import constants

    with Hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
