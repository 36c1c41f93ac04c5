"""The examiner's end of the channel. It trusts nothing that comes from the program's process."""

import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from types import FunctionType, GeneratorType, MethodType
from typing import Any, BinaryIO, NoReturn, Self

from opsd.rewards.code.sandboxed.channel import Channel, described
from opsd.rewards.code.sandboxed.copies import make_copy
from opsd.rewards.code.sandboxed.host import Lineage, ProgramHost
from opsd.rewards.code.sandboxed.remote import Remote

ERROR_NOTE = "raised_by_program"  # the attribute that describes an error which came from the program
_WATCH_SECONDS = 0.1


class Connection(Channel):
    """The examiner's connection to the program's process, through which it calls the program's functions.

    It fails the program, by calling `fail` with the reason, if the program exits, takes too long or sends a message
    that cannot be read.
    """

    def __init__(self, reader: BinaryIO, writer: BinaryIO, pid: int, fail: Callable[[str], NoReturn]) -> None:
        super().__init__(reader, writer)
        self._pid = pid
        self._fail = fail
        self._seconds = 0
        self._deadline: float | None = None  # on the clock of the program's CPU time
        self._remotes: dict[int, Remote] = {}
        self._error_classes: dict[str, type[Exception]] = {}
        self._shared_classes: list[str] = []
        self._script_names: dict[str, Any] = {}
        self.last_call: tuple[str, tuple[Any, ...]] | None = None  # the function's name and its arguments
        self.last_results: list[Any] = []  # that call's result, or empty until it has returned

    @classmethod
    def start(cls, fail: Callable[[str], NoReturn]) -> Self:
        """Fork the program's process and return a connection to it.

        The child inherits this process's memory, so this must be called before any test has been read.
        """
        request_reader, request_writer = os.pipe()
        response_reader, response_writer = os.pipe()
        pid = os.fork()
        if pid == 0:
            os.close(request_writer)
            os.close(response_reader)
            ProgramHost(os.fdopen(request_reader, "rb"), os.fdopen(response_writer, "wb")).serve()  # never returns
        os.close(request_reader)
        os.close(response_writer)
        return cls(os.fdopen(response_reader, "rb"), os.fdopen(request_writer, "wb"), pid, fail)

    def limit_calls(self, seconds: int) -> None:
        """Limit the program's CPU time for each later request, and start the timer that enforces the limit."""
        self._seconds = seconds
        signal.signal(signal.SIGALRM, self._check_deadline)
        signal.setitimer(signal.ITIMER_REAL, _WATCH_SECONDS, _WATCH_SECONDS)

    def share_classes(self, class_names: list[str], script_names: dict[str, Any]) -> None:
        """Accept copies of these classes' instances from the program.

        The classes are looked up in `script_names`, the test script's namespace, where they may be defined later.
        """
        self._shared_classes = class_names
        self._script_names = script_names

    def request(self, action: str, *operands: Any) -> Any:
        """Call the `ProgramHost` method named `action` in the program's process, and return its result.

        If it raises, a copy of the error is raised here. Meanwhile, the program may call back into functions that the
        tests have passed to it.
        """
        outer_deadline = self._deadline  # set if this request comes from within a callback, and shares its time
        self._deadline = outer_deadline or self._cpu_time() + self._seconds
        try:
            kind, *content = self._exchange(action, *operands)
            while kind == "call back":
                response = self._call_back(*content)
                kind, *content = self._exchange(*response)
        finally:
            self._deadline = outer_deadline
        if kind == "raise":
            raise self._rebuild_error(*content)
        return content[0]

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a standard function, such as `len`, on these arguments in the program's process."""
        return self.request("apply", function, *arguments)

    def call(self, function: Remote, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call one of the program's functions as if it were local, and return its result.

        The program gets copies of the arguments, so what it changes in them is replayed on the originals, and what it
        prints is replayed if the tests capture it. The call is recorded for feedback.
        """
        values = (*arguments, *keywords.values())
        self.last_call = (function.remote_name, values)
        self.last_results = []
        try:
            result, result_index, changed_arguments, printed = self.request(
                "call", function, list(values), list(keywords)
            )
        except StopIteration as error:  # it would end the tests' own `map` or `all` as if they were done
            raise RuntimeError(getattr(error, ERROR_NOTE)) from None
        if sys.stdout is not sys.__stdout__:  # the tests are capturing it
            sys.stdout.write(printed)
        for index, copy in changed_arguments.items():
            _update_in_place(values[index], copy)
        if result_index is not None:  # the function returned one of its arguments
            result = values[result_index]
        self.last_results = [result]
        return result

    def error_class(self, lineage: Lineage) -> type[Exception]:
        """Return the class that represents one of the program's exception classes in this process.

        `lineage` names that class and its bases. A class of the standard library is used itself. Any other gets an
        empty stand-in with the same name, so that none of the program's code runs here.
        """
        (module, name), *bases = lineage
        package = module.partition(".")[0]
        # With `unittest.SkipTest`, a program could skip its tests.
        if package in sys.stdlib_module_names and package != "unittest":
            standard_class = getattr(sys.modules.get(module), name, None)
            if isinstance(standard_class, type) and issubclass(standard_class, Exception):
                return standard_class
        if name not in self._error_classes:
            self._error_classes[name] = type(name, (self.error_class(bases),), {})
        return self._error_classes[name]

    def _rebuild_error(
        self, lineage: Lineage, arguments: Any, attributes: dict[str, Any], description: str
    ) -> Exception:
        """Rebuild an exception that the program raised, without running `__init__`, and tag it with `ERROR_NOTE`."""
        error_class = self.error_class(lineage)
        error = error_class.__new__(error_class, *arguments)
        error.args = arguments
        vars(error).update(attributes)
        setattr(error, ERROR_NOTE, str(description))
        return error

    def _call_back(self, handle: int, arguments: Any, keywords: Any) -> tuple[str, Any]:
        """Call a function that the tests passed to the program, and return the "return" or "raise" message for it."""
        try:
            return "return", self.objects_by_handle[handle](*arguments, **keywords)
        except AssertionError as error:  # the program must not get the chance to catch it
            self._fail(f"The program failed a test: {error}")
        except Exception as error:
            return "raise", error

    def _exchange(self, *message: Any) -> list[Any]:
        """Send a message and return the response. Fail the program if it has exited or its response cannot be read."""
        try:
            self.send(*message)
        except BrokenPipeError:
            self._fail_after_exit()
        try:
            return list(self.receive())
        except EOFError:
            self._fail_after_exit()
        except Exception as error:  # a message that is not the host's own can raise anything
            self._fail(f"The program gave something that cannot be read ({type(error).__name__}).")

    def _fail_after_exit(self) -> NoReturn:
        """End the examination because the program's process has exited, or has been killed by a signal."""
        _, wait_status = os.waitpid(self._pid, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        if status < 0:
            # Dying of the same signal lets the sandbox distinguish a time limit, or a request to stop the job, from a
            # crash.
            os.kill(os.getpid(), -status)
        self._fail("The program left before it gave a result.")

    def _cpu_time(self) -> float:
        """Return the CPU seconds that the program's process has used."""
        # This is how Linux numbers the clock of a process's CPU time. Python has no `clock_getcpuclockid`.
        clock_id = ~self._pid << 3 | 2
        return time.clock_gettime(clock_id)

    def _check_deadline(self, *_: Any) -> None:
        """Fail the program if it is past the current request's CPU deadline. This is the timer's signal handler."""
        if self._deadline and self._cpu_time() > self._deadline:
            self._fail(f"The program ran for more than {self._seconds} seconds.")

    # How values travel

    def reduce(self, value: Any) -> Any:
        """Describe a value of the tests that cannot be copied to the program, and leave all others to pickle.

        A proxy goes back as its handle, the script's classes go by name, and its functions and generators as callbacks.
        """
        if type(value) is Remote:
            return described, ("yours", value.remote_handle)
        if isinstance(value, GeneratorType):
            return described, ("iterator", self.make_handle(value.__next__))
        if isinstance(value, type) and value.__module__ == "__main__":
            return described, ("class", value.__name__)
        if isinstance(value, FunctionType | MethodType) and value.__module__ == "__main__":
            return described, ("function", self.make_handle(value))
        return NotImplemented

    def rebuild(self, kind: str, *data: Any) -> Any:
        """Build a value that the program has described: a proxy, an object of the tests, or a copy of plain data."""
        match kind, data:
            case "remote", [int(handle), name]:
                return self._remotes.setdefault(handle, Remote(self, handle, f"{name!s:.80}"))
            case "yours", [handle]:
                return self.objects_by_handle[handle]
            case "instance", [name] if name in self._shared_classes:
                return object.__new__(self._script_names[name])
        return make_copy(kind, *data)

    def find_class(self, module: str, name: str) -> NoReturn:
        """Reject every class or function that a program's message names, since loading one could run any code."""
        raise pickle.UnpicklingError("a program's message may name no class or function")


def _update_in_place(original: Any, copy: Any) -> None:
    """Overwrite a mutable argument in place with the content that the program left in its copy."""
    if isinstance(original, dict | set):
        original.clear()
        original.update(copy)
    elif isinstance(original, list | deque | bytearray):
        original.clear()
        original.extend(copy)
    elif type(original).__module__ == "numpy":
        original[...] = copy
    elif type(original).__module__ == "__main__":  # an instance of one of the test script's classes
        vars(original).update(vars(copy))
