"""The client beside a scripted server: failures that the real one cannot be made to have, and NCCL without a GPU."""

import base64
import json
import queue
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.rollout import NcclSender, VllmEngine
from opsd.rollout.vllm import nccl, weight_transfer
from opsd.vllm import Server, at_once, server
from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.parts import make_config, make_groups, make_models


@pytest.fixture
def scripted(monkeypatch):
    """Makes a `Server` whose answers come from `answer(path, body)`, as a status and a body."""
    started = []
    monkeypatch.setattr(server, "LONGEST_PAUSE", 0)

    def start(answer, **settings):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                client.calls.append(self.path)
                status, body = answer(self.path, json.loads(text or "null"))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            do_GET = do_POST

            def log_message(self, *_):
                pass

        started.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=started[-1].serve_forever, args=(0.01,), daemon=True).start()
        client = Server(f"http://127.0.0.1:{started[-1].server_port}", "org/model", RolloutSettings(**settings))
        client.calls = []
        return client

    yield start
    for each in started:
        each.shutdown()
        each.server_close()


def test_a_passing_failure_is_tried_again(scripted):
    answers = iter([(503, {}), (200, b"<html>a proxy</html>"), (200, {"ok": 1})])
    assert scripted(lambda *_: next(answers)).call("/a") == {"ok": 1}


@pytest.mark.parametrize(
    ("answer", "words", "tries"),
    [
        ((500, {"error": {"message": "The engine is dead."}}), "500: The engine is dead. It was tried 3 time", 3),
        ((404, {"error": {"message": "The model does not exist."}}), "does not exist", 3),
        ((400, {"error": {"message": "Too long."}}), "400: Too long.", 1),
        ((404, {"detail": "Not Found"}), "has no route /a. Start it with scripts/serve_vllm.sh", 1),
    ],
)
def test_a_lasting_failure_names_the_server_and_its_words(scripted, answer, words, tries):
    client = scripted(lambda *_: answer, retries=2)
    with pytest.raises(UserError, match=f"{client.url} .*{words}"):
        client.call("/a")
    assert len(client.calls) == tries


def test_a_slow_server_is_given_up_on(scripted):
    client = scripted(lambda *_: time.sleep(1) or (200, {}), timeout=0.2, retries=1)
    with pytest.raises(UserError, match=r"no answer to /a in 0.2 s \(rollout.timeout\). It was tried 2"):
        client.call("/a")


def test_a_cache_that_is_not_reset_is_an_error(scripted):
    client = scripted(lambda *_: (200, {"success": False}))
    with pytest.raises(UserError, match="cannot reset its prefix cache"):
        client.begin_version("a")


def test_the_first_error_does_not_wait_for_the_other_requests():
    released = threading.Event()
    with pytest.raises(ZeroDivisionError):
        at_once(lambda number: released.wait() if number else 1 / number, [1, 0, 2])
    released.set()


@pytest.mark.parametrize("given", ["http://127.0.0.1:8000", " 127.0.0.1:8000/ ", ["http://127.0.0.1:8000/v1/"]])
def test_an_address_reads_as_people_write_it(given):
    assert make_config({"rollout.url": given}).rollout.url == ("http://127.0.0.1:8000",)


@pytest.mark.parametrize(
    ("url", "words"), [(None, "needs rollout.url"), ("ftp://a", "should be an address"), (["a:1", "a:1/"], "twice")]
)
def test_a_bad_address_is_refused(url, words):
    with pytest.raises(UserError, match=words):
        make_config({"rollout.engine": "vllm", "rollout.url": url})


def generating(**changes):
    """Each sample is the number of its seed."""

    def answer(_, body):
        seed, count = (body["sampling_params"][key] for key in ("seed", "n"))
        common = {
            "finish_reason": "stop",
            "weight_versions": [{"version": ""}],
            "logprobs": {"content": [{"logprob": -1}]},
        }
        choices = [{"index": n, "token_ids": [seed + n], **common, **changes} for n in reversed(range(count))]
        return 200, {"prompt_token_ids": body["token_ids"], "choices": choices}

    return answer


@pytest.fixture(scope="module")
def sample_from(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    models = make_models(checkpoints.text_model(folder / "model"))
    prompts = [group.student for group in make_groups(models, write_rows_for((), folder))][:4]
    seeds = [range(20 * number, 20 * number + 11) for number in range(4)]
    return lambda *servers: VllmEngine(servers, models.rollout_engine, models.vocabulary, 272).sample(
        prompts, seeds, RolloutSettings()
    )


def test_prompts_are_shared_among_servers_and_their_samples_come_back_in_order(scripted, sample_from):
    servers = scripted(generating()), scripted(generating())
    assert sample_from(*servers) == [tuple((20 * number + n,) for n in range(11)) for number in range(4)]
    assert [len(each.calls) for each in servers] == [4, 4]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"finish_reason": "abort"}, "gave up on a sample"),
        ({"finish_reason": "length"}, "cut a sample at 1 tokens"),
        ({"token_ids": [270]}, "sampled id 270"),
        ({"weight_versions": None}, "stale weights"),
    ],
)
def test_a_bad_sample_is_never_trained_on(scripted, sample_from, changes, words):
    with pytest.raises(UserError, match=words):
        sample_from(scripted(generating(**changes)))


class Wire:
    """Stands in for a communicator. As NCCL's do, its calls return only once the server has made the matching ones."""

    unique_id = bytes(range(128))

    def __init__(self):
        self.passed, self.made, self.aborted = queue.Queue(), 0, 0

    def __call__(self, device):
        self.made += 1
        return self

    def join(self, sent):
        self.passed.put(sent)
        self.passed.join()

    broadcast = join

    def abort(self):
        self.aborted += 1
        self.take()

    def take(self):
        sent = self.passed.get(timeout=30)
        self.passed.task_done()
        return sent


def test_weights_are_broadcast_as_announced_and_a_failed_transfer_starts_anew(scripted, monkeypatch):
    wire, received, failures = Wire(), [], [(500, {})]
    monkeypatch.setattr(weight_transfer, "Communicator", wire)

    def answer(path, body):
        if path == "/init_weight_transfer_engine":
            info = body["init_info"]
            assert base64.b64decode(info["nccl_unique_id_b64"]) == wire.unique_id
            assert wire.take() == info["world_size"] == info["rank_offset"] + 2 == 3
        if path == "/update_weights":
            if failures:
                return failures.pop()
            announced = zip(*(body["update_info"][key] for key in ("names", "dtype_names", "shapes")), strict=True)
            received.extend((*each, wire.take()) for each in announced)
        return 200, {"world_size": 2}

    client, weights = scripted(answer), {"a": torch.ones(2, 3, dtype=torch.bfloat16)}
    sender = NcclSender(client, torch.device("cpu"))
    sender.send(lambda: [weights])
    sender.send(lambda: [weights])
    assert received == [("a", "bfloat16", [2, 3], weights["a"])] * 2 and (wire.made, wire.aborted) == (2, 1)
    assert client.calls[-6:] == ["/start_weight_update", "/update_weights", "/finish_weight_update"] * 2


def test_the_nccl_library_takes_these_calls(monkeypatch):
    """Without a GPU, it gets as far as an id, and as refusing a broadcast that has no communicator."""
    if not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    communicator = nccl.Communicator(torch.device("cpu"))
    assert len(communicator.unique_id) == 128 and any(communicator.unique_id)
    with pytest.raises(nccl.NcclError, match="ncclBroadcast: invalid argument"):
        communicator.broadcast(torch.ones(3))
