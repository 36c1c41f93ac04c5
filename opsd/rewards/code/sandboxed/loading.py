"""Running a program's source as a module, with the limits and the imports that its judge gives it.

Each test on standard input starts a process with this file, so it imports nothing that is slow to load.
"""

import builtins
import os
import resource
import sys
from types import CodeType, ModuleType

PROGRAM_FILE = "solution.py"
STACK_BYTES = 2**30

# For each name that a program gets without importing it: a module, and an attribute of that or None for the module.
Imports = dict[str, tuple[str, str | None]]


def lift_limits(recursion_limit: int) -> None:
    """Raise this process's limits on recursion, stack size and the length of integers, as the judges do."""
    sys.setrecursionlimit(recursion_limit)
    sys.set_int_max_str_digits(0)
    # Recursion through C, as under `functools.cache`, needs real stack. Raising the limit only now, and not before
    # the interpreter starts, keeps each new thread from reserving as much.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_STACK)
    soft_limit = STACK_BYTES if hard_limit == resource.RLIM_INFINITY else min(STACK_BYTES, hard_limit)
    resource.setrlimit(resource.RLIMIT_STACK, (soft_limit, hard_limit))


def new_module(name: str, imports: Imports, context: str) -> ModuleType:
    """Create a module for a program to run in, with its implicit `imports` available and `context` already run.

    `context` is the code that the row supplies, such as the prompt's helper functions.
    """
    # As built-ins, these names cannot pass for the program's own, so `math.gcd` solves no problem that asks for `gcd`.
    for alias, (module_name, attribute) in imports.items():
        imported = __import__(module_name)
        setattr(builtins, alias, getattr(imported, attribute) if attribute else imported)
    module = ModuleType(name)
    sys.modules[name] = module  # where `dataclasses` and `pickle` look for the program's classes
    exec(compile(context, "context.py", "exec"), vars(module))
    return module


def run_as_main(program: str, imports: Imports, context: str, recursion_limit: int) -> None:
    """Run a program as `__main__`. If it raises, describe the error on standard error and exit with status 1."""
    lift_limits(recursion_limit)
    sys.argv = [PROGRAM_FILE]
    try:
        code = _compile_main(program)
        module = new_module("__main__", imports, context)
        exec(code, vars(module))
    except SystemExit:
        pass  # the judges go by the output, whatever the status
    except Exception as error:
        os.write(2, f"\n{describe_error(error)}".encode(errors="replace"))
        os._exit(1)


def describe_error(error: BaseException) -> str:
    """Describe an error on one line, with its class, its message and the program's line that raised it."""
    location = ""
    entry = error.__traceback__
    while entry:
        if entry.tb_frame.f_code.co_filename == PROGRAM_FILE:
            location = f", on line {entry.tb_lineno}"
        entry = entry.tb_next
    message = " ".join(str(error)[:200].split())
    return f"{type(error).__name__}: {message}".removesuffix(": ") + location


def _compile_main(program: str) -> CodeType:
    """Compile a program as a module, or as a function's body if it is not valid as a module."""
    try:
        return compile(program, PROGRAM_FILE, "exec")
    except SyntaxError:
        return _compile_as_function(program)


def _compile_as_function(program: str) -> CodeType:
    """Compile a program as the body of a function that is then called, as the judges do.

    Some of APPS's solutions rely on that, with a `return` or a `nonlocal` at their top level.
    """
    import ast

    tree = ast.parse("def __program__(): pass\n__program__()")
    function = tree.body[0]
    assert isinstance(function, ast.FunctionDef)
    imports: list[ast.stmt] = []
    for statement in ast.parse(program, PROGRAM_FILE).body:
        if isinstance(statement, ast.ImportFrom):  # `import *` is refused in a function
            imports.append(statement)
        else:
            function.body.append(statement)
    tree.body = imports + tree.body
    return compile(tree, PROGRAM_FILE, "exec")
