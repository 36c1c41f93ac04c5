"""How environments are made, chosen, reset and blamed."""

import json
import time
from functools import partial

import pytest
from PIL import Image

from opsd.data import Source, unread_columns
from opsd.errors import UserError
from tests.support.files import write_rows
from tests.support.games import Echo
from tests.support.hosting import answer, begin, example
from tests.support.parts import make_config, read_examples


class Counter:
    """Written as for TRL."""

    def __init__(self, stride=1):
        self.stride = stride
        self.step = 0  # no method, so the others are tools

    def reset(self, **row):
        self.row = row
        self.count = 0

    def up(self) -> int:
        """Count up."""
        self.count += self.stride
        return self.count

    async def down(self) -> int:
        """Count down."""
        self.count -= self.stride
        return self.count

    @property
    def half(self):
        raise AssertionError("a property is no tool")

    async def get_reward(self):
        return self.count


def clock() -> str:
    """Tell the time."""
    return "noon"


def test_a_row_chooses_its_environment_whose_instances_are_made_once(open_environments):
    environments = open_environments(tools=[clock], environment={"tens": partial(Counter, 10), "echo": lambda: Echo()})
    rows = [example(environment="tens"), example(environment="echo", turns=1), example(environment="tens")]
    offered = [json.loads(environments.add_tools(row).teacher.tools) for row in rows[:2]]
    assert [[tool["function"]["name"] for tool in tools] for tools in offered] == [["clock", "down", "up"], ["clock"]]

    instances = []
    for _ in range(2):
        first, echo, second = environments.executors_for(rows)
        assert [host.reset().result() for host in (first, echo, second)] == [None] * 3
        assert [answer(first, "up"), answer(second, "down"), answer(first, "clock")] == ["10", "-10", "noon"]
        assert answer(echo, "up") == "{'error': 'Tool up not found.'}"
        assert (first.has_step, echo.has_step) == (False, True)
        assert (first.reward().result(), second.reward().result()) == (10, -10)
        instances.append([host.environment for host in (first, echo, second)])
    assert instances[0] == instances[1]
    assert first.environment.row == {}

    with pytest.raises(UserError, match=r"`environment` is 'tenz'.*Did you mean tens"):
        environments.add_tools(example(environment="tenz"))
    with pytest.raises(UserError, match="the row has no `environment`, which should be one of tens, echo"):
        environments.add_tools(example())


def test_reset_gets_a_copy_of_the_columns_that_it_names_with_images_opened(open_environments, tmp_path):
    Image.new("RGB", (5, 4), "red").save(tmp_path / "red.png")
    written = {"question": "Why?", "image": "red.png", "board": [[0]], "environment": "maze"}
    (row,) = read_examples(write_rows(tmp_path / "rows.jsonl", [written]))
    environments = open_environments(environment=Counter)
    assert list(unread_columns(row.roles)) == ["board", "environment"]
    assert not unread_columns(environments.add_tools(row).roles)

    first, second = environments.executors_for([row, row])
    first.reset().result()
    first.environment.row["board"][0][0] = 1
    first.environment.row["image"].paste("blue", (0, 0, 5, 4))
    second.reset().result()
    given = second.environment.row
    assert [given[column] for column in ("question", "board", "environment", "id")] == ["Why?", [[0]], "maze", 1]
    assert [image.getpixel((0, 0)) for image in (given["image"], *given["images"])] == [(255, 0, 0)] * 2

    class Choosy(Counter):
        async def reset(self, board, size=3):
            return f"{board} {size}"

    (host,) = open_environments(environment=Choosy).executors_for([row])
    assert host.reset().result().text == "[[0]] 3"


def test_reset_gets_a_column_as_it_was_written_though_opsd_reads_it_too(open_environments, tmp_path):
    written = {"prompt": "Pick one.", "options": ["cat", "dog"], "answer": "dog", "hint": None}
    data = make_config({"data.train": str(write_rows(tmp_path / "rows.jsonl", [written]))}).data
    rows = Source(data.train[0], "data.train", data, has_environment=True).examples(0)
    (host,) = open_environments(environment=Counter).executors_for(rows)
    host.reset().result()
    assert host.environment.row == written | {"id": 1}


def broken(method, behaviour):
    methods = {"reset": lambda self: None, "step": lambda self, reply: None, "get_reward": lambda self: 1}
    return type("Broken", (), methods | {method: lambda *_: behaviour()})


@pytest.mark.parametrize(
    ("method", "behaviour", "problem"),
    [
        ("reset", lambda: 1 / 0, r"reset raised ZeroDivisionError: division by zero \(.*test_environments.py, line"),
        ("reset", lambda: {"board": 1}, "reset returned {'board': 1}, but it should be text"),
        ("step", lambda: ("Go on.", 0.0, False, {}), "step returned .*the reward from get_reward"),
        ("step", lambda: [{"role": "user", "content": "Hi."}], "step returned .*should be text"),
        ("step", lambda: [{"type": "image", "image": "lost.png"}], "step returned .*lost.png does not exist"),
        ("step", lambda: time.sleep(30), r"step did not return within rollout.environment_timeout \(0.5 s\)"),
        ("get_reward", lambda: float("nan"), "get_reward returned nan, but it should be a finite number"),
        ("get_reward", lambda: "high", "get_reward returned 'high'"),
        ("get_reward", lambda: "1", "get_reward returned '1'"),
    ],
)
def test_a_broken_environment_is_named_with_its_row(open_environments, method, behaviour, problem):
    environments = open_environments(environment=broken(method, behaviour), environment_timeout=0.5)
    (host,) = environments.executors_for([example()])
    with pytest.raises(UserError, match=f"^rows.jsonl, line 1: the environment .*:Broken is broken: {problem}"):
        host.reset().result()
        host.step("Hello.").result()
        host.reward().result()


def test_a_factory_that_fails_later_is_named_with_its_row(open_environments):
    licences = [Counter(), Counter()]
    environments = open_environments(environment=lambda: licences.pop())
    with pytest.raises(UserError, match=r"line 1: the environment .* its factory raised IndexError"):
        begin(environments, 3)


class Silent:
    def reset(self):
        pass


class Untidy(Silent):
    def close(self):
        pass


ONLY_ONE = Counter()


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"environment": dict}, "makes a dict, which has no `reset` method"),
        ({"environment": ONLY_ONE}, "is a Counter object.*give rollout.environment the class"),
        ({"environment": lambda: ONLY_ONE}, "returned the same object twice"),
        ({"environment": lambda size: None}, "its factory raised TypeError.*'size'"),
        ({"environment": Silent}, "nothing could answer the student"),
        ({"environment": Untidy}, "its public methods are tools, but `close` cannot be described"),
        ({"environment": Counter, "tools": [ONLY_ONE.up]}, "two tools are named `up`"),
    ],
)
def test_an_environment_that_cannot_be_played_is_refused_at_the_start(open_environments, settings, problem):
    with pytest.raises(UserError, match=problem):
        open_environments(**settings)
