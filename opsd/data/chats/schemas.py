"""Conversion of the descriptions of tools into the JSON schemas that chat templates take."""

from collections.abc import Mapping
from typing import Any

from opsd.data.chats.keys import with_plain_keys
from opsd.data.columns import parse_cell, without_nulls
from opsd.data.names import plain_name
from opsd.errors import UserError

_PARAMETER_KEYS = ("parameters", "input_schema", "parameters_json_schema", "arguments")
_FUNCTION_TYPES = ("function", "object", "dict", "custom")  # what datasets write as the `type` of an unwrapped tool


def read_tools(raw_tools: Any, column: str) -> list[dict[str, Any]]:
    """Convert the description of one tool, or a list of them, from any API's format into transformers' form.

    Each function becomes `{"type": "function", "function": {"name": …, "description": …, "parameters": …}}`. A value
    that describes no tool raises a `UserError` that names `column`.
    """
    value = without_nulls(parse_cell(raw_tools))
    if isinstance(value, list):
        return [tool for item in value for tool in read_tools(item, column)]
    tool = with_plain_keys(value) if isinstance(value, dict) else {}
    if "function_declarations" in tool:  # Gemini
        return read_tools(tool["function_declarations"], column)

    # OpenAI nests the description under `function`, and Bedrock under `tool_spec`.
    function = parse_cell(tool.get("function", tool.get("tool_spec", value)))
    if not isinstance(function, dict):
        raise UserError(
            f"`{column}` should be a list of JSON schemas; if it holds none, set data.columns to {{tools: null}}"
        )
    if "function" in tool or "tool_spec" in tool:
        return [_native_tool(function)]
    if "name" in tool and tool.get("type", "function") in _FUNCTION_TYPES:
        return [_native_tool(_without_key(function, "type"))]
    return [function]  # a built-in tool, such as {"type": "code_interpreter"}, which only its model's template knows


def are_tools(raw_value: Any) -> bool:
    """Return whether a column's value describes tools. A column named `function`, say, often holds code instead."""
    value = parse_cell(raw_value)
    items = value if isinstance(value, list) else [value]
    schemas = [item for item in map(parse_cell, items) if isinstance(item, dict)]
    return any("function" in schema or ("name" in schema and "parameters" in schema) for schema in schemas)


def _native_tool(function: Mapping[str, Any]) -> dict[str, Any]:
    """Wrap a function's description as transformers expects, with its parameters as a schema under `parameters`."""
    description = {}
    for key, value in function.items():
        if plain_name(str(key)) in _PARAMETER_KEYS:
            description["parameters"] = _as_json_schema(parse_cell(value))
        else:
            description[key] = value
    return {"type": "function", "function": description}


def _as_json_schema(parameters: Any) -> Any:
    """Return a tool's parameters as a JSON schema, if they are only a list or a mapping by name, as in xLAM.

    A chat template that looks for the schema's `properties` would otherwise show no parameters. A value that is already
    a schema, or that is not understood, is returned unchanged.
    """
    if isinstance(parameters, list) and all(isinstance(item, dict) and "name" in item for item in parameters):
        parameters = {str(item["name"]): _without_key(item, "name") for item in parameters}
    elif not isinstance(parameters, dict) or not parameters or _is_json_schema(parameters):
        return parameters
    elif list(parameters) == ["json"] and _is_json_schema(parse_cell(parameters["json"])):  # Bedrock
        return parse_cell(parameters["json"])

    properties = {name: value if isinstance(value, dict) else {"type": value} for name, value in parameters.items()}
    required = [name for name, parameter in properties.items() if _is_required(parameter)]
    return {"type": "object", "properties": properties, "required": required}


def _is_json_schema(value: Any) -> bool:
    """Return whether `value` is the JSON schema of an object, as opposed to a mapping of parameters by name."""
    if not isinstance(value, dict):
        return False
    properties = value.get("properties")
    has_properties = isinstance(properties, dict) and all(isinstance(item, dict) for item in properties.values())
    is_composed = any(key in value for key in ("$ref", "anyOf", "oneOf", "allOf"))
    return has_properties or is_composed or str(value.get("type")).lower() in ("object", "dict")


def _without_key(mapping: Mapping[str, Any], omitted_key: str) -> dict[str, Any]:
    """Return a copy of `mapping` without `omitted_key`."""
    return {key: value for key, value in mapping.items() if key != omitted_key}


def _is_required(parameter: Mapping[str, Any]) -> bool:
    """Return a tool parameter's `required` flag, or else whether it has neither a default nor an optional type."""
    if isinstance(parameter.get("required"), bool):
        return bool(parameter["required"])
    return "default" not in parameter and "optional" not in str(parameter.get("type")).lower()
