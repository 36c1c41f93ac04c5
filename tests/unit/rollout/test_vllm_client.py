"""The client beside a scripted server: failures that the real one cannot be made to have, and NCCL without a GPU."""

import base64
import json
import queue
import signal
import threading
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch

from opsd.config import RolloutSettings
from opsd.errors import UserError
from opsd.rollout import VllmEngine
from opsd.setup.rollout_servers import find_servers
from opsd.step import WeightSync
from opsd.types import FinishReason, Trajectory
from opsd.vllm import NcclSender, Server, map_concurrently, nccl, server, uses_nccl, weight_transfer
from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.parts import ids_of, make_config, make_groups, make_models
from tests.support.scripted_episodes import ScriptedEpisode, play_naively, prompt_of, turns_of


@pytest.fixture
def scripted(monkeypatch):
    """Makes a `Server` whose answers come from `answer(path, body)`, as a status and a body."""
    started = []
    monkeypatch.setattr(server, "MAX_RETRY_PAUSE", 0)
    # Each client would read the system's certificates, which is slow, and these servers speak plain HTTP.
    monkeypatch.setattr("ssl.SSLContext.load_verify_locations", lambda *_, **__: None)

    def start(answer, **settings):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                text = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                client.calls.append(self.path)
                status, body = answer(self.path, json.loads(text or "null"))
                with suppress(ConnectionError):  # the client may have given up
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
    given_up = threading.Event()

    def answer_late(*_):
        given_up.wait(30)
        return 200, {}

    client = scripted(answer_late, timeout=0.05, retries=1)
    with pytest.raises(UserError, match=r"no answer to /a in 0.05 s \(rollout.timeout\). It was tried 2"):
        client.call("/a")
    given_up.set()


def test_a_cache_that_is_not_reset_is_an_error(scripted):
    client = scripted(lambda *_: (200, {"success": False}))
    with pytest.raises(UserError, match="cannot reset its prefix cache"):
        client.begin_version("a")


def test_the_first_error_does_not_wait_for_the_other_requests():
    released = threading.Event()
    with pytest.raises(ZeroDivisionError):
        map_concurrently(lambda number: released.wait() if number else 1 / number, [1, 0, 2])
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
    groups = sample_from(*servers)
    assert ids_of(groups) == [tuple((20 * number + n,) for n in range(11)) for number in range(4)]
    assert groups[0][5] == Trajectory((5,), (True,), FinishReason.STOP_STRING, sampler_logprobs=(-1,))
    assert [len(each.calls) for each in servers] == [4, 4]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"finish_reason": "abort"}, "gave up on a sample"),
        ({"finish_reason": "length"}, "cut a sample at 1 tokens"),
        ({"token_ids": [270]}, "sampled id 270"),
        ({"logprobs": {"content": []}}, "0 log-probabilities"),
        ({"weight_versions": None}, "stale weights"),
    ],
)
def test_a_bad_sample_is_never_trained_on(scripted, sample_from, changes, words):
    with pytest.raises(UserError, match=words):
        sample_from(scripted(generating(**changes)))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return make_models(checkpoints.llava_onevision(tmp_path_factory.mktemp("llava"), layers=1))


def engine_for(models, *servers):
    return VllmEngine(servers, models.rollout_engine, models.vocabulary, 272)


def counting(bodies):
    """Answers with one id that depends on the request's ids and its seed, and keeps the request in `bodies`."""

    def answer(path, body):
        bodies.append(body)
        token = (sum(body["token_ids"]) + body["sampling_params"]["seed"]) % 250
        return generating(token_ids=[token])(path, body)

    return answer


