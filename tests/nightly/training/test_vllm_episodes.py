"""Episodes with a tool against vLLM's own server, whose context here holds the tool's schema too."""

import json
import re
from types import SimpleNamespace

import httpx2
import pytest
from transformers import AutoTokenizer

from tests.support import checkpoints
from tests.support.checks.training.vllm_runs import (
    GREEDY_STEPS,
    SAMPLED_TOKEN,
    assert_taught_as_locally,
    assert_trained_as_natively,
    restore_server,
    train_natively,
    train_with_local_teacher,
)
from tests.support.episode_oracle import sampled_turns
from tests.support.games import write_game_rows
from tests.support.ranks import train
from tests.support.vllm_server import ARGUMENTS, vllm_server

CALLS = [
    f"<tool_call>{json.dumps({'name': 'square', 'arguments': {'number': number}})}</tool_call>" for number in range(250)
]


def square(number: int) -> str:
    """Square a number.

    Args:
        number: Any number.
    """
    return f"The square is {number**2}."


def calling_model(folder, seed):
    """Make a random model that calls the tool often, since half of its tokens are whole calls."""
    model = checkpoints.text_model(folder, seed=seed, model_type="qwen3", hidden=128, head_dim=32, vocab_size=512)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(CALLS)
    tokenizer.save_pretrained(model)
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = calling_model(folder / "served", seed=0)
    with vllm_server(model, folder / "server.log", [*ARGUMENTS, "--max-model-len=2048"]) as url:
        yield SimpleNamespace(url=url, model=model, other_model=calling_model(folder / "other", seed=1))


@pytest.fixture
def calling(tmp_path):
    return GREEDY_STEPS | {
        "data.train": write_game_rows(tmp_path),
        "rollout.tools": [f"{__name__}:square"],
        "rollout.samples_per_prompt": 1,
        "rollout.max_turns": 3,
        "rollout.max_turn_tokens": 3,
        "rollout.max_new_tokens": 600,
        "train.steps": 2,
    }


def counter(url, name):
    metrics = httpx2.get(f"{url}/metrics", trust_env=False).text
    return float(re.search(rf"^vllm:{name}_total\S* (\S+)", metrics, re.MULTILINE)[1])


def test_greedy_episodes_with_a_tool_are_the_native_engines_and_their_history_is_cached(tmp_path, server, calling):
    settings = calling | {"student.model": server.model, "teacher.model": server.other_model}
    settings |= {"rollout.engine": "vllm", "rollout.url": server.url}
    served_run = train(tmp_path, settings).succeeded()
    native_run = train_natively(tmp_path, settings)
    assert_trained_as_natively(served_run, native_run)
    assert served_run.rollouts == native_run.rollouts

    tokenizer = AutoTokenizer.from_pretrained(server.model)
    answered = [tokenizer.decode(rollout["completion_ids"]).count("The square is") for rollout in served_run.rollouts]
    assert max(answered) >= 2
    turns = sum(len(sampled_turns(rollout)) for rollout in served_run.rollouts)
    assert turns > len(served_run.rollouts)

    assert counter(server.url, "prefix_cache_hits") > counter(server.url, "prefix_cache_queries") / 2


def test_a_served_teacher_scores_episodes_with_a_tool_as_a_local_one(tmp_path, server, calling):
    restore_server(server.url, server.model)
    settings = calling | SAMPLED_TOKEN | {"student.model": server.other_model, "teacher.model": server.model}
    settings |= {"teacher.url": server.url, "rollout.temperature": 1, "train.steps": 1}
    served_run = train(tmp_path, settings).succeeded()
    assert any(0 in rollout["loss_mask"] for rollout in served_run.rollouts)
    assert_taught_as_locally(served_run, train_with_local_teacher(tmp_path, settings), settings)
