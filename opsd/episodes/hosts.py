"""Runs one episode's tools and environment."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from opsd.data import as_png
from opsd.types import Call, Example, ImageSlot, ImageSource, Message, Observation

T = TypeVar("T")


class Pending(Generic[T]):
    """Work that has been started."""

    def __init__(self, value: T) -> None:
        self.future: Future[Any] = Future()  # is done once `result` has nothing to wait for, and never raises
        self.future.set_result(None)
        self._value = value

    def result(self) -> T:
        """Wait for the work. A broken environment raises a `UserError` here, with its name and the row."""
        return self._value


@dataclass(frozen=True)
class Results:
    observation: Observation  # a message for each call
    succeeded: tuple[bool, ...]


class Host:
    def __init__(self, example: Example, environment: Any, tools: Sequence[Callable[..., Any]]) -> None:
        self._example = example
        self.environment = environment  # the user's instance, if there is one
        self._tools = {tool.__name__: tool for tool in tools}
        self.has_step = hasattr(environment, "step")

    def reset(self) -> Pending[Observation | None]:
        return Pending(_observation(self.environment and self.environment.reset(**self._example.fields)))

    def call(self, calls: Sequence[Call]) -> Pending[Results]:
        messages: list[Message] = []
        images: list[ImageSource] = []
        succeeded = []
        for call in calls:
            try:
                result = self._tools[call.name](**json.loads(call.arguments))
                succeeded.append(True)
            except Exception as error:
                result = {"error": str(error)}
                succeeded.append(False)
            read = _observation(result if isinstance(result, list) else str(result))
            assert read
            messages.append(Message("tool", read.messages[0].parts, call_id=call.id, tool_name=call.name))
            images += read.images
        return Pending(Results(Observation(tuple(messages), tuple(images)), tuple(succeeded)))

    def step(self, reply: str) -> Pending[Observation | None]:
        return Pending(_observation(self.environment.step(reply)))

    def reward(self) -> Pending[float | None]:
        return Pending(float(self.environment.get_reward()) if hasattr(self.environment, "get_reward") else None)


def _observation(given: Any) -> Observation | None:
    if given is None:
        return None
    if isinstance(given, str):
        return Observation((Message("user", (given,)),))
    parts = tuple(part["text"] if part["type"] == "text" else ImageSlot() for part in given)
    images = tuple(ImageSource(as_png(part["image"])) for part in given if part["type"] == "image")
    return Observation((Message("user", parts),), images)
