"""Import of a user's function or class, wrapped so that any failure becomes an error that names it."""

import asyncio
import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from opsd.errors import UserError, did_you_mean, is_out_of_memory, nearest
from opsd.plugins.contents import definition_of
from opsd.plugins.environment import resolve_env_references
from opsd.plugins.sources import import_current

# A user's code can raise anything. Ctrl-C and a request to stop are not its failures.
PLUGIN_ERRORS = (Exception, SystemExit, asyncio.CancelledError)
_TORCH_MODULE_FILE = "torch/nn/modules/module.py"  # its frames lie between opsd's and those of a module's `forward`
_CONSTANTS = (bool, int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Plugin:
    """A user's loaded function or object. Calling it turns any failure into a `UserError` that names it."""

    kind: str  # such as "objective"
    name: str  # as the settings give it
    target: Any  # the function with its arguments bound, or the instance
    fingerprint: str  # a digest of its code

    def __call__(self, *arguments: Any) -> Any:
        """Call the user's code, and raise a `UserError` that names it if it fails."""
        with self.reporting_failures():
            return self.target(*arguments)

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        """Turn any failure inside the block into a `UserError` that names this plug-in.

        Out-of-memory errors pass through unchanged, since the run explains those itself.
        """
        try:
            yield
        except UserError as error:
            raise self.error(f"cannot go on: {error}") from None
        except PLUGIN_ERRORS as error:
            if is_out_of_memory(error):
                raise
            raise self.error(describe_failure(error) + failure_location(error)) from None

    def error(self, problem: str) -> UserError:
        """Return a `UserError` that reads "the KIND NAME PROBLEM.", for a `problem` such as "has no hooks"."""
        return UserError(f"the {self.kind} {self.name} {problem.removesuffix('.')}.")


def load_plugin(
    kind: str, name: str, arguments: Mapping[str, Any] | None, setting: str, objects: Mapping[str, Any]
) -> Plugin:
    """Import a user's function or class, and bind its arguments.

    Args:
        kind: What error messages call the plug-in, such as "objective".
        name: Its import path, or its key in `objects`.
        arguments: Keywords with which a class is instantiated, or which a function receives on every call.
        setting: The setting that names the plug-in, for error messages.
        objects: The Python objects that were passed to `opsd.train`, by name.
    """
    imported = import_plugin(name, setting, objects)
    if arguments is not None:
        arguments = resolve_env_references(arguments, setting, name)
    with Plugin(kind, name, imported, "").reporting_failures():
        if inspect.isclass(imported):
            target = imported(**(arguments or {}))
        elif arguments:
            target = partial(imported, **arguments)
        else:
            target = imported
    return Plugin(kind, name, target, fingerprint(imported, is_object=name in objects))


def import_plugin(path: str, setting: str, objects: Mapping[str, Any]) -> Any:
    """Return the object that `path` names, or raise a `UserError` about `setting`.

    `path` is `module:name`, `module.name`, or a key of `objects`, the Python objects passed to `opsd.train`. Modules
    are also looked for in the working directory.
    """
    if path in objects:
        return objects[path]
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(import_current(module), name)
    except SystemExit as error:
        raise UserError(f"{setting}: cannot load {path}: it {describe_failure(error)}") from None
    except PLUGIN_ERRORS as error:
        hint = _typo_hint(module, name, error)
        message = f"{setting}: cannot load {path}: {type(error).__name__}: {error}"
        if hint:
            message += f".{hint}"
        raise UserError(message) from None


def _typo_hint(module: str, name: str, error: BaseException) -> str:
    """Return " Did you mean …?" if an import failed because `module` or `name` is misspelt, and otherwise ""."""
    if isinstance(error, ModuleNotFoundError) and error.name == module:
        local_modules = (file.stem for file in Path.cwd().glob("*.py"))
        suggestion = nearest(module.removesuffix(".py"), local_modules)
        return f" Did you mean {suggestion}:{name}?" if suggestion else ""
    if isinstance(error, AttributeError) and module in sys.modules and error.name == name:
        return did_you_mean(name, dir(sys.modules[module]))
    return ""


def name_of(plugin_object: Any) -> str:
    """Return the `module:name` under which the settings record a Python object.

    That is its import path if it has one. Characters that no path may have are dropped, as from `<lambda>`.
    """
    definition = definition_of(plugin_object)
    module = definition.__module__ or "__main__"
    return ":".join(re.sub(r"[^\w.]", "", part) for part in (module, definition.__name__))


def describe_failure(error: BaseException) -> str:
    """Describe a failure of the user's code as a phrase, such as "raised KeyError: 'x'" or "called sys.exit(1)"."""
    if isinstance(error, SystemExit):
        exit_code = "" if error.code is None else repr(error.code)
        return f"called sys.exit({exit_code})"
    return f"raised {type(error).__name__}: {error}"


def fingerprint(target: Any, is_object: bool) -> str:
    """Return a digest that changes when a plug-in's code does.

    A plug-in that was named by its import path is hashed by its whole file. One that was passed as an object
    (`is_object`) is hashed by its own code only, since its file is often the script that also has the settings.
    """
    if not is_object:
        with suppress(OSError, TypeError):  # it has no readable file
            source_file = Path(inspect.getfile(definition_of(target)))
            return hashlib.sha256(source_file.read_bytes()).hexdigest()
    content = _code_content(target, set())
    return hashlib.sha256(repr(content).encode()).hexdigest()


def _code_content(value: Any, seen: set[int]) -> Any:
    """Collect what an object's fingerprint hashes: its source and the constants that it uses, as nested lists.

    Functions of the same module that it calls are included recursively. `seen` has the ids of those visited so far.
    """
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, partial):
        members = (value.func, *value.args, *value.keywords.values())
        return [_code_content(member, seen) for member in members]
    if not callable(value) and seen:  # data that the plug-in uses, such as a list that it fills
        return None
    definition = definition_of(value)
    if id(definition) in seen:
        return None
    seen.add(id(definition))

    content: list[Any] = []
    with suppress(OSError, TypeError):  # code that was typed at a prompt has no source
        content.append(inspect.getsource(definition))
    if not inspect.isfunction(definition):
        return content
    if not content:
        code = definition.__code__
        constants = [constant for constant in code.co_consts if isinstance(constant, _CONSTANTS)]
        content = [code.co_code, code.co_names, constants]

    with suppress(ValueError):  # a variable of its closure has no value yet
        closure = inspect.getclosurevars(definition)
        variables = {**closure.globals, **closure.nonlocals}
        for name, variable in sorted(variables.items()):
            if isinstance(variable, _CONSTANTS) or getattr(variable, "__module__", None) == definition.__module__:
                content.append((name, _code_content(variable, seen)))
    return content


def failure_location(error: BaseException) -> str:
    """Return " (FILE, line N)" for where the user's code failed, or "" if the traceback has none of that code.

    It stands in for a traceback. The line is the last one that ran in the first of the user's files to be entered.
    """
    internal_paths = (f"{Path(__file__).parents[1]}/", inspect.getfile(contextmanager), inspect.getfile(Future))
    user_frames = []
    for frame in traceback.extract_tb(error.__traceback__):
        is_internal = frame.filename.startswith(internal_paths) or frame.filename.endswith(_TORCH_MODULE_FILE)
        if not is_internal:
            user_frames.append(frame)
    if not user_frames:
        return ""
    first_file = user_frames[0].filename
    line_numbers = [frame.lineno for frame in user_frames if frame.filename == first_file]
    return f" ({first_file}, line {line_numbers[-1]})"