def test_each_episode_goes_on_by_its_ids_on_one_server_and_at_its_own_pace(scripted, llava):
    family = llava.student.network.family
    prompts = [prompt_of(family, "Guess."), prompt_of(family, "Go.")]
    slow_tool = Future()
    threads = set()

    def on_turn(episode):
        threads.add(threading.current_thread())
        if episode is episodes[-1] and len(episode.turns) == 3:
            slow_tool.set_result(None)
        return slow_tool if episode is episodes[0] else None

    def make(on_turn=lambda episode: None):
        return [ScriptedEpisode(family, prompts[seed // 2], seed, [["No."], ["Yes."]], on_turn) for seed in range(4)]

    episodes = make(on_turn)
    bodies = [], []
    engine_for(llava, *(scripted(counting(received)) for received in bodies)).play(episodes, RolloutSettings())
    assert threads == {threading.current_thread()}
    for prompt, received in zip(prompts, bodies, strict=True):
        assert [body["token_ids"][: len(prompt)] for body in received] == [prompt.ids.tolist()] * 6
        assert sorted(body["sampling_params"]["max_tokens"] for body in received) == [4, 4, 5, 5, 6, 6]

    expected = make()
    play_naively(engine_for(llava, scripted(counting([]))), expected, RolloutSettings())
    assert [episode.turns for episode in episodes] == [episode.turns for episode in expected]


def test_the_local_engine_takes_over_from_what_a_request_cannot_express(scripted, llava, caplog):
    family = llava.student.network.family
    prompts = [prompt_of(family, "Guess."), prompt_of(family, 1, 2, "Which?")]
    script = [["No."], [3, 4, "Both."], ["Yes."]]
    settings = RolloutSettings(max_new_tokens=500)
    episodes = [ScriptedEpisode(family, prompt, 5, script) for prompt in prompts]
    engine_for(llava, scripted(counting([]))).play(episodes, settings)
    served = [[turn.sampler_logprobs is not None for turn in episode.turns] for episode in episodes]
    assert served == [[True, True, False, False], [False] * 4]
    assert caplog.text.count("sampled by the native engine") == 1

    expected = [ScriptedEpisode(family, prompt, 5, script) for prompt in prompts]
    for turn in episodes[0].turns[:2]:
        expected[0].end_turn(turn)
        expected[0].observe()
    play_naively(llava.rollout_engine, expected, settings)
    assert turns_of(episodes) == turns_of(expected)


def test_a_server_that_reads_an_observations_image_as_other_ids_is_refused(scripted, llava):
    family = llava.student.network.family
    bodies = []  # this server expands no marker
    episode = ScriptedEpisode(family, prompt_of(family, "Guess."), 0, [[3, "Look."]])
    with pytest.raises(UserError, match="reads this prompt as"):
        engine_for(llava, scripted(counting(bodies))).play([episode], RolloutSettings())
    assert bodies[1]["token_ids"].count(checkpoints.IMAGE) == len(bodies[1]["content_parts"]) == 1


@pytest.mark.parametrize("failure", [UserError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_waits_for_no_other_episode(scripted, llava, failure):
    family = llava.student.network.family
    slow_prompt = prompt_of(family, "Think for long.")
    slow_was_asked = threading.Event()
    released = threading.Event()
    answered = []

    def answer(path, body):
        if body["token_ids"] == slow_prompt.ids.tolist():
            slow_was_asked.set()
        elif slow_was_asked.wait(30) and failure is UserError:
            return 400, {"error": {"message": "Too long."}}
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(30)
        answered.append(body)
        return 400, {}

    episodes = [ScriptedEpisode(family, prompt, 0, []) for prompt in (slow_prompt, prompt_of(family, "Fail."))]
    with pytest.raises(failure):
        engine_for(llava, scripted(answer)).play(episodes, RolloutSettings())
    assert not answered
    released.set()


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
    assert nccl.nccl_version() == ".".join(map(str, torch.cuda.nccl.version()))


class StatefulVllm:
    """Answers as vLLM 0.35 does, whose pause and whose open update outlast the job that began them."""

    def __init__(self, nccl_versions=("2.30.7",), variables=None):
        packages = ["nccl4py==0.1.0", *(f"nvidia-nccl-cu13=={version}" for version in nccl_versions), "torch==2.14.0"]
        self.info = {"vllm_env": variables or {}, "system_env": {"pip_packages": "\n".join(packages)}}
        self.is_paused = False
        self.is_updating = False
        self.failing_routes = set()
        self.paused_during_loads = []

    def __call__(self, path, body):
        is_out_of_turn = path == ("/start_weight_update" if self.is_updating else "/finish_weight_update")
        if path in self.failing_routes or is_out_of_turn:
            return 500, {"error": {"message": f"{path} has failed"}}
        if path == "/collective_rpc" and body["method"] == "has_incomplete_weight_update":
            return 200, {"results": [str(self.is_updating)] * 2}
        if path in ("/pause", "/resume"):
            self.is_paused = path == "/pause"
        if path in ("/start_weight_update", "/finish_weight_update"):
            self.is_updating = path == "/start_weight_update"
        if path in ("/collective_rpc", "/update_weights"):
            self.paused_during_loads.append(self.is_paused)
        return 200, {"data": [{"id": "org/model"}], "success": True, "world_size": 2, **self.info}


@pytest.fixture
def connect(monkeypatch, tmp_path):
    """Makes the weight sync of a job that has one rank on a GPU, NCCL 2.30.7, and a model of one weight."""
    communicator = SimpleNamespace(unique_id=b"id", join=lambda _: None, broadcast=lambda _: None, abort=lambda: None)
    monkeypatch.setattr(weight_transfer, "Communicator", lambda _: communicator)
    monkeypatch.setattr(weight_transfer, "nccl_version", lambda: "2.30.7")
    monkeypatch.setattr("opsd.step.weight_sync.unwrap_peft", lambda model: model)
    monkeypatch.setattr("opsd.step.weight_sync.merged_weights_by_layer", lambda *_: [{"a": torch.ones(1)}])
    monkeypatch.setattr("opsd.step.weight_sync.write_model", lambda *_, **__: None)
    monkeypatch.setattr("opsd.setup.rollout_servers.served_model", lambda config: config.student.model)
    world = SimpleNamespace(
        dp_rank=0,
        device=torch.device("cuda"),
        shards=SimpleNamespace(whole=None),
        sync_errors=nullcontext,
        run_on_main=lambda task: task(),
    )
    vocabulary = SimpleNamespace(stop_ids=(), placeholder_ids=(), width=8)
    models = SimpleNamespace(rollout_engine=None, vocabulary=vocabulary, exported=None)

    def connect(client, **rollout):
        rollout |= {"engine": "vllm", "url": client.url, "retries": 1}
        settings = {f"rollout.{key}": value for key, value in rollout.items()}
        config = make_config(settings | {"student.model": "org/model", "output_dir": str(tmp_path)})
        return WeightSync(find_servers(config, world), models, SimpleNamespace(head_width=8), config, world)

    return connect


@pytest.mark.parametrize("way", ["nccl", "disk"])
def test_a_server_is_paused_for_each_update_and_resumed_even_if_that_fails(scripted, connect, way):
    vllm = StatefulVllm()
    client = scripted(vllm)
    weight_sync = connect(client, weight_transfer=way)
    weight_sync.send_weights()
    weight_sync.send_weights()
    assert vllm.paused_during_loads == [True, True] and not vllm.is_paused
    # One too many would fail on each worker of the server, and put their answers out of step.
    assert client.calls.count("/finish_weight_update") == client.calls.count("/start_weight_update")

    vllm.failing_routes = {"/collective_rpc", "/update_weights"}
    with pytest.raises(UserError, match=r"(/collective_rpc|/update_weights) has failed"):
        weight_sync.send_weights()
    assert not vllm.is_paused and not vllm.is_updating


@pytest.mark.parametrize("way", ["nccl", "disk"])
def test_connecting_ends_the_update_and_the_pause_that_a_killed_job_left(scripted, connect, way):
    vllm = StatefulVllm()
    vllm.is_paused = True
    vllm.is_updating = True
    weight_sync = connect(scripted(vllm), weight_transfer=way)
    assert not vllm.is_paused and not vllm.is_updating
    weight_sync.send_weights()
    assert vllm.paused_during_loads == [True]


def test_an_attempt_that_broke_off_does_not_block_the_next(scripted, connect):
    vllm = StatefulVllm()
    failures = {"/update_weights": (502, {})}
    connect(scripted(lambda path, body: failures.pop(path, None) or vllm(path, body))).send_weights()
    assert not failures and vllm.paused_during_loads == [True]


@pytest.mark.parametrize(
    ("installation", "over_nccl"),
    [
        ({}, True),
        ({"nccl_versions": ["2.30.4"]}, False),
        ({"nccl_versions": []}, False),
        ({"nccl_versions": ["2.30.7", "2.28.9"]}, False),
        ({"variables": {"VLLM_NCCL_SO_PATH": "/opt/libnccl.so"}}, False),
    ],
)
def test_auto_takes_nccl_only_where_the_server_shows_the_same_version(scripted, connect, installation, over_nccl):
    vllm = StatefulVllm(**installation)
    client = scripted(vllm)
    connect(client).send_weights()
    assert ("/update_weights" in client.calls) == over_nccl and len(vllm.paused_during_loads) == 1


def test_the_warning_about_nccl_hides_a_servers_password(monkeypatch):
    monkeypatch.setattr(weight_transfer, "nccl_version", lambda: "2.30.7")
    monkeypatch.setattr(weight_transfer, "served_nccl_version", lambda _: "2.30.4")
    warnings = []
    monkeypatch.setattr(weight_transfer.log, "warning", warnings.append)
    assert not uses_nccl("auto", [SimpleNamespace(url="http://user:hunter2@127.0.0.1:1")], torch.device("cuda"))
    (warning,) = warnings
    assert "127.0.0.1:1" in warning and "hunter2" not in warning


def test_nccl_by_name_is_refused_for_another_version_and_tried_for_an_unknown_one(scripted, connect):
    with pytest.raises(UserError, match=r"has NCCL 2\.30\.4, and this job has 2\.30\.7.*weight_transfer to disk"):
        connect(scripted(StatefulVllm(["2.30.4"])), weight_transfer="nccl")

    vllm = StatefulVllm()
    vllm.failing_routes = {"/server_info"}
    client = scripted(vllm)
    connect(client, weight_transfer="nccl").send_weights()
    assert "/update_weights" in client.calls


@pytest.mark.gpu
@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="this torch has no NCCL")
def test_auto_compares_with_the_nccl_that_torch_uses_on_the_gpu(scripted):
    version = ".".join(map(str, torch.cuda.nccl.version()))
    assert uses_nccl("auto", [scripted(StatefulVllm([version]))], torch.device("cuda"))
    assert not uses_nccl("auto", [scripted(StatefulVllm(["2.9.0"]))], torch.device("cuda"))


@pytest.mark.parametrize(("variables", "limit"), [({}, 4), ({"VLLM_MAX_STOP_STRINGS": 6}, 6)])
def test_more_stop_strings_than_the_server_takes_are_refused_on_connecting(scripted, connect, variables, limit):
    client = scripted(StatefulVllm(variables=variables))
    stops = [f"end {number}" for number in range(limit)]
    connect(client, stop=[*stops, stops[0]])
    with pytest.raises(UserError, match=f"takes {limit} stop strings, and rollout.stop has {limit + 1}"):
        connect(client, stop=[*stops, "one more"])
