"""The program's process, which loads the program and makes the calls that the examiner asks for."""

import io
import os
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from typing import Any, BinaryIO, NoReturn

from opsd.rewards.code.sandboxed.channel import Channel, described
from opsd.rewards.code.sandboxed.copies import describe_copy
from opsd.rewards.code.sandboxed.loading import PROGRAM_FILE, Imports, describe_error, lift_limits, new_module

Lineage = list[tuple[str, str]]  # the module and the name of an error's class, and then of each of its bases


class ProgramHost(Channel):
    """The program's end of the channel, which serves each of the examiner's requests by calling the method it names."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        super().__init__(reader, writer)
        self._namespace: dict[str, Any] = {}
        self._context_namespace: dict[str, Any] = {}
        self._tested_names: Collection[str] = ()
        self._shared_classes: Collection[str] = ()

    def serve(self) -> NoReturn:
        """Answer requests until the examiner has gone or the program exits, and then end this process."""
        try:
            while True:
                self._answer(*self.receive())
        finally:
            os._exit(0)

    def _answer(self, action: str, *operands: Any) -> None:
        """Call the method named `action`, and send the examiner its result or a description of its error."""
        try:
            self.send("return", getattr(self, action)(*operands))
        except Exception as error:  # the program's own, which the tests may well expect
            self.send("raise", _lineage(type(error)), error.args, vars(error), describe_error(error))

    def _defines(self, name: str) -> bool:
        """Return whether the program itself has defined a name. A stub from the prompt's code does not count."""
        if name in self._context_namespace:
            return self._namespace.get(name) is not self._context_namespace[name]
        return name in self._namespace

    # What the examiner can ask for

    def load(self, program: str, imports: Imports, context: str, recursion_limit: int) -> None:
        """Run the program as the module `solution`, after its implicit `imports` and the row's `context` code."""
        lift_limits(recursion_limit)
        # Under this name, a demonstration behind `if __name__ == "__main__"` does not run.
        self._namespace = vars(new_module("solution", imports, context))
        self._context_namespace = dict(self._namespace)
        exec(compile(program, PROGRAM_FILE, "exec"), self._namespace)

    def find_function(self, name: str) -> Any:
        """Return the method `name` of a new `Solution`, or else the program's function `name`, or else None."""
        if self._defines("Solution") and hasattr(self._namespace["Solution"], name):
            return getattr(self._namespace["Solution"](), name)
        return self._namespace[name] if self._defines(name) else None

    def export(self, names: list[str], shared_classes: list[str]) -> tuple[dict[str, Any], dict[str, Lineage]]:
        """Return those of `names` that the program defines, for a test script to use.

        `shared_classes` names the classes that the examiner has too, whose instances can therefore be copied.

        Returns:
            The values by name, and separately the lineage of each exception class, for which the examiner builds a
            class that it can catch.
        """
        self._tested_names = names
        self._shared_classes = shared_classes
        values = {}
        errors = {}
        for name in filter(self._defines, names):
            value = self._namespace[name]
            if isinstance(value, type) and issubclass(value, Exception):
                errors[name] = _lineage(value)
            else:
                values[name] = value
        return values, errors

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a standard function, such as `len`, on the program's objects, on behalf of their proxies."""
        return function(*arguments)

    def call_once(self, function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """Call a function without tracking changes to its arguments, which the examiner does not use again."""
        return function(*arguments, **keywords)

    def call(self, function: Callable[..., Any], arguments: list[Any], keywords: list[str]) -> tuple[Any, ...]:
        """Call a function, and report its side effects so that the examiner can replay them.

        The last `len(keywords)` of `arguments` are passed under the names in `keywords`.

        Returns:
            The result, the index of the argument that is the same object as the result (or None), the arguments that
            the call changed by index, and what it printed.
        """
        pickles_before = [self.encode(argument) for argument in arguments]
        positional_count = len(arguments) - len(keywords)
        keyword_arguments = dict(zip(keywords, arguments[positional_count:], strict=True))
        with redirect_stdout(io.StringIO()) as printed:
            result = function(*arguments[:positional_count], **keyword_arguments)

        result_index = None
        changed_arguments = {}
        for index, argument in enumerate(arguments):
            if argument is result:
                result_index = index
            if self.encode(argument) != pickles_before[index]:
                changed_arguments[index] = argument
        return result, result_index, changed_arguments, printed.getvalue()

    # How values travel

    def reduce(self, value: Any) -> Any:
        """Describe one of the program's values for the examiner: as a copy if it is plain data, and else as a proxy."""
        class_name = type(value).__name__
        if isinstance(value, _Callback):
            return described, ("yours", value.handle)
        if class_name in self._shared_classes:
            return described, ("instance", class_name), object.__getstate__(value)
        # The tests may call the methods of a class that they name, which a copy would not have.
        is_tested_class = class_name in self._tested_names and type(value).__module__ == "solution"
        needs_proxy = is_tested_class and not isinstance(value, tuple)
        description = None if needs_proxy else describe_copy(value)
        if description:
            return described, description
        return described, ("remote", self.make_handle(value), getattr(value, "__name__", class_name))

    def rebuild(self, kind: str, *data: Any) -> Any:
        """Build a value that the examiner has described: the program's own object, or a test's class or callback."""
        match kind, data:
            case "yours", [handle]:
                return self.objects_by_handle[handle]
            case "class", [name]:
                return self._namespace.setdefault(name, type(name, (), {}))
            case "function", [handle]:
                return _Callback(self, handle)
            case "iterator", [handle]:
                return iter(_Callback(self, handle), object())
        raise ValueError(kind)

    def find_class(self, module: str, name: str) -> Any:
        """Import and return whatever the examiner's message names. Unlike the program, the examiner is trusted."""
        __import__(module)
        return getattr(sys.modules[module], name)

    def call_back(self, handle: int, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call a function that the tests have passed to the program, in the examiner's process, and return its result.

        That function may call the program in turn, so requests are answered while it runs.
        """
        self.send("call back", handle, arguments, keywords)
        while True:
            action, *operands = self.receive()
            if action == "return":
                return operands[0]
            if action == "raise":
                raise operands[0]
            self._answer(action, *operands)


# A proxy in the program's process for a function of the tests. It has no docstring, since the program would see that as
# the function's `__doc__`.
class _Callback:
    def __init__(self, host: ProgramHost, handle: int) -> None:
        self._host = host
        self.handle = handle
        self.__name__ = "function"  # decorators read it

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the tests' function in the examiner's process."""
        return self._host.call_back(self.handle, arguments, keywords)


def _lineage(error_class: type) -> Lineage:
    """Return the module and name of an exception class and of each of its bases, down to `Exception`."""
    return [(base.__module__, base.__name__) for base in error_class.__mro__ if issubclass(base, Exception)]
