# ruff: noqa: RUF001 (DeepSeek's bars)
"""The formats in which models write tool calls, each as the `tool_calls` field of a transformers response template.

Few tokenizers come with a response template. For the others, `call_format_of` picks the first of `KNOWN_FORMATS` that
parses a trial call correctly.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

# How a parsed call becomes a dictionary: the name comes from the opening tag, or the content is the whole function.
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_WHOLE = {"type": "function", "function": "{content}"}
_VERBATIM = {"name": "text", "args": {"strip": False}}  # the tool's schema then gives each value its type
_NAME = r"(?P<name>[^\s<>]+)"


class CallFormat:
    """One syntax for tool calls, with a pattern that finds the start of a call and a template that parses it."""

    def __init__(self, beginning: str, **field: Any) -> None:
        """Describe a format.

        Args:
            beginning: A regular expression that matches the start of a call, even of one that cannot be parsed.
            **field: The `tool_calls` field of a transformers response template.
        """
        self.beginning = re.compile(beginning)
        self._field = field

    @classmethod
    def of_response_template(cls, template: Mapping[str, Any]) -> "CallFormat | None":
        """Build the format from a tokenizer's response template, or return `None` if its calls open with no tag."""
        field = template.get("fields", {}).get("tool_calls", {})
        opening = str(field.get("open") or field.get("open_pattern", "").replace("\\", ""))
        # Find a tag such as <tool_call> or [TOOL_CALLS]. The lookbehinds exclude the names of regex groups.
        tag = re.search(r"(?<!\?P)(?<!\?)<[^<>\s]+>|\[[A-Z_]{3,}\]", opening)
        return cls(re.escape(tag[0]), **field) if tag else None

    @cached_property
    def template(self) -> ResponseTemplate:
        """The transformers response template that parses calls in this format."""
        return load_response_template({"start_anchor_pattern": r"\A", "fields": {"tool_calls": self._field}})

    @cached_property
    def _source(self) -> str:
        """All of the format's patterns and tags as one string, without regex escapes, for `uses` to search."""
        return (self.beginning.pattern + repr(self._field)).replace("\\", "")

    def uses(self, token: str) -> bool:
        """Return whether `token` is one of the delimiters that this format's calls contain."""
        return token in self._source


def _tagged_values(tag_pattern: str) -> dict[str, Any]:
    """Return the field options for arguments in XML-like tags. `tag_pattern` captures each `key` and `value`."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": tag_pattern, "value_parser": _VERBATIM}}


# Qwen2.5, Qwen3 and Hermes. It also serves templates without tool calls, and gpt-oss's calls are rewritten to it.
TAGGED_JSON = CallFormat("<tool_call>", open="<tool_call>", close="</tool_call>", content="json", transform=_WHOLE)

_QWEN_XML = CallFormat(  # Qwen3.5, Qwen3-Coder and Nemotron 3
    "<tool_call>",
    open_pattern=rf"<tool_call>\s*<function={_NAME}>",
    close="</tool_call>",
    transform=_NAMED,
    **_tagged_values(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"),
)
_GLM = CallFormat(
    "<tool_call>",
    open_pattern=r"<tool_call>\s*(?P<name>[\w.-]+)",
    close="</tool_call>",
    transform=_NAMED,
    **_tagged_values(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"),
)
_GEMMA = CallFormat(
    r"<\|tool_call>",
    open_pattern=r"<\|tool_call>call:(?P<name>[^\s<>{]+)",
    close="<tool_call|>",
    content="json",
    content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
    transform=_NAMED,
)
_LLAMA = CallFormat(  # It has no delimiters, so a turn is a call if it begins like one.
    r'\A\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)"',
    open_pattern=r"(?=\{)",
    close_pattern=r"\Z",
    content="json",
    transform=_WHOLE,
)
_MISTRAL = CallFormat(
    r"\[TOOL_CALLS\]",
    open_pattern=r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
    close_pattern=r"(?=\[TOOL_CALLS\])|\Z",
    content="json",
    transform=_NAMED | {"id": "{id}"},
)
_MISTRAL_LIST = CallFormat(r"\[TOOL_CALLS\]", open="[TOOL_CALLS]", close_pattern=r"\Z", content="json")

_DEEPSEEK_BEGINNING = r"(?:<｜tool▁calls▁begin｜>\s*)?<｜tool▁call▁begin｜>"
_DEEPSEEK_END = r"<｜tool▁call▁end｜>(?:\s*<｜tool▁calls▁end｜>)?"
_DEEPSEEK_V3 = CallFormat(
    _DEEPSEEK_BEGINNING,
    open_pattern=rf"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\s*```json",
    close_pattern=rf"```\s*{_DEEPSEEK_END}",
    content="json",
    transform=_NAMED,
)
_DEEPSEEK_V3_1 = CallFormat(
    _DEEPSEEK_BEGINNING,
    open_pattern=rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>",
    close_pattern=_DEEPSEEK_END,
    content="json",
    transform=_NAMED,
)
_DEEPSEEK_V4 = CallFormat(
    r"(?:<｜DSML｜ ?\w*calls>\s*)?<｜DSML｜ ?invoke",
    open_pattern=r'<｜DSML｜ ?invoke name="(?P<name>[^"]+)">',
    close_pattern=r"</｜DSML｜ ?invoke>(?:\s*</｜DSML｜ ?\w*calls>)?",
    content="xml-inline",
    content_args={
        "tag_pattern": r'<｜DSML｜ ?parameter name="(?P<key>[^"]+)" string="(?P<string>true|false)">'
        r"(?P<value>.*?)</｜DSML｜ ?parameter>",
        "value_parser_by": {"group": "string", "parsers": {"true": _VERBATIM, "false": {"name": "json"}}},
    },
    transform=_NAMED,
)
_LFM = CallFormat(
    r"<\|tool_call_start\|>",
    open="<|tool_call_start|>",
    close="<|tool_call_end|>",
    content="python-call-list",
    transform={"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    transform_each=True,
)
_OLMO = CallFormat("<function_calls>", open="<function_calls>", close="</function_calls>", content="text")

KNOWN_FORMATS = (
    TAGGED_JSON,
    _QWEN_XML,
    _GLM,
    _GEMMA,
    _LLAMA,
    _MISTRAL,
    _MISTRAL_LIST,
    _DEEPSEEK_V3,
    _DEEPSEEK_V3_1,
    _DEEPSEEK_V4,
    _LFM,
    _OLMO,
)
