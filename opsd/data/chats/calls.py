"""Conversion of tool calls, as trainers and APIs write them, into the form that transformers takes."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opsd.data.chats.keys import first_value, with_plain_keys
from opsd.data.columns import parse_cell
from opsd.errors import UserError

NativeCall = dict[str, Any]  # {"type": "function", "function": {"name": …, "arguments": {…}}}, and perhaps an "id"

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "tool_use_id", "id")
_BOOKKEEPING_KEYS = ("name", "type", "index", "status", "cache_control", "caller", *_ID_KEYS)
# A thought or a result inside a call would be lost, so these keys are rejected there.
_KEYS_OF_OTHER_PIECES = ("thought", "reasoning", "result", "results", "output", "response")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def read_calls(raw_calls: Any, column: str) -> list[NativeCall]:
    """Convert one tool call, or a list of them, into transformers' form.

    A call may be a mapping, or text: JSON, JSON in `<tool_call>` tags, or Python such as `tide(port="Cork")`. Anything
    else raises a `UserError` that names `column`.
    """
    value = _decode_text(raw_calls)
    if isinstance(value, list):
        return [call for item in value for call in read_calls(item, column)]
    if isinstance(value, dict):
        return [_native_call(value, column)]
    if isinstance(value, str):
        tagged_calls = _TAGGED_CALL.findall(value)
        if tagged_calls and not _TAGGED_CALL.sub("", value).strip():
            return read_calls(tagged_calls, column)
        python_calls = _parse_python_calls(value)
        if python_calls:
            return read_calls(python_calls, column)
    raise UserError(f"a tool call in `{column}` should have a `name` and `arguments`; got {raw_calls!r:.80}")


def are_calls(value: Any) -> bool:
    """Return whether a column's value is a tool call, or a non-empty list of nothing but tool calls."""
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(_is_call(item) for item in items)


def _is_call(item: Any) -> bool:
    """Return whether `item` is a mapping with a function's name and arguments, and no key foreign to a tool call."""
    if not isinstance(item, dict):
        return False
    function = _flatten_call(item)
    has_arguments = any(key in function for key in _ARGUMENT_KEYS)
    has_other_keys = any(key not in (*_ARGUMENT_KEYS, *_BOOKKEEPING_KEYS) for key in function)
    return "name" in function and has_arguments and not has_other_keys


def _flatten_call(call: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tool call as one flat mapping, merging in the keys that OpenAI's format nests under `function`."""
    outer = with_plain_keys(call)
    nested = _decode_text(outer.get("function"))
    if not isinstance(nested, dict):
        return outer
    del outer["function"]
    return outer | with_plain_keys(nested)


def _native_call(call: Mapping[str, Any], column: str) -> NativeCall:
    """Convert one tool call from any API's mapping into transformers' form, keeping its id if it has one."""
    function = _flatten_call(call)
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise UserError(f"a tool call in `{column}` should have a `name` and `arguments`; got {call!r:.80}")
    native = {"type": "function", "function": {"name": name, "arguments": _read_arguments(function, column)}}
    call_id = first_value(function, *_ID_KEYS)
    if call_id:
        native["id"] = str(call_id)
    return native


def _read_arguments(function: Mapping[str, Any], column: str) -> dict[str, Any]:
    """Return the arguments of a flattened tool call as a dictionary, decoding them if they are JSON text.

    Raises:
        UserError: If they are not an object, or if the call has content that would otherwise be silently dropped.
    """
    description = f"the call to {function['name']!r:.80} in `{column}`"
    for key in _KEYS_OF_OTHER_PIECES:
        if function.get(key):
            raise UserError(f"{description} has `{key}`, which belongs in a turn and not in a call")

    raw_arguments = first_value(function, *_ARGUMENT_KEYS)
    if raw_arguments is None:
        unknown_keys = [key for key in function if key not in _BOOKKEEPING_KEYS]
        if unknown_keys:
            raise UserError(f"{description} has `{unknown_keys[0]}` and no `arguments`")
        return {}

    arguments = _decode_text(raw_arguments)
    if arguments in ("", [], None):
        return {}
    if not isinstance(arguments, dict) or not _has_json_keys(arguments):
        raise UserError(f"the arguments of {description} should be a JSON object; got {raw_arguments!r:.80}")
    return arguments


def _has_json_keys(arguments: dict[Any, Any]) -> bool:
    """Return whether all keys of `arguments` can be written as JSON.

    A call that was parsed from Python may have others: a tuple in a literal, or `None` for `**kwargs`.
    """
    try:
        json.dumps(arguments, default=str)
    except TypeError:
        return False
    return None not in arguments


def _decode_text(value: Any) -> Any:
    """Decode a value that is JSON text, which some datasets have encoded twice. Return any other value unchanged."""
    if isinstance(value, str) and value.strip().startswith(('"', "null")):
        with suppress(ValueError):
            value = json.loads(value)
    return parse_cell(value)


def _parse_python_calls(text: str) -> list[dict[str, Any]]:
    """Parse tool calls written as Python, in a list or one to a line, into their names and arguments.

    Only keyword arguments with literal values are allowed. For any other text the result is empty. Nothing is executed.
    """
    calls = []
    try:
        for statement in ast.parse(text.strip()).body:
            expression = getattr(statement, "value", None)
            nodes = expression.elts if isinstance(expression, ast.List) else [expression]
            for node in nodes:
                if not isinstance(node, ast.Call) or node.args:
                    return []
                arguments = {keyword.arg: _evaluate_literal(keyword.value) for keyword in node.keywords}
                calls.append({"name": ast.unparse(node.func), "arguments": arguments})
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return []
    return calls


def _evaluate_literal(node: ast.expr) -> Any:
    """Evaluate a Python literal, in which JSON's `true`, `false` and `null` are allowed too."""
    return ast.literal_eval(_JsonNames().visit(node))


class _JsonNames(ast.NodeTransformer):
    """Replaces `true`, `false` and `null` with constants, since calls written as Python often have JSON's values."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        """Return the constant that a name means in JSON. Any other name raises a `ValueError`."""
        return ast.Constant(json.loads(node.id))
