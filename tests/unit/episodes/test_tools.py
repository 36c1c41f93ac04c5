"""What a model is told of tools, and what it reads of their results."""

import json
import sys
from dataclasses import replace
from functools import cache, partial

import pytest
from PIL import Image
from transformers.utils import get_json_schema

from opsd.data import load_image
from opsd.errors import UserError
from opsd.types import Call, ImageSlot
from tests.support.hosting import answer, begin, call, example, texts


def scale(number: int, factor: int = 2) -> int:
    """Multiply a number.

    Args:
        number: The number.
        factor: By how much.
    """
    return number * factor


def returning(value):
    def fetch():
        """Return something."""
        if isinstance(value, BaseException):
            raise value
        return value

    return fetch


class Greeter:
    async def __call__(self, name: str) -> str:
        """Greet someone.

        Args:
            name: Whom.
        """
        return f"Hello, {name}."

    def wave(self) -> str:
        """Wave."""
        return "o/"


def offered(environments, row=None):
    view = environments.add_tools(row or example()).student
    assert view.runs_calls
    return json.loads(view.tools)


def test_partials_methods_and_callable_instances_are_tools(open_environments):
    environments = open_environments(tools=[partial(scale, factor=10), Greeter(), Greeter().wave, cache(returning(1))])
    functions = [schema["function"] for schema in offered(environments)]
    described = [(tool["name"], tool["description"], list(tool["parameters"]["properties"])) for tool in functions]
    assert described == [
        ("scale", "Multiply a number.", ["number"]),
        ("Greeter", "Greet someone.", ["name"]),
        ("wave", "Wave.", []),
        ("fetch", "Return something.", []),
    ]
    (host,) = begin(environments)
    calls = [call("Greeter", name="Ann"), call("scale", number=4), call("wave"), call("fetch")]
    assert texts(host.call(calls)) == ["Hello, Ann.", "40", "o/", "1"]
    assert "unexpected keyword argument 'factor'" in answer(host, "scale", number=4, factor=1)


def test_a_rows_own_tools_follow_unless_their_name_is_taken(open_environments):
    listed = [{"type": "function", "function": {"name": name}} for name in ("search", "scale")]
    listed.append({"type": "code_interpreter"})
    row = example().with_views(lambda _, view: replace(view, tools=json.dumps(listed)))
    assert offered(open_environments(tools=[scale]), row) == [get_json_schema(scale), listed[0], listed[2]]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "None"),
        ([], "[]"),
        ([1, 2], "[1, 2]"),
        (["a", "b"], "['a', 'b']"),
        ([{"type": "image", "name": "cat"}], "[{'type': 'image', 'name': 'cat'}]"),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
        ("a\udc80b\ud83d\ude00", "a\ufffdb\U0001f600"),
    ],
    ids=ascii,
)
def test_a_result_is_read_as_its_text(open_environments, value, text):
    (host,) = begin(open_environments(tools=[returning(value)]))
    assert answer(host, "fetch") == text


def test_an_image_is_read_in_any_form_as_it_was_when_returned(open_environments, tmp_path):
    image = Image.new("RGB", (4, 3), "red")
    path = tmp_path / "red.png"
    image.save(path)
    parts = [{"type": "image", "image": given} for given in (image, path, str(path), path.read_bytes())]
    (host,) = begin(open_environments(tools=[returning([*parts, image, {"type": "text", "text": "Five."}])]))
    observation = host.call([call("fetch")]).result().observation
    path.unlink()
    assert observation.messages[0].parts == (*[ImageSlot()] * 5, "Five.")
    assert [load_image(source).tobytes() for source in observation.images] == [image.tobytes()] * 5
    assert "red.png does not exist" in answer(host, "fetch")

    (host,) = begin(open_environments(tools=[returning(image)]))
    assert host.call([call("fetch")]).result().observation.messages[0].parts == (ImageSlot(),)


def test_each_failure_is_an_error_to_read_and_a_tools_first_is_logged(open_environments, caplog):
    def leave():
        """Exit."""
        sys.exit(3)

    async def leave_later():
        """Exit."""
        sys.exit()

    (host,) = begin(open_environments(tools=[scale, returning(KeyError("k")), leave, leave_later]))
    calls = [call("fetch"), call("fetch"), call("other"), call("scale"), call("leave"), call("leave_later")]
    calls += [Call("scale", "{}", problem="It is no JSON."), Call("scale", '{"number": 1}', id="7")]
    pending = host.call(calls)
    errors = ["'k'", "'k'", "Tool other not found.", "scale() missing 1 required positional argument: 'number'"]
    errors += ["Tool called sys.exit(3)", "Tool called sys.exit()", "It is no JSON."]
    assert texts(pending) == [*(str({"error": error}) for error in errors), "2"]
    assert pending.result().succeeded == (*[False] * 7, True)
    last = pending.result().observation.messages[-1]
    assert (last.role, last.tool_name, last.call_id) == ("tool", "scale", "7")
    (logged,) = [message for message in caplog.messages if "tool fetch" in message]
    assert f"raised KeyError: 'k' ({__file__}, line" in logged


def without_hints(number):
    """Do nothing.

    Args:
        number: Any.
    """


@pytest.mark.parametrize(
    ("tools", "problem"),
    [
        ([without_hints], "without_hints cannot be described.*number is missing a type hint"),
        ([lambda: 1], "it has no docstring"),
        ([partial(lambda: 1)], "it has no docstring"),
        ([scale, partial(scale, factor=3)], "two tools are named `scale`"),
        ([Greeter], "is a class"),
        (["math:pi"], "math:pi is a float, not a function"),
    ],
)
def test_a_tool_that_cannot_be_offered_is_refused_at_the_start(open_environments, tools, problem):
    with pytest.raises(UserError, match=problem):
        open_environments(tools=tools)
