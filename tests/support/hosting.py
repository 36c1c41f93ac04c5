"""Tools and environments without a model: their hosts, and calls as a model would make them."""

import json
import threading

import pytest

from opsd.episodes import Environments
from opsd.types import Call, Example, Message, View
from tests.support.parts import make_config

PATIENCE = 20  # seconds, after which a test that waits for another thread has failed


@pytest.fixture
def open_environments():
    """Open `Environments` from keys of `rollout`, and close them after the test."""
    opened = []

    def open_environments(settings=None, **rollout):
        rollout_settings = {f"rollout.{key}": value for key, value in rollout.items()}
        opened.append(Environments(make_config(rollout_settings | (settings or {}))))
        return opened[-1]

    yield open_environments
    for environments in opened:
        environments.close()


def example(**columns):
    view = View((Message("user", ("Go.",)),), ())
    return Example(1, "rows.jsonl, line 1", view, view, (), columns)


def begin(environments, count=1, **columns):
    """Return hosts whose environments have been reset."""
    hosts = environments.executors_for([example(**columns)] * count)
    for pending in [host.reset() for host in hosts]:
        pending.result()
    return hosts


def call(name, /, **arguments):
    return Call(name, json.dumps(arguments))


def texts(pending):
    """Wait as an engine does, and return what the model reads of each call."""
    pending.future.result(PATIENCE)
    return [message.text for message in pending.result().observation.messages]


def answer(host, name, /, **arguments):
    (text,) = texts(host.call([call(name, **arguments)]))
    return text


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("opsd-")}
