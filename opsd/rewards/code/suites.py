"""The one form into which all data sets' tests are read, and the rules of each data set's judge."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Spacing(Enum):
    """How much of an output's white space has to match."""

    NONE = auto()  # only the words count
    LINES = auto()  # each word must be on the right line, but empty lines are ignored
    ALL = auto()  # all of it, except around a line, around the output, and between the numbers of a line


@dataclass(frozen=True)
class Judge:
    """The rules by which a data set's own judge runs programs and compares their results.

    Attributes:
        seconds: The CPU time for one test, or for one call that a script makes.
        recursion_limit: The program's recursion limit.
        supplies_imports: Whether the program may use common names, such as `deque`, without importing them.
        spacing: How much of the output's white space has to match.
        tolerant: Whether a decimal may be slightly off.
        reads_as_apps: Whether APPS's conventions apply: a call's expected output may be wrapped in a list, and the
            string keys of its first argument may stand for integers.
    """

    seconds: int = 6
    recursion_limit: int = 600_000
    supplies_imports: bool = True
    spacing: Spacing = Spacing.NONE
    tolerant: bool = True
    reads_as_apps: bool = False


# docs/graders.md says where these depart from the judges' own code.
GENERAL = Judge()
HUMANEVAL = Judge(seconds=3, recursion_limit=1000, supplies_imports=False)
MBPP = Judge(recursion_limit=1000, supplies_imports=False)
APPS = Judge(seconds=4, spacing=Spacing.LINES, reads_as_apps=True)
VERL = Judge(seconds=5, spacing=Spacing.LINES, reads_as_apps=True)
LIVECODEBENCH = Judge(recursion_limit=50_000, spacing=Spacing.ALL, tolerant=False)
SDPO = Judge(tolerant=False)


@dataclass(frozen=True)
class StdinTest:
    """A test that feeds a program `stdin` and expects it to print `stdout`."""

    stdin: str
    stdout: str


@dataclass(frozen=True)
class CallTest:
    """A test that calls the program's function and checks what it returns."""

    arguments: list[Any]
    keywords: dict[str, Any]
    accepted: list[Any]
    """Any of these results is right."""
    size: int
    """The approximate size of the test's data, in bytes."""


@dataclass(frozen=True)
class ScriptTest:
    """A test that runs a script of assertions against the program's functions and classes."""

    source: str
    """Code that raises if the program is wrong."""
    program_names: tuple[str, ...]
    """The names that the script expects the program to define."""
    shared_code: tuple[tuple[str, str], ...]
    """The name and source of each import and data class of the script, which the program may use too."""
    shared_classes: tuple[str, ...]
    """The classes that the script or its context defines, whose instances are copied between the two processes."""


@dataclass(frozen=True)
class Suite:
    """A row's tests, which are all of one kind, and the rules for running them."""

    judge: Judge
    stdin_tests: tuple[StdinTest, ...] = ()
    call_tests: tuple[CallTest, ...] = ()
    script_tests: tuple[ScriptTest, ...] = ()
    function: str = ""
    """The name that `call_tests` call."""
    context: str = ""
    """Code that runs before the program, and before a script."""
    prefix: str = ""
    """Code that ends in a function's signature, which a reply may continue."""

    @property
    def tested_names(self) -> set[str]:
        """The names that the tests expect a program to define. It is empty for tests of standard input."""
        if self.call_tests:
            return {self.function}
        return {name for script in self.script_tests for name in script.program_names}
