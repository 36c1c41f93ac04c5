"""Which thread runs a call, which calls overlap, and what becomes of one that does not return."""

import asyncio
import contextlib
import gc
import io
import os
import random
import signal
import sqlite3
import threading
import time
from functools import cache, partial
from random import seed

import pytest

from opsd.episodes import Environments
from opsd.episodes.main_thread import why_main_thread
from tests.support.games import Gallery
from tests.support.hosting import PATIENCE, answer, begin, call, our_threads, texts
from tests.support.parts import make_config

ENDLESS_QUERY = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
TIMED_OUT = "{'error': 'Tool work timed out after 0.3 s.'}"


def as_tool(function):
    function.__name__ = "work"
    function.__doc__ = "Work."
    return function


def test_all_episodes_calls_run_at_once_and_so_do_a_turns_async_ones(open_environments):
    threads_meet = threading.Barrier(4)
    tasks_meet = asyncio.Barrier(6)

    async def meet():
        """Meet."""
        await tasks_meet.wait()
        return "met"

    hosts = begin(open_environments(tools=[as_tool(lambda: threads_meet.wait(PATIENCE) >= 0), meet]), 3)
    pendings = [host.call([call("work"), call("meet"), call("meet")]) for host in hosts]
    assert not any(pending.future.done() for pending in pendings)
    threads_meet.wait(PATIENCE)
    assert [texts(pending) for pending in pendings] == [["True", "met", "met"]] * 3


@pytest.mark.parametrize("most_calls", [1, 2])
def test_calls_wait_for_a_slot_and_that_is_not_held_against_them(open_environments, most_calls):
    running = []

    def work():
        running.append(None)
        most_running = len(running)
        time.sleep(0.05)
        running.pop()
        return most_running

    environments = open_environments(tools=[as_tool(work)], max_concurrent_calls=most_calls, tool_timeout=0.5)
    pendings = [host.call([call("work")]) for host in begin(environments, 12 * most_calls)]
    assert max(int(texts(pending)[0]) for pending in reversed(pendings)) == most_calls


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        self.thread = threading.current_thread()

    def reset(self):
        self.connection.execute("SELECT 1")

    def query(self, sql: str) -> list:
        """Run a query.

        Args:
            sql: The query.
        """
        return self.connection.execute(sql).fetchall()

    def work(self):
        """Block in a way that nothing can interrupt."""
        self.gate.acquire(timeout=PATIENCE)

    def get_reward(self):
        return self.connection.execute("SELECT 7").fetchone()[0]


def test_an_instance_keeps_to_one_thread_and_an_endless_query_is_aborted(open_environments):
    environments = open_environments(environment=Database, tool_timeout=0.3)
    for _ in range(2):
        hosts = begin(environments, 3)
        assert [answer(host, "query", sql="SELECT 1") for host in hosts] == ["[(1,)]"] * 3
    assert len({threading.current_thread(), *(host.environment.thread for host in hosts)}) == 4
    assert "timed out" in answer(hosts[0], "query", sql=ENDLESS_QUERY)
    assert hosts[0].reward().result() == 7


def hang(host):
    host.environment.gate = threading.Semaphore(0)
    assert answer(host, "work") == TIMED_OUT
    return host.environment.gate


def test_a_hanging_call_holds_up_no_other_and_its_instance_is_dropped(open_environments):
    class Stuck(Database):
        def get_reward(self):
            return 1

    environments = open_environments(environment=Stuck, tool_timeout=0.3)
    stuck, sound = begin(environments, 2)
    gate = hang(stuck)
    reward = stuck.reward()
    reward.future.result(PATIENCE / 2)
    assert reward.result() == 1
    instances = [host.environment for host in begin(environments, 2)]
    assert stuck.environment not in instances
    assert sound.environment in instances
    gate.release()


def test_a_call_that_needs_the_hanging_thread_waits_for_it(open_environments):
    (host,) = begin(open_environments(environment=Database, tool_timeout=0.3))
    threading.Timer(0.1, hang(host).release).start()
    assert host.reward().result() == 7


@pytest.mark.parametrize("kind", ["plain", "main thread", "async", "awaiting"])
def test_an_overdue_call_is_ended_though_it_retries(open_environments, kind):
    ended = threading.Event()

    def spin():
        try:
            while True:
                with contextlib.suppress(Exception):
                    time.sleep(1000 if kind == "main thread" else 0.001)
        finally:
            ended.set()

    async def work():
        try:
            await asyncio.sleep(1000 if kind == "awaiting" else 0)
            spin()
        finally:
            ended.set()

    tool = as_tool(work if kind in ("async", "awaiting") else spin)
    most_calls = 1 if kind == "main thread" else None
    (host,) = begin(open_environments(tools=[tool], tool_timeout=0.3, max_concurrent_calls=most_calls))
    assert answer(host, "work") == TIMED_OUT
    assert ended.wait(PATIENCE)


