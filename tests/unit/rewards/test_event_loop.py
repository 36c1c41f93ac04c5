"""Async rewards, from a script and from inside a running event loop, as in Jupyter."""

import asyncio
import signal
import socket
import sys
import threading

import pytest

from opsd.errors import UserError
from opsd.rewards.custom import CustomReward
from opsd.rewards.time_limit import TimeLimit
from opsd.types import Replies
from tests.support.files import write_rows
from tests.support.parts import read_examples


@pytest.fixture
def score(tmp_path):
    (example,) = read_examples(write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "answer": "A", "hint": "H"}]))

    def from_a_script(function, seconds=None):
        reward = CustomReward("judge", None, "reward.functions", TimeLimit(seconds), {"judge": function})
        return reward(example, Replies(["reply"], [(1,)]), 1)[0].value

    return from_a_script


@pytest.fixture
def score_in_a_cell(score):
    async def cell(*arguments):
        return score(*arguments)

    return lambda *arguments: asyncio.run(cell(*arguments))


def test_a_reward_keeps_its_connection_between_calls_and_runs(score, score_in_a_cell):
    client, server = socket.socketpair()
    connection = []

    async def judge():
        if not connection:
            connection.extend(await asyncio.open_connection(sock=client))
        reader, _ = connection
        asyncio.get_running_loop().call_soon(server.send, b"0.5\n")
        return [float(await reader.readline())]

    async def hang_up():
        _, writer = connection
        writer.close()
        await writer.wait_closed()
        return [0]

    with server:
        assert [call(judge) for call in (score_in_a_cell, score_in_a_cell, score, score)] == [0.5] * 4
        score(hang_up)


def test_outside_a_loop_a_reward_can_use_signals(score):
    async def judge():
        signal.signal(signal.SIGWINCH, signal.getsignal(signal.SIGWINCH))
        return [1]

    assert score(judge) == 1


@pytest.mark.parametrize("caller", ["score", "score_in_a_cell"])
def test_the_time_limit_cancels_a_reward(request, caller):
    cancelled = threading.Event()

    async def judge():
        try:
            await asyncio.sleep(200)
        finally:
            cancelled.set()

    with pytest.raises(UserError, match=r"did not return within reward\.timeout"):
        request.getfixturevalue(caller)(judge, 0.3)
    assert cancelled.wait(60)


def test_a_reward_that_blocks_its_loop_past_the_limit_spares_the_next_run(score_in_a_cell):
    release = threading.Event()

    async def blocks():
        release.wait(200)

    async def judge():
        return [1]

    try:
        with pytest.raises(UserError, match=r"did not return within reward\.timeout"):
            score_in_a_cell(blocks, 0.3)
        assert score_in_a_cell(judge) == 1
    finally:
        release.set()


@pytest.mark.parametrize(("fail", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, r"called sys\.exit")])
def test_a_failure_in_a_cell_names_the_reward(score_in_a_cell, fail, message):
    async def judge():
        fail()

    with pytest.raises(UserError, match=f"the reward judge .*{message}"):
        score_in_a_cell(judge)
