"""The Jinja templates that build the student's and the teacher's question from a row."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opsd.data.messages import last_question, split_at_markers, text_with_slots, with_question
from opsd.data.names import plain_name
from opsd.errors import UserError
from opsd.types import ColumnRole, Message

_ENVIRONMENT = ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class Template:
    def __init__(self, source: str, setting: str) -> None:
        self._setting = setting
        try:
            tree = _ENVIRONMENT.parse(source)
            self.variables = meta.find_undeclared_variables(tree) | _keys_of_row(tree)
            self._template = _ENVIRONMENT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{setting}, line {error.lineno}: {error.message}") from None

    def reads(self, column: str) -> bool:
        return plain_name(column) in map(plain_name, self.variables)

    def ask(
        self, messages: Sequence[Message], fields: Mapping[str, Any], asked: Message, roles: Mapping[str, ColumnRole]
    ) -> tuple[Message, ...]:
        """Replaces the last question of `messages`. `asked` is what `prompt` stands for."""
        values = {plain_name(key): value for key, value in fields.items()} | dict(fields)
        columns = [column for column, role in roles.items() if role == ColumnRole.PROMPT]
        for key in {*columns, *map(plain_name, columns)}:
            # The markers in the column that the question came from are its media, and not text.
            if asked.slots and isinstance(values.get(key), str) and values[key] not in asked.text:
                values[key] = text_with_slots(split_at_markers(values[key]))
        try:
            text = self._template.render({"row": values, **values, "prompt": text_with_slots(asked.parts)})
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{self._setting} fails: {error} (the row's fields: {', '.join(fields)})") from None
        if not text.strip():
            raise UserError(f"{self._setting} gives an empty prompt")
        return with_question(messages, text)


@cache
def compile_template(source: str, setting: str) -> Template:
    return Template(source, setting)


def question_of(messages: Sequence[Message]) -> Message:
    return messages[last_question(messages)]


def _keys_of_row(tree: nodes.Template) -> set[str]:
    """`row["Price ($)"]` reaches a column whose name no variable can have."""
    items = (item for item in tree.find_all(nodes.Getitem) if item.node == nodes.Name("row", "load"))
    return {str(item.arg.value) for item in items if isinstance(item.arg, nodes.Const)}
