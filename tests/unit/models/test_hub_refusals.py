"""What a user is told when the hub refuses a model. The hub is a mock on loopback."""

from http.server import BaseHTTPRequestHandler

import pytest
import torch

from opsd.errors import UserError
from opsd.holders import open_model
from tests.support import checkpoints
from tests.support.hub_reads import serving_as_hub
from tests.support.parts import CPU

COMMIT = "a" * 40


class RefusingHub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, headers = self.server.answer
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_as_hub(RefusingHub, tmp_path, monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("status", "headers", "words"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "the model is gated.*hf auth login"),
        (403, {"X-Error-Code": "GatedRepo"}, "the model is gated.*Ask for access"),
        (
            401,
            {"X-Error-Code": "RepoNotFound"},
            "Check the spelling.*private.*hf auth login",
        ),
        (404, {"X-Error-Code": "RepoNotFound"}, "no model on the hub has that name"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no branch, tag or commit named v9. Check teacher.revision$"),
        (404, {"X-Error-Code": "EntryNotFound"}, "it has no config.json"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "your token.*hf auth login"),
        (403, {}, "forbids access.*hf auth login"),
    ],
)
def test_a_refusal_names_its_cause(hub, status, headers, words):
    hub.answer = status, headers
    with pytest.raises(UserError, match=f"^teacher.model: cannot load someone/model: .*{words}"):
        open_model("teacher", "someone/model", {}, "v9")


def test_a_slip_in_a_relative_path_is_named_as_one(hub, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    hub.answer = 403, {}
    with pytest.raises(UserError, match=r"cannot load runs/frist: no such folder\. As a name on the hub, .*forbids"):
        open_model("student", "runs/frist", {})


def test_a_cached_model_serves_behind_a_gate_and_the_run_says_so(hub, tmp_path, caplog):
    checkpoints.text_model(tmp_path / "models--someone--model/snapshots" / COMMIT)
    hub.answer = 403, {"X-Error-Code": "GatedRepo"}
    with caplog.at_level("INFO", "opsd"):
        model = open_model("student", "someone/model", {}, COMMIT).load_model(torch.float32, CPU)
    assert model.config.model_type == "llama"
    assert f"at commit {COMMIT} in the cache. The model is gated" in caplog.text
