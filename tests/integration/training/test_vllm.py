"""Training against vLLM's own server. Each model's server starts once, which takes about a minute."""

import json
import math
import os
import socket
from functools import partial
from pathlib import Path

import httpx2
import pytest
import torch

from opsd.config import RolloutSettings
from opsd.models.families.llava_onevision import LlavaOnevision
from opsd.rollout import VllmEngine
from opsd.step import weight_sync as serving
from opsd.vllm import Server, served_nccl_version
from opsd.vllm.nccl import nccl_version
from tests.support import checkpoints
from tests.support.files import write_rows_for
from tests.support.oracle import load_plain
from tests.support.ranks import train
from tests.support.vllm_server import llava, text_model, vllm_server

# Large steps, so that a server with the last step's weights would sample otherwise.
GREEDY = {"rollout.temperature": 0, "rollout.samples_per_prompt": 2, "rollout.max_new_tokens": 8, "train.steps": 3}
GREEDY |= {
    "train.learning_rate": 0.02,
    "train.adam_epsilon": 1e-3,
    "train.prompts_per_step": 4,
    "train.warmup_steps": 0,
}
ONE_STEP = {"train.steps": 1}


def served(build, takes, folder):
    models = {"student.model": build(folder / "student"), "teacher.model": build(folder / "teacher", seed=1)}
    with vllm_server(models["student.model"], folder / "server.log") as url:
        yield (
            GREEDY
            | models
            | {"data.train": write_rows_for(takes, folder), "rollout.engine": "vllm", "rollout.url": url}
        )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    yield from served(text_model, (), tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    yield from served(llava, ("image",), tmp_path_factory.mktemp("vision"))


def natively(settings):
    return settings | {"rollout.engine": "native", "rollout.url": None}


def tokens(result):
    return [(row["step"], row["id"], row["completion_ids"]) for row in result.rollouts]


def assert_trains_as_the_native_engine(folder, settings, ranks=1):
    ours, theirs = train(folder / "native", natively(settings)).succeeded(), train(folder, settings, ranks).succeeded()
    assert tokens(theirs) == tokens(ours)
    assert [step["loss"] for step in theirs.steps] == pytest.approx([step["loss"] for step in ours.steps], rel=1e-4)
    assert all(0 < step["vllm/logprob_gap"] <= step["vllm/logprob_gap_max"] < 1e-3 for step in theirs.steps)
    return theirs


def post(url, path, **body):
    return httpx2.post(url + path, json=body, timeout=120, trust_env=False).raise_for_status()


@pytest.mark.parametrize("kind", ["text", "vision"])
def test_three_greedy_steps_give_the_native_tokens_and_losses_and_the_server_loads_final(tmp_path, request, kind):
    settings = request.getfixturevalue(kind) | {"student.freeze": []}
    result, url = assert_trains_as_the_native_engine(tmp_path, settings), settings["rollout.url"]
    assert len(result.steps) == 3 and ("native engine" in result.output) == (
        kind == "vision"
    )  # two rows have several images
    assert not list(result.folder.glob(".vllm/*.safetensors"))

    prompt, parameters = list(b"How many?"), {"temperature": 0, "max_tokens": 1, "logprobs": 0}
    post(url, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(result.folder / "final")})
    post(url, "/reset_prefix_cache")
    (choice,) = post(url, "/inference/v1/generate", token_ids=prompt, sampling_params=parameters).json()["choices"]
    trained, initial = (
        load_plain(model)(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[choice["token_ids"][0]].item()
        for model in (result.folder / "final", settings["student.model"])
    )
    assert choice["logprobs"]["content"][0]["logprob"] == pytest.approx(trained, abs=1e-4) != initial


@pytest.mark.parametrize(
    "layout",
    [
        {"train.zero_stage": 3, "student.lora": {"r": 4}},
        {"train.sequence_parallel_size": 2, "rollout.min_new_tokens": 5},
    ],
    ids=["LoRA under ZeRO-3", "sequence parallel"],
)
def test_two_ranks_train_as_one_does_natively(tmp_path, text, layout):
    alone = {key: value for key, value in layout.items() if not key.startswith("train.")}
    ours, theirs = (
        train(tmp_path / "native", natively(text) | alone).succeeded(),
        train(tmp_path, text | layout, 2).succeeded(),
    )
    assert tokens(theirs) == tokens(ours)
    assert [step["loss"] for step in theirs.steps] == pytest.approx([step["loss"] for step in ours.steps], rel=1e-4)


def test_an_image_budget_is_applied_first_and_a_video_is_sampled_here(tmp_path, vision):
    settings = {"data.train": write_rows_for(("image", "frames"), tmp_path), "data.image_token_budgets": [50]}
    result = assert_trains_as_the_native_engine(tmp_path, vision | settings | {"train.steps": 2})
    assert result.output.count("sampled by the native engine") == 1


def test_a_stop_string_ends_a_sample_where_the_native_engine_ends_it(tmp_path, text):
    free = train(tmp_path / "free", natively(text) | ONE_STEP).succeeded()
    stops = sorted({each for row in free.rollouts for each in row["text"][1:4] if each.isascii()})
    stopped = assert_trains_as_the_native_engine(tmp_path, text | ONE_STEP | {"rollout.stop": stops})
    assert tokens(stopped) != tokens(free)


def test_a_server_that_was_left_paused_serves_a_run_with_five_stop_strings(tmp_path, text):
    url = text["rollout.url"]
    post(url, "/pause")
    stops = [f"end {number}" for number in range(5)]
    assert_trains_as_the_native_engine(tmp_path, text | {"train.steps": 2, "rollout.stop": stops})
    assert httpx2.get(url + "/is_paused", trust_env=False).json() == {"is_paused": False}
    assert "POST /finish_weight_update" not in (Path(text["student.model"]).parent / "server.log").read_text()


def test_the_server_shows_the_version_of_nccl_that_it_shares_with_the_tests(text):
    if not torch.distributed.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    assert served_nccl_version(Server(text["rollout.url"], "unused", RolloutSettings())) == nccl_version()


def test_seeded_samples_repeat_differ_within_a_group_and_hold_no_barred_id(tmp_path, vision):
    settings = (
        vision | ONE_STEP | {"rollout.temperature": 2, "rollout.samples_per_prompt": 10, "train.prompts_per_step": 2}
    )
    first, second = (tokens(train(tmp_path / name, settings).succeeded()) for name in "ab")
    assert first == second and len({tuple(ids) for *_, ids in first}) >= 18
    assert all(
        token < 261 and token not in (checkpoints.IMAGE, checkpoints.VIDEO) for *_, ids in first for token in ids
    )


def shift_the_servers_logprobs():
    checked = VllmEngine._checked

    def shifted(*arguments):
        ids, logprobs = checked(*arguments)
        return ids, [each - 0.1 for each in logprobs]

    VllmEngine._checked = shifted


@pytest.mark.parametrize(("cap", "weight"), [(None, 1), (2, math.exp(0.1)), (1.05, 1.05)])
def test_an_importance_weight_is_the_ratio_up_to_its_cap(tmp_path, text, cap, weight):
    (plain,) = train(tmp_path / "native", natively(text) | ONE_STEP).succeeded().steps
    settings = text | ONE_STEP | {"rollout.importance_cap": cap}
    (step,) = train(tmp_path, settings, prepare=shift_the_servers_logprobs).succeeded().steps
    expected = {"vllm/logprob_gap": 0.1, "loss": plain["loss"] * weight, "grad_norm": plain["grad_norm"] * weight}
    expected |= {"vllm/importance_mean": weight, "vllm/importance_capped": cap == 1.05} if cap else {}
    assert {name: float(value) for name, value in expected.items()} == pytest.approx(
        {name: step[name] for name in expected}, rel=1e-3
    )


def hand_the_server_to_another_run():
    begin = Server.begin_version
    Server.begin_version = lambda server, version: begin(server, "another run's")


def test_a_sample_from_another_runs_weights_is_refused(tmp_path, text):
    train(tmp_path, text, prepare=hand_the_server_to_another_run).refused("stale weights", "another run uses it")


def lose_the_server_on_one_rank(port):
    sample, calls = VllmEngine.sample, []

    def failing(engine, *arguments):
        calls.append(None)
        if len(calls) == 2 and os.environ["RANK"] == "1":
            engine.servers[0]._client.base_url = f"http://127.0.0.1:{port}"
        return sample(engine, *arguments)

    VllmEngine.sample = failing


def test_a_server_that_is_lost_in_a_step_leaves_the_last_one_saved(tmp_path, text):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        prepare = partial(lose_the_server_on_one_rank, closed.getsockname()[1])
        result = train(tmp_path, text | {"rollout.retries": 1}, 2, prepare=prepare)
    result.refused("cannot be reached", "tried 2 time(s)", "Step 1 is saved")


def keep_the_first_weights():
    send, sent = serving.Serving._through_disk, []
    serving.Serving._through_disk = lambda *arguments: sent or sent.append(send(*arguments))


def test_stale_weights_stop_the_run_at_its_last_whole_step_from_which_it_resumes(tmp_path, text):
    train(tmp_path, text, prepare=keep_the_first_weights).refused("In step 2", "stale", "Step 1 is saved")
    assert len(assert_trains_as_the_native_engine(tmp_path, text).steps) == 3


def test_a_server_of_another_model_is_sent_no_weights(tmp_path, text, vision):
    before = httpx2.get(vision["rollout.url"] + "/weight_info", trust_env=False).json()
    settings = text | {"rollout.url": vision["rollout.url"], "rollout.retries": 1}
    train(tmp_path, settings).refused(f"serves {vision['student.model']}", text["student.model"], "2 time(s)")
    assert httpx2.get(vision["rollout.url"] + "/weight_info", trust_env=False).json() == before


def send_several_images():
    LlavaOnevision.tiles_images_singly = True


def test_a_prompt_that_the_server_reads_otherwise_is_refused(tmp_path, vision):
    result = train(tmp_path / "ids", vision, prepare=send_several_images)
    result.refused("rows.jsonl", "reads this prompt as", "--mm-processor-kwargs")
    settings = {"student.processor": {"do_normalize": False}, "rollout.max_logprob_gap": 1e-3}
    train(tmp_path / "pixels", vision | settings).refused("In step 1", "rollout.max_logprob_gap")


def test_a_sample_that_the_servers_context_cuts_short_is_refused(tmp_path, text):
    (tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a" * 485}))
    settings = {"data.train": str(tmp_path / "long.jsonl"), "rollout.min_new_tokens": 30, "rollout.max_new_tokens": 30}
    train(tmp_path, text | settings | {"train.prompts_per_step": 1}).refused("long.jsonl", "--max-model-len")
