"""Episodes against vLLM's own server in which one observation has two images, which it would tile otherwise."""

import math
from types import SimpleNamespace

import pytest

from tests.support.checks.training.vllm_runs import (
    GREEDY_STEPS,
    LOGPROB_SHIFT,
    TEACHERS_TOP_K,
    Pairs,
    assert_played_as_natively,
    playing,
    restore_server,
    shift_the_servers_logprobs,
    train_natively,
)
from tests.support.games import write_game_rows
from tests.support.ranks import train
from tests.support.vllm_server import llava, vllm_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = llava(folder / "served", seed=1)
    with vllm_server(model, folder / "server.log") as url:
        yield SimpleNamespace(url=url, model=model, other_model=llava(folder / "other"))


def test_the_native_engine_takes_over_and_only_the_servers_turns_are_weighed(tmp_path, server):
    settings = GREEDY_STEPS | playing(Pairs, tmp_path, turns=(5,))
    settings |= {"student.model": server.model, "teacher.model": server.other_model}
    settings |= {"rollout.engine": "vllm", "rollout.url": server.url}
    native_run = train_natively(tmp_path, settings)
    served_run = train(tmp_path / "served", settings | {"train.zero_stage": 3}, ranks=2).succeeded()
    assert served_run.output.count("sampled by the native engine") == 1
    assert_played_as_natively(served_run, native_run, turns=(5,))

    settings["rollout.importance_cap"] = 2
    (step,) = train(tmp_path / "weighed", settings, prepare=shift_the_servers_logprobs).succeeded().steps
    assert step["vllm/logprob_gap"] == pytest.approx(LOGPROB_SHIFT, rel=1e-3)
    assert 1.01 < step["loss"] / native_run.steps[0]["loss"] < math.exp(LOGPROB_SHIFT) - 0.01


def test_a_served_teacher_leaves_such_an_episode_out_of_evaluation_and_refuses_it_in_training(tmp_path, server):
    restore_server(server.url, server.model)
    held_out = tmp_path / "held out"
    held_out.mkdir()
    settings = GREEDY_STEPS | TEACHERS_TOP_K | playing(Pairs, tmp_path, turns=(4,))
    settings |= {"student.model": server.other_model, "teacher.model": server.model, "teacher.url": server.url}
    settings["data.eval"] = write_game_rows(held_out, turns=(2, 4))
    result = train(tmp_path, settings).refused("games.jsonl", "teacher.url cannot score this episode")
    assert "The divergence leaves out 1 held-out example(s)" in result.output
