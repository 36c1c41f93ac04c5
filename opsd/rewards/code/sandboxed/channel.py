"""The pipe between the examiner's process and the program's, over which each calls functions of the other.

Messages are pickles. A value that pickle cannot or must not carry as it is travels as a description, which is a kind
and some plain data.
"""

import io
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, BinaryIO

# Deep enough for a long linked list, whatever limit the program itself is under.
_PICKLING_DEPTH = 200_000


def described(kind: str, *data: Any) -> Any:
    """Mark a description in a pickle. It is never called: the receiver substitutes its `Channel.rebuild` for it."""
    raise NotImplementedError


class Channel(ABC):
    """One end of the pipe, which sends and receives pickled messages. Subclasses decide how each value crosses."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader = reader
        self._writer = writer
        self.objects_by_handle: dict[int, Any] = {}  # this side's objects that the other side refers to

    @abstractmethod
    def reduce(self, value: Any) -> Any:
        """Return how to pickle a value that is not of a plain type, as `Pickler.reducer_override` does."""

    @abstractmethod
    def rebuild(self, kind: str, *data: Any) -> Any:
        """Build the value that the other side has described by a kind and its data."""

    @abstractmethod
    def find_class(self, module: str, name: str) -> Any:
        """Return the class or function that an incoming pickle names, as `Unpickler.find_class` does."""

    def make_handle(self, value: Any) -> int:
        """Keep a value alive on this side, and return the handle by which the other side can refer to it."""
        self.objects_by_handle[id(value)] = value
        return id(value)

    def encode(self, message: Any) -> bytes:
        """Pickle a message, with the recursion limit raised so that deeply linked values fit."""
        buffer = io.BytesIO()
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _PICKLING_DEPTH))
        try:
            _Pickler(buffer, self.reduce).dump(message)
        finally:
            sys.setrecursionlimit(limit)
        return buffer.getvalue()

    def send(self, *message: Any) -> None:
        """Send the arguments to the other side as one message."""
        self._writer.write(self.encode(message))
        self._writer.flush()

    def receive(self) -> Any:
        """Wait for the other side's next message and return it."""
        return _Unpickler(self._reader, self).load()


class _Pickler(pickle.Pickler):
    """A pickler that lets a channel's `reduce` decide how each value of a non-plain type is pickled."""

    def __init__(self, file: BinaryIO, reduce: Callable[[Any], Any]) -> None:
        super().__init__(file, protocol=5)
        self._reduce = reduce

    def reducer_override(self, value: Any) -> Any:
        """Defer to the channel, except for the `described` marker, which is pickled by name."""
        return NotImplemented if value is described else self._reduce(value)


class _Unpickler(pickle.Unpickler):
    """An unpickler that lets a channel rebuild descriptions, and decide which names a message may load."""

    def __init__(self, file: BinaryIO, channel: Channel) -> None:
        super().__init__(file)
        self._channel = channel

    def find_class(self, module: str, name: str) -> Any:
        """Resolve the `described` marker to the channel's `rebuild`, and leave any other name to the channel."""
        if (module, name) == (described.__module__, described.__name__):
            return self._channel.rebuild
        return self._channel.find_class(module, name)
