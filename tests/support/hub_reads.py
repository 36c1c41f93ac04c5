"""A stand-in on loopback for the hub, from which this process then reads its models."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants


class FolderHub(BaseHTTPRequestHandler):
    """Serves `server.repositories`, which maps a name to its one commit and the folder with its files."""

    def do_HEAD(self):
        name, _, rest = self.path.lstrip("/").partition("/resolve/")
        revision, _, filename = rest.partition("/")
        if name not in self.server.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, folder = self.server.repositories[name]
        if revision not in ("main", commit):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not (folder / filename).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (folder / filename).read_bytes()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}, content)

    def do_GET(self):
        if "/tree/" in self.path:  # transformers lists a folder of further chat templates
            self._answer(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self.do_HEAD()

    def _answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving_as_hub(handler, tmp_path, monkeypatch):
    """Point huggingface_hub at a server with this handler, and at an empty cache in `tmp_path`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
