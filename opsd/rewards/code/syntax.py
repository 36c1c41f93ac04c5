"""Inspection of Python source without running it."""

import ast
import symtable
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

# What parsing can raise. Null bytes and lone surrogates raise `ValueError`, and deep nesting raises the last two.
NOT_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)


def parse(source: str) -> ast.Module:
    """Parse source into a syntax tree without printing warnings, or raise one of `NOT_PYTHON`."""
    with without_warnings():
        return ast.parse(source)


def parses(source: str) -> bool:
    """Return whether the source follows Python's grammar, which allows a `return` outside a function."""
    try:
        parse(source)
    except NOT_PYTHON:
        return False
    return True


def compiles(source: str) -> bool:
    """Return whether the source compiles as a module. Unlike `parses`, it rejects a `return` outside a function."""
    try:
        with without_warnings():
            compile(source, "<source>", "exec", dont_inherit=True)
    except NOT_PYTHON:
        return False
    return True


def global_names(source: str) -> tuple[set[str], set[str]]:
    """Return the global names that the source defines, and those that it uses without defining them."""
    with without_warnings():
        module = symtable.symtable(source, "<source>", "exec")
    defined_names = set()
    used_names = set()
    tables = [module]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is not module and not symbol.is_global():
                continue
            if symbol.is_assigned() or symbol.is_imported():
                defined_names.add(symbol.get_name())
            elif symbol.is_referenced():
                used_names.add(symbol.get_name())
    return defined_names, used_names - defined_names


def with_plain_line_ends(source: str) -> str:
    """Convert Windows and old Mac line endings to newlines."""
    return source.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Suppress warnings, to keep the compiler's remarks on untrusted code, such as a bad escape, out of the log."""
    with warnings.catch_warnings(action="ignore"):
        yield