def test_async_calls_go_on_when_one_blocks_the_loop_for_good(open_environments):
    gate = threading.Semaphore(0)
    blocking = threading.Event()

    async def work():
        blocking.set()
        gate.acquire(timeout=2 * PATIENCE)

    async def ping():
        """Answer."""
        return "pong"

    first, second = begin(open_environments(tools=[as_tool(work), ping], tool_timeout=0.3), 2)
    blocked = first.call([call("work")])
    blocking.wait(PATIENCE)
    assert answer(second, "ping") == "pong"
    assert texts(blocked) == [TIMED_OUT]
    gate.release()


@contextlib.contextmanager
def alarm():
    earlier = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGALRM, earlier)


def test_tools_that_need_the_main_thread_run_there_once_though_they_hide_errors(open_environments):
    connection = sqlite3.connect(":memory:")
    started = []

    def guarded():
        """Use an alarm."""
        started.append(None)
        with contextlib.suppress(Exception), alarm():
            return "guarded"

    def query():
        """Use the connection."""
        with contextlib.suppress(Exception):
            return connection.execute("SELECT 1").fetchall()

    hosts = begin(open_environments(tools=[guarded, query]), 2)
    pendings = [host.call([call("guarded"), call("query")]) for host in hosts]
    assert [texts(pending) for pending in pendings] == [["guarded", "[(1,)]"]] * 2
    assert len(started) == 2


def test_a_need_for_the_main_thread_that_shows_only_in_a_call_is_met_from_then_on(open_environments, caplog):
    threads = []

    def work():
        threads.append(threading.current_thread() is threading.main_thread())
        with globals()["alarm"]():
            return "done"

    (host,) = begin(open_environments(tools=[as_tool(work)]))
    assert [answer(host, "work"), answer(host, "work")] == ["done", "done"]
    assert threads == [False, True, True]
    assert "was repeated there" in caplog.text


def test_a_reward_function_can_use_an_environments_connection(open_environments):
    environments = open_environments({"reward.functions": [lambda environments: [0]]}, environment=Database)
    (host,) = begin(environments)
    assert host.environment.get_reward() == 7


def test_what_needs_the_main_thread_is_found_by_reading():
    from math_verify import verify

    @cache
    def connect():
        return sqlite3.connect(":memory:")

    def capture():
        from contextlib import redirect_stdout as redirect

        return redirect(io.StringIO())

    class Seeded(Gallery):
        def reset(self):
            seed(1)

    assert why_main_thread(lambda: verify(1, 1)) in ("signal.SIGALRM", "signal.alarm")
    assert why_main_thread(lambda: connect()) == "a shared SQLite connection"
    assert why_main_thread(lambda: asyncio.get_event_loop()) == "asyncio.get_event_loop"
    assert why_main_thread(capture) == "contextlib.redirect_stdout"
    assert why_main_thread(partial(lambda kind: kind(), Seeded)) == "random.seed"
    for harmless in (Gallery, Database, lambda: time.sleep(random.Random(1).random()), lambda: os.kill(0, 0)):
        assert why_main_thread(harmless) is None


@pytest.mark.parametrize("most_calls", [None, 1])
def test_ctrl_c_does_not_wait_for_a_tool_and_closing_ends_the_threads(open_environments, most_calls):
    earlier = our_threads()
    gate = threading.Semaphore(0)
    is_waiting = threading.Event()

    def work():
        is_waiting.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        gate.acquire(timeout=PATIENCE)

    environments = open_environments(environment=Database, max_concurrent_calls=most_calls)
    begin(environments, 3)
    with_tool = open_environments(tools=[as_tool(work)], max_concurrent_calls=most_calls)
    pending = begin(with_tool)[0].call([call("work"), call("work")])
    with pytest.raises(KeyboardInterrupt):
        is_waiting.set()
        pending.result()
    environments.close()
    with_tool.close()
    threads = our_threads() - earlier
    assert all(thread.daemon for thread in threads)
    gate.release()
    for thread in threads:
        thread.join(PATIENCE)
    assert not our_threads() - earlier


def test_threads_end_when_their_environments_are_forgotten():
    class Waking(Database):
        async def reset(self):
            pass

    earlier = our_threads()
    environments = Environments(make_config({"rollout.environment": Waking}))
    begin(environments, 3)
    threads = our_threads() - earlier
    assert {thread.name for thread in threads} == {"opsd-episode", "opsd-environment", "opsd-event-loop"}
    del environments
    for _ in range(PATIENCE):  # a thread may not have let go of its last task yet
        gc.collect()
        for thread in threads:
            thread.join(0.1)
        if not our_threads() - earlier:
            break
    assert not our_threads() - earlier


def test_a_second_run_can_use_what_the_first_bound_to_its_loop(open_environments):
    lock = asyncio.Lock()

    async def work():
        async with lock:
            await asyncio.sleep(0)
        return "done"

    earlier = our_threads()
    loops = set()

    async def twice():
        """Contend for the lock, which binds it."""
        loops.add(asyncio.get_running_loop())
        return await asyncio.gather(work(), work())

    for _ in range(2):
        environments = open_environments(tools=[twice])
        assert answer(begin(environments)[0], "twice") == "['done', 'done']"
        environments.close()
        for thread in our_threads() - earlier:
            thread.join(PATIENCE)
    assert len(loops) == 1
    assert not loops.pop().is_running()
